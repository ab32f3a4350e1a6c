"""Bringing an exported request into a cache, whose page size may be another."""

import copy
from typing import NamedTuple

import numpy as np

from attnmux.arrays import ceil_div
from attnmux.errors import InvalidInputError
from attnmux.kvcache.description import PromptDescription, Range, StateDescription
from attnmux.kvcache.group import LayerGroup
from attnmux.kvcache.ids import RequestId
from attnmux.kvcache.prompt import Prompt, Span
from attnmux.kvcache.provenance import Provenance
from attnmux.kvcache.request_state import TOKEN_IDS, RequestState, check_readable
from attnmux.kvcache.saved_rules import LoadedProvenance, rules_of_layers
from attnmux.kvcache.tables import RELEASED
from attnmux.kvcache.trail import Trail
from attnmux.kvcache.transfer import CacheParts, StoredTokens, find_places


class _Table(NamedTuple):
    """The block table that a loaded request gets in one layer group."""

    length: int
    released: range  # the indices that have no page
    hole: Span  # the slots that the state has nothing for

    @property
    def num_held(self) -> int:
        return self.length - len(self.released)


def load(cache: CacheParts, request_id: RequestId, state: RequestState, layers: object) -> None:
    """See `KVCacheManager.load`. The id has been checked."""
    ledger = cache.ledger
    description = state.description
    _check_format(cache, description)
    _check_layers(cache, description, layers)
    stored = _checked_stored_tokens(cache, description)
    tables = [_plan_table(cache, group, description, stored) for group in ledger.groups]
    for group, table in zip(ledger.groups, tables, strict=True):
        group.require(table.num_held)
    ages = []
    if ledger.states is not None:
        ages = [age for age in description.state_ages if age <= ledger.states.reach]
        ledger.states.require(len(ages))
    check_readable(state)  # Taking pages may evict prefixes, which a later failure could not bring back.

    def change() -> None:
        record = ledger.new_record()
        ledger.slots[record] = stored.slot_of(stored.total)
        for group, table in zip(ledger.groups, tables, strict=True):
            _take_pages(cache, group, record, table)
        if ledger.states is not None:
            ledger.states.histories[record, ages] = ledger.states.pool.take(len(ages))
        token_bytes = _fill(cache, record, state)
        _note_history(cache, record, description)
        if description.prompt is not None and cache.prefixes.enabled:
            cache.prefixes.follow(record, _trail(description.prompt, token_bytes, ledger.page_size))
        ledger.bind({request_id: record})
        publish()

    def publish() -> None:
        if request_id in ledger.records:
            cache.prefixes.publish(ledger.records[request_id])

    ledger.atomically(change, repair=publish)


def _check_format(cache: CacheParts, description: StateDescription) -> None:
    own_format = cache.format
    if description.format != own_format:
        problem = _first_difference("", description.format.model_dump(mode="json"), own_format.model_dump(mode="json"))
        raise InvalidInputError(f"this state comes from another kind of cache: {problem}")


def _check_layers(cache: CacheParts, description: StateDescription, layers: object) -> None:
    """A layer that the caller gives counts in place of those that have run at its index."""
    rules = cache.rules_seen
    if layers is not None:
        rules = rules | rules_of_layers(layers)
    for layer_idx, saved in description.rules.items():
        saved.check_layer(layer_idx, rules.get(layer_idx, ()))


def _first_difference(path: str, theirs: object, ours: object) -> str:
    """Words where two JSON values that are not equal differ."""
    if isinstance(theirs, list) and isinstance(ours, list) and not path.endswith("shape"):
        if len(theirs) != len(ours):
            return f"it has {len(theirs)} {path}, and this cache has {len(ours)}"
        index = next(i for i in range(len(ours)) if theirs[i] != ours[i])
        return _first_difference(f"{path}[{index}]", theirs[index], ours[index])
    if isinstance(theirs, dict) and isinstance(ours, dict) and theirs.keys() == ours.keys():
        name = next(name for name in ours if theirs[name] != ours[name])
        return _first_difference(f"{path}.{name}".lstrip("."), theirs[name], ours[name])
    return f"its {path} is {theirs!r:.120}, and this cache's is {ours!r:.120}"


def _checked_stored_tokens(cache: CacheParts, description: StateDescription) -> StoredTokens:
    if description.context_len and (cache.mapping.star is None or cache.mapping.cp_size == 1):
        raise _damaged("it has a context_len, but its mapping splits no context")
    stored = cache.stored_tokens(description.num_tokens, description.context_len)
    if description.num_stored != stored.total:
        raise _damaged(f"it stores {description.num_stored} of {description.num_tokens} tokens, not {stored.total}")
    return stored


