"""Taking a request's whole state out of a cache."""

import json
from typing import Any

import numpy as np
import torch

from attnmux.errors import InvalidInputError, UnsupportedError
from attnmux.kvcache.description import Mark, PromptDescription, Range, StateDescription
from attnmux.kvcache.group import LayerGroup
from attnmux.kvcache.ids import RequestId
from attnmux.kvcache.ledger import READY
from attnmux.kvcache.request_state import TOKEN_IDS, RequestState
from attnmux.kvcache.saved_rules import LayerRule, common_rule
from attnmux.kvcache.states import ZERO_SLOT
from attnmux.kvcache.trail import Trail
from attnmux.kvcache.transfer import CacheParts, StoredTokens, find_places


def export(cache: CacheParts, request_id: RequestId, lazy: bool) -> RequestState:
    """See `KVCacheManager.export`."""
    record = cache.ledger.record_of(request_id)
    _check_star_is_known(cache)
    description = _describe(cache, record)
    pages = _PageReader(cache, request_id, record, description)
    state = RequestState(description, pages.read)
    if lazy:
        return state

    is_gpu = cache.storage.device.type == "cuda"
    with torch.inference_mode(False):
        tensors = {
            name: torch.empty(spec.shape, dtype=spec.dtype, device="cpu", pin_memory=is_gpu)
            for name, spec in state.specs.items()
        }
    for name, start, stop in state.pieces():
        tensors[name][start:stop].copy_(pages.gather(name, start, stop), non_blocking=True)
    if is_gpu:
        torch.cuda.current_stream(cache.storage.device).synchronize()
    return RequestState(description, lambda name, start, stop: tensors[name][start:stop])


class _PageReader:
    """Reads a request's tensors from the cache, for as long as the request stays as it is."""

    def __init__(self, cache: CacheParts, request_id: RequestId, record: int, description: StateDescription) -> None:
        self._cache = cache
        self._request_id = request_id
        self._record = record
        self._num_tokens = description.num_tokens
        self._epoch = cache.ledger.epoch
        self._places = find_places(cache, record, description)
        trail = cache.ledger.trails.get(record)
        self._token_ids = np.zeros(0, np.int64) if trail is None else trail.ids(0, len(trail))

    def gather(self, name: str, start: int, stop: int) -> torch.Tensor:
        """A copy of some rows, on whichever device they are."""
        if name == TOKEN_IDS:
            return torch.from_numpy(self._token_ids[start:stop].copy())
        place = self._places[name]
        return place.rows.read(place.tensor, start, stop)

    def read(self, name: str, start: int, stop: int) -> torch.Tensor:
        """The same on the CPU, after the work that is queued. Raises InvalidInputError if the request has changed."""
        ledger = self._cache.ledger
        record = self._record
        ledger.check_open()
        has_stepped = ledger.state[record] != READY or ledger.tokens[record] != self._num_tokens
        if has_stepped or ledger.changed[record] > self._epoch:
            raise InvalidInputError(f"request {self._request_id!r} was freed or changed after its lazy export")
        self._cache.storage.streams.enter()
        return self.gather(name, start, stop).cpu()


def _check_star_is_known(cache: CacheParts) -> None:
    """A state takes Star's sizes from the cache's mapping. Without them it would pass for dense attention's."""
    for layer_idx, rules in cache.rules_seen.items():
        if all(rule.star is not None and rule.star != cache.mapping.star for rule in rules):
            raise InvalidInputError(
                f"layer {layer_idx} has run Star attention with sizes that this cache's mapping lacks, so a state "
                "could not name them: give KVCacheManager the same mapping as the metadata"
            )


def _describe(cache: CacheParts, record: int) -> StateDescription:
    ledger = cache.ledger
    notes = _checked_notes(ledger.notes.get(record, {}))
    cache.prefixes.settle(int(ledger.proof[record]))
    num_tokens = int(ledger.tokens[record])
    context_len = int(ledger.context_len[record])
    stored = cache.stored_tokens(num_tokens, context_len)
    trail = ledger.trails.get(record)
    trusted = trail is not None and trail.publishes and bool(0 < num_tokens == ledger.trusted[record])
    state_ages = []
    if ledger.states is not None:
        state_ages = (ledger.states.histories[record] != ZERO_SLOT).nonzero()[0].tolist()
        if num_tokens and 0 not in state_ages:
            raise InvalidInputError("this request's last step skipped the recurrent layers: rewind its tokens first")
    return StateDescription(
        format=cache.format,
        num_tokens=num_tokens,
        num_stored=stored.total,
        context_len=context_len,
        holes=tuple(_hole(group, record, stored, is_split=context_len > 0) for group in ledger.groups),
        state_ages=tuple(state_ages),
        rules=_rules(cache, record, trusted),
        trusted=trusted,
        prompt=None if trail is None else _describe_prompt(trail),
        notes=notes,
    )


def _checked_notes(notes: dict[str, Any]) -> dict[str, Any]:
    """A deep copy."""
    copies = {}
    for name, note in notes.items():
        try:
            copies[name] = json.loads(json.dumps(note, allow_nan=False))
        except (TypeError, ValueError):
            raise UnsupportedError(f"this request cannot be exported while it holds its {name!r}") from None
    return copies


def _hole(group: LayerGroup, record: int, stored: StoredTokens, is_split: bool) -> Range:
    """The stored tokens that a request no longer holds in this group."""
    released = int(group.released[record])
    if is_split:
        return Range(0, stored.anchor if released else 0)
    holes = []
    if released:
        holes.append((group.sink_pages * group.page_size, released * group.page_size))
    if record in group.holes:
        holes.append(group.holes[record])
    if not holes:
        return Range(0, 0)
    return Range(min(start for start, _ in holes), max(end for _, end in holes))


def _rules(cache: CacheParts, record: int, trusted: bool) -> dict[int, LayerRule]:
    """Only the prefix cache tracks the rules of each request. Otherwise they are those that the layers have had."""
    ledger = cache.ledger
    if not ledger.tokens[record]:
        return {}
    if trusted:
        return {
            layer_idx: common_rule(frozenset([rule]))
            for layer_idx, rule in sorted(ledger.provenance[record].rules.items())
        }
    found: dict[int, LayerRule] = {}
    if ledger.loaded[record]:
        found.update(ledger.loaded_provenance[record].saved)
    if ledger.loaded[record] < ledger.tokens[record]:
        for layer_idx, rules in sorted(cache.rules_seen.items()):
            found[layer_idx] = common_rule(frozenset(rules))
    return found


def _describe_prompt(trail: Trail) -> PromptDescription:
    prompt = trail.prompt
    return PromptDescription(
        num_token_ids=len(trail),
        length=prompt.length,
        root=prompt.root.hex(),
        marks=tuple(Mark(position, digest.hex()) for position, digest in prompt.marked),
        spans=tuple(Range(*span) for span in prompt.spans),
        marked_end=prompt.marked_end,
        open=trail.open,
        publishes=trail.publishes,
    )
