"""Deciding from a step's report which of its tokens can be trusted, and recording their provenance.

A row's new tokens are trusted if every layer that shapes the cache ran on them, each under one rule that opts in, and
if all of the request's earlier tokens are trusted and would be the same under those rules. Its bidirectional spans
must also be the ones that the request was admitted with.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from attnmux.arrays import Bools, Ints
from attnmux.errors import InvalidInputError
from attnmux.kvcache.ledger import Ledger
from attnmux.kvcache.prefix import PrefixIndex
from attnmux.kvcache.prompt import Span
from attnmux.kvcache.provenance import Provenance, Rule, StepReport, agreed_length
from attnmux.kvcache.storage import Storage
from attnmux.parallel.mapping import StarConfig


class _Verdict(NamedTuple):
    """How all the layers wrote some rows."""

    provenance: Provenance
    is_tree: bool  # If so, the provenance holds only for a path that `keep_path` picks.
    fewest_tokens: int = 1  # that a row must have gained to be trusted


class _JudgedRows(NamedTuple):
    first_row: int
    last_row: int
    verdict: _Verdict


class Advance(NamedTuple):
    """Requests whose new tokens a commit will trust."""

    records: Ints
    before: Ints  # their lengths before the step
    after: Ints
    verdict: _Verdict
    proof: int  # the number of the step's proof, or 0 if it needs none


class Publisher:
    """Applies reports to one cache.

    Args:
        ledger: The cache's records.
        prefixes: Its prefix index.
        storage: Its memory.
        star: The Star sizes of its mapping. Only pages that were written with these are published.
    """

    def __init__(self, ledger: Ledger, prefixes: PrefixIndex, storage: Storage, star: StarConfig | None) -> None:
        self._ledger = ledger
        self._prefixes = prefixes
        # The layers that must run: those that store keys, and the readers that `note_layer` adds.
        self._layers = frozenset(index for index, layer in enumerate(storage.layers) if layer is not None)
        self._last_layer = storage.last_stored_layer
        self._star = star
        self._last_writes: list[tuple[int, Rule, int, int]] | None = None
        self._last_judged: list[_JudgedRows] = []

    def note_layer(self, layer_idx: int) -> None:
        """Learns of a layer when it first runs. One that reads another's pages shapes only the layers after it."""
        if layer_idx <= self._last_layer and layer_idx not in self._layers:
            self._last_writes = None
            self._layers |= {layer_idx}

    def check_spans(self, records: Ints, spans: dict[int, list[Span]]) -> None:
        """Raises InvalidInputError if a row's reused prefix was computed without one of the spans that it now has."""
        ledger = self._ledger
        for row, row_spans in spans.items():
            record = records.item(row)
            trail = ledger.trails.get(record)
            for span in row_spans:
                if trail is not None and span.start < ledger.reused[record] and span not in trail.prompt.spans:
                    raise InvalidInputError(
                        f"row {row} has a reused prefix of {ledger.reused[record]} tokens that was computed without "
                        f"the bidirectional span {tuple(span)}; free the request, and give its spans to admit"
                    )

    def plan(self, report: StepReport, records: Ints, tokens: Ints, spans: dict[int, list[Span]]) -> list[Advance]:
        """What `apply` is to record for a step that brings these requests to these lengths. No request changes."""
        if not self._prefixes.enabled or report.shard is not None or report.skips_state:
            return []
        num_rows = len(records)
        if self._star is not None:  # A query sees all of its context, unlike the same tokens within a longer one.
            num_rows = min(num_rows, report.num_contexts)
        if self._layers:
            judged = self._judge(report.writes)
        else:  # All of the model's layers are recurrent, and those report nothing.
            judged = [_JudgedRows(0, num_rows, _Verdict(_provenance(frozenset()), is_tree=False))]
        proof = 0
        if judged and report.proof is not None:
            proof = self._prefixes.proofs.add(report.proof)
        as_admitted = None
        if spans or self._prefixes.has_spans:
            as_admitted = self._has_admitted_spans(records, tokens, spans)
        advances = []
        for first_row, last_row, verdict in judged:
            rows: slice | Ints = slice(first_row, min(last_row, num_rows))
            if as_admitted is not None:
                rows = first_row + as_admitted[rows].nonzero()[0]
            advances.append(self._advance(records[rows], tokens[rows], verdict, proof))
        return advances

    def apply(self, advance: Advance) -> None:
        """Records the provenance of the new tokens, and publishes the pages that they fill. It is safe to repeat."""
        ledger = self._ledger
        records = advance.records
        ledger.provenance[records] = advance.verdict.provenance
        if advance.proof:
            ledger.proof[records] = advance.proof
        if advance.verdict.is_tree:
            ledger.tree_end[records] = advance.after
            return
        ledger.trusted[records] = advance.after
        fills_a_page = advance.after // ledger.page_size > advance.before // ledger.page_size
        for record in records[fills_a_page].tolist():
            self._prefixes.publish(record)

    def _has_admitted_spans(self, records: Ints, after: Ints, spans: dict[int, list[Span]]) -> Bools:
        """Whether the spans that touch each row's new tokens are those that its pages' keys stand for."""
        ledger = self._ledger
        before = ledger.tokens[records]
        same = np.ones(len(records), bool)
        for row in {*spans, *(before < ledger.spans_end[records]).nonzero()[0].tolist()}:
            trail = ledger.trails.get(records.item(row))
            if trail is not None:
                given = [span for span in spans.get(row, ()) if span.start < after[row] and before[row] < span.end]
                same[row] = sorted(given) == trail.prompt.spans_touching(before.item(row), after.item(row))
        return same

    def _advance(self, records: Ints, after: Ints, verdict: _Verdict, proof: int) -> Advance:
        """Picks the requests whose new tokens continue their trusted ones."""
        ledger = self._ledger
        before = ledger.tokens[records]
        continues = (ledger.trusted[records] == before) & (after - before >= verdict.fewest_tokens)
        earlier = ledger.provenance[records]
        for i in (continues & (earlier != verdict.provenance)).nonzero()[0]:
            continues[i] = before[i] == 0 or before[i] <= agreed_length(earlier[i], verdict.provenance)
        if np.count_nonzero(continues) == len(records):
            return Advance(records, before, after, verdict, proof)
        return Advance(records[continues], before[continues], after[continues], verdict, proof)

    def _judge(self, given: Sequence[tuple[int, Rule, int, int]]) -> list[_JudgedRows]:
        """Cuts the rows wherever a layer call begins or ends, and keeps the ranges that have a verdict."""
        writes = list(given)
        if writes == self._last_writes:
            return self._last_judged
        bounds = {first_row for _, _, first_row, _ in writes} | {last_row for _, _, _, last_row in writes}
        judged = []
        for low, high in pairwise(sorted(bounds)):
            calls = frozenset((layer, rule) for layer, rule, first, last in writes if first <= low and high <= last)
            verdict = _verdict(calls, self._layers, self._star)
            if verdict is not None:
                judged.append(_JudgedRows(low, high, verdict))
        self._last_writes = None  # The two must never disagree, even after an interrupt.
        self._last_judged = judged
        self._last_writes = writes
        return judged