def _plan_table(cache: CacheParts, group: LayerGroup, description: StateDescription, stored: StoredTokens) -> _Table:
    length = ceil_div(stored.slot_of(stored.total), group.page_size)
    hole = description.holes[group.index]
    if hole.start == hole.end:
        return _Table(length, range(0), Span(0, 0))
    if not _hole_is_hidden(cache, group, description, stored):
        raise _damaged(f"it lacks the tokens from {hole.start} to {hole.end}, which its next token can see")
    first_released = 0 if description.context_len else group.sink_pages
    start = hole.start
    end = stored.slot_of(hole.end)
    released = range(first_released, end // group.page_size)
    if released:
        start = min(start, first_released * group.page_size)
    return _Table(length, released, Span(start, end))


def _hole_is_hidden(cache: CacheParts, group: LayerGroup, description: StateDescription, stored: StoredTokens) -> bool:
    """Whether the tokens that a state lacks in this group are ones that its cache may have let go of."""
    hole = description.holes[group.index]
    if description.context_len:  # Under Star that is the anchor's copy, once the context is whole.
        return hole == Range(0, stored.anchor) and description.num_tokens >= description.context_len
    if group.window is None or cache.ledger.stripes is not None:
        return False
    first_seen = description.num_tokens - group.window + 1
    return group.sinks <= hole.start and hole.end <= first_seen


def _damaged(problem: str) -> InvalidInputError:
    return InvalidInputError(f"this state is damaged: {problem}")


def _take_pages(cache: CacheParts, group: LayerGroup, record: int, table: _Table) -> None:
    size = group.page_size
    is_held = np.ones(table.length, bool)
    is_held[table.released.start : table.released.stop] = False
    pages = np.full(table.length, RELEASED, np.int32)
    pages[is_held] = group.pool.take(table.num_held)
    group.tables.put(record, pages)
    if table.released:
        group.released[record] = table.released.stop
    # With another page size, a page that is held may reach into the hole. Kernels read it whole, so it must be finite.
    in_hole = pages[table.hole.start // size : ceil_div(table.hole.end, size)]
    if (in_hole != RELEASED).any():
        cache.storage.clear(group.index, in_hole[in_hole != RELEASED])
        group.holes[record] = table.hole


def _fill(cache: CacheParts, record: int, state: RequestState) -> bytearray:
    """Copies the state's tensors into the record's pages and slots. Returns its token ids."""
    places = find_places(cache, record, state.description)
    token_bytes = bytearray()
    for name, start, stop in state.pieces():
        rows = state.read(name, start, stop)
        if name == TOKEN_IDS:
            token_bytes += rows.numpy().tobytes()
        else:
            places[name].rows.write(places[name].tensor, start, rows)
    for group in cache.ledger.groups:
        pages = cache.ledger.pages(group, record)
        cache.storage.summarise(group.index, pages[pages != RELEASED])
    return token_bytes


def _note_history(cache: CacheParts, record: int, description: StateDescription) -> None:
    ledger = cache.ledger
    ledger.tokens[record] = description.num_tokens
    ledger.context_len[record] = description.context_len
    ledger.remote_tail[record] = description.context_len > 0 and not cache.stores_tail
    ledger.notes[record] = copy.deepcopy(description.notes)
    ledger.has_loaded = True
    ledger.loaded[record] = description.num_tokens
    ledger.loaded_provenance[record] = LoadedProvenance({}, description.rules)
    if description.trusted and cache.prefixes.enabled:
        rules = {layer_idx: rule.as_rule(cache.mapping.star) for layer_idx, rule in description.rules.items()}
        ledger.provenance[record] = Provenance(rules)
        ledger.trusted[record] = description.num_tokens


def _trail(saved: PromptDescription, token_bytes: bytearray, page_size: int) -> Trail:
    prompt = Prompt.of(
        length=saved.length,
        root=bytes.fromhex(saved.root),
        marked=tuple((mark.position, bytes.fromhex(mark.digest)) for mark in saved.marks),
        spans=tuple(Span(span.start, span.end) for span in saved.spans),
        marked_end=saved.marked_end,
        page_size=page_size,
    )
    return Trail(prompt, page_size, token_bytes, [prompt.root], open=saved.open, publishes=saved.publishes)
