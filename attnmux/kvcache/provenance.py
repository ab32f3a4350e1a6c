"""How a page's keys were computed, and the report in which a step says so.

A layer's keys depend on what every layer before it saw. So a page is identified by its tokens and also by the rule
that each layer followed. This file holds only values; `publishing.py` applies them to requests.
"""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import NamedTuple, Protocol

from pydantic import BaseModel

from attnmux.arrays import Ints
from attnmux.limits import MAX_POSITION
from attnmux.parallel.mapping import StarConfig

_LONGEST_SPELLING = 200


class SpelledDetails(tuple[tuple[str, str], ...]):
    """A rule's details as sorted pairs of a name and a text, which mean the same in another process."""


@dataclass(frozen=True, kw_only=True)
class Rule:
    """What one layer saw, and all else that changes its results. Build one for each kind of call, not for each step.

    Attributes:
        mask: "causal", "full" or "custom".
        window: The sliding window, sink tokens included.
        chunk: The size of a chunk of local attention.
        sink_tokens: The leading tokens that stay visible outside the window.
        star: Star attention's block and anchor sizes.
        details: All else that changes results, such as scales, the soft cap, biases, RoPE and a plug-in's options.
            It must leave out what doesn't: the backend, graphs, the input type, and the phase of an MLA layer, whose
            context and generation layers continue each other's pages. It is a tuple of (name, value) pairs. State files
            leave out a value of None, False or 1.0, so a new detail must have one of those where it has no effect.
        publishes: Whether a token's result depends only on the tokens before it, so that its page may be reused.
        publishes_paths: Whether, under a custom mask, a path of a tree gets what the causal mask would give it.
        publishes_decode: Whether `publishes` also holds for a row of one token, which sparse decode approximates.
    """

    mask: str = "causal"
    window: int | None = None
    chunk: int | None = None
    sink_tokens: int = 0
    star: StarConfig | None = None
    details: tuple[tuple[str, object], ...] = field(default=(), hash=False)  # Hashing them would slow a step down.
    publishes: bool = False
    publishes_paths: bool = False
    publishes_decode: bool = True

    @cached_property
    def spelled_details(self) -> SpelledDetails:
        """The details that have an effect, as text."""
        if isinstance(self.details, SpelledDetails):
            return self.details
        texts = {name: _spell(value) for name, value in self.details}
        return SpelledDetails(sorted(pair for pair in texts.items() if pair[1] not in ("None", "False", "1.0")))

    def along_a_path(self) -> "Rule":
        """The rule that one path of a tree follows: a tree's custom mask is the causal mask along each path."""
        if self.mask == "custom":
            return replace(self, mask="causal")
        return self

    def may_mask_as(self, other: "Rule") -> bool:
        """Whether this is a custom mask that may hold the other's window or chunks.

        A tree needs that, since its tokens stand at their depths. Its own window is then wider, to span the branches.
        """
        reach = other.window or other.chunk
        if self.mask != "custom" or self.window is None or reach is None:
            return False
        return self.window >= reach and self.chunk is None

    def agreed_length(self, other: "Rule") -> int:
        """The most leading tokens of a request for which both rules give the same results."""
        if self.mask != other.mask:
            return 0
        if self.details != other.details:
            one_is_loaded = isinstance(self.details, SpelledDetails) or isinstance(other.details, SpelledDetails)
            if not one_is_loaded or self.spelled_details != other.spelled_details:
                return 0
        # A window, a chunk or a Star block hides nothing from the tokens that fit within it.
        sizes: list[int | None] = []
        if self.window != other.window or self.sink_tokens != other.sink_tokens:
            sizes += [self.window, other.window]
        if self.chunk != other.chunk:
            sizes += [self.chunk, other.chunk]
        if self.star != other.star:
            sizes += [star.block_size for star in (self.star, other.star) if star]
        return min((size for size in sizes if size), default=MAX_POSITION)

    def describe(self) -> str:
        """The rule in a few words, for an error message."""
        words = [f"the {self.mask} mask"]
        if self.window:
            words.append(f"attention_window_size={self.window}")
        if self.sink_tokens:
            words.append(f"sink_token_length={self.sink_tokens}")
        if self.chunk:
            words.append(f"attention_chunk_size={self.chunk}")
        if self.star:
            words.append(f"Star blocks of {self.star.block_size} with an anchor of {self.star.cp_anchor_size}")
        if "sparse_prefill" in dict(self.details):
            words.append("a sparse prefill")
        return ", ".join(words)


def _spell(value: object) -> str:
    """A text for a detail. It omits a configuration's defaults, so that a new field does not change it."""
    if isinstance(value, BaseModel):
        text = json.dumps(value.model_dump(mode="json", exclude_defaults=True), sort_keys=True)
    elif isinstance(value, tuple):
        text = f"({', '.join(map(_spell, value))})"
    elif isinstance(value, frozenset):
        text = _spell(tuple(sorted(map(_spell, value))))
    elif isinstance(value, type):
        text = value.__qualname__
    else:
        text = repr(value)
    if len(text) > _LONGEST_SPELLING:
        return f"{text[: _LONGEST_SPELLING // 2]}... ({hashlib.sha256(text.encode()).hexdigest()})"
    return text


@dataclass(frozen=True, eq=False)
class Provenance:
    """The rule that each layer followed for a run of tokens. `==` compares identities; see `agreed_length`."""

    rules: dict[int, Rule]  # by layer index, for every layer that the cache stores and any that ran before one


@lru_cache(maxsize=256)
def agreed_length(first: Provenance, second: Provenance) -> int:
    """The most leading tokens of a request that get the same keys under both provenances."""
    if first.rules.keys() != second.rules.keys():
        return 0
    lengths = [rule.agreed_length(second.rules[layer_idx]) for layer_idx, rule in first.rules.items()]
    return min(lengths, default=MAX_POSITION)


class LayerWrite(NamedTuple):
    """One call of a layer wrote the step's rows from `first_row` up to, but not including, `last_row`."""

    layer_idx: int
    rule: Rule
    first_row: int
    last_row: int


class Proof(Protocol):
    """Says later whether a step's layers ran. A CUDA graph replays without Python, so only the device can tell."""

    def ready(self) -> bool:
        """Whether `result` would return at once. It never waits."""

    def result(self) -> bool:
        """Whether all the reported layers ran. It may wait for the device, and may be called more than once."""


class ShardReport(NamedTuple):
    """Where a step's rows are stored, when their contexts are split across ranks. Padding rows are ignored."""

    context_lens: Ints  # each row's whole context, across all ranks
    anchor_lens: Ints  # the tokens of the anchor's copy that this rank holds for each row
    stores_tail: bool  # whether this rank stores the tokens after the context


class StepReport(NamedTuple):
    """What a step tells the cache when it commits. The default reports no layer, and so publishes nothing.

    Attributes:
        writes: Each layer call whose cache write was issued, as a `LayerWrite` or a plain tuple of its fields.
        num_contexts: How many leading rows are contexts. Under Star attention only those are published.
        shard: The rows' placement, if their contexts are split across ranks. Such a step publishes nothing.
        proof: Given if `writes` lists what a captured graph would write, and the host cannot see whether it ran.
        skips_state: Whether the recurrent layers are known not to have run. Such a step keeps no state, and publishes
            nothing.
    """

    writes: Sequence[tuple[int, Rule, int, int]] = ()
    num_contexts: int = 0
    shard: ShardReport | None = None
    proof: Proof | None = None
    skips_state: bool = False