@lru_cache(maxsize=256)
def _verdict(calls: frozenset[tuple[int, Rule]], layers: frozenset[int], star: StarConfig | None) -> _Verdict | None:
    """Judges the distinct pairs of a layer and a rule that wrote some rows. None means that they cannot be trusted."""
    calls = frozenset((layer, rule) for layer, rule in calls if layer in layers)
    rules = dict(calls)
    if not rules.keys() >= layers:  # A skipped layer leaves someone else's keys, or misleads the layers after it.
        return None
    if len(rules) < len(calls):  # A layer ran under two rules, and the next may have been fed by either.
        return None
    if any(rule.star != star for rule in rules.values()):
        return None
    if all(rule.publishes and rule.mask != "custom" for rule in rules.values()):
        is_tree = False
    elif all(rule.publishes_paths and rule.mask == "custom" for rule in rules.values()) and star is None:
        is_tree = True
    else:
        return None
    plain = {layer: _without_flags(rule) for layer, rule in calls}
    fewest_tokens = 1 if all(rule.publishes_decode for rule in rules.values()) else 2
    return _Verdict(_provenance(frozenset(plain.items())), is_tree, fewest_tokens)


def _without_flags(rule: Rule) -> Rule:
    """Without its flags, a tree's rule along a path equals the rule of a causal step."""
    return replace(rule.along_a_path(), publishes=False, publishes_paths=False, publishes_decode=True)


@lru_cache(maxsize=256)
def _provenance(rules: frozenset[tuple[int, Rule]]) -> Provenance:
    """Equal rules mostly get the same object, which lets a step compare all of its requests' provenances at once."""
    return Provenance(dict(rules))
