"""How TRITON sorts a step's segments into launches, one for each size of tile, and how it splits their keys."""

import numpy as np

from attnmux.arrays import ceil_div
from attnmux.backends.triton.tiles import DECODE, PREFILL, SHORT, tile_profile
from attnmux.forward.segments import Group
from attnmux.metadata.params import PlanParams
from attnmux.metadata.step import Step
from attnmux.routing import costs
from attnmux.routing.card import Card, card_of
from attnmux.routing.prefixes import share_prefixes

_KERNELS = (DECODE, SHORT, PREFILL)
_MOST_PAIRS = (16, 64)  # the (query, head) pairs that a segment of DECODE, and one of SHORT, may have for a KV head

# With `batch_invariant`, a row has up to so many pieces, each of at least so many keys.
_INVARIANT_PIECES = 16
_INVARIANT_MIN_SPLIT = 512


def route_step(group: Group, step: Step, params: PlanParams) -> list[Group]:
    """Returns the launches for a group of a step, with its shared prefixes read once where that pays."""
    card = card_of(step.device)
    launches = []
    for part in share_prefixes(group, step, params, card):
        for launch in _sort_by_size(part, params):
            launches.append(_split_keys(launch, step, params, card))
    return launches


def _sort_by_size(group: Group, params: PlanParams) -> list[Group]:
    """Returns a group for each kernel that has segments, the largest tile first."""
    places = np.searchsorted(_MOST_PAIRS, group.segments.q_len * params.group_size)
    present = np.bincount(places).nonzero()[0]
    if len(present) == 1:
        return [group._replace(kernel=_KERNELS[present[0]])]
    return [group.take(places == place)._replace(kernel=_KERNELS[place]) for place in present[::-1]]


def _split_keys(group: Group, step: Step, params: PlanParams, card: Card) -> Group:
    if params.batch_invariant:
        if group.kernel == PREFILL:
            return group
        return _split_by_own_length(group, params)
    if params.graph:
        if group.sink_queries:
            return group
        return costs.split_for_graph(group, tile_profile(group, params, card), params, card)

    if group.kernel == PREFILL and not params.quantized:
        first_row, _ = step.row_range(params.input_type)
        if group.segments.input_starts(step.rows, first_row) is not None:
            group = group._replace(source="inputs")
    return _split_for_speed(group, params, card)


def _split_for_speed(group: Group, params: PlanParams, card: Card) -> Group:
    time, split = costs.estimate(group, tile_profile(group, params, card), params, card)
    why = f"about {time:.0f} us"
    if split:
        group = group.cut(group.segments.split_keys(split))
        why = f"pieces of {split} keys; {why}"
    if group.why:
        why = f"{group.why}; {why}"
    return group._replace(why=why)


def _split_by_own_length(group: Group, params: PlanParams) -> Group:
    """Splits so that the order of a row's arithmetic does not depend on its neighbours."""
    segments = group.segments
    sizes = ceil_div(segments.k_len, _INVARIANT_PIECES * 128) * 128
    sizes = np.maximum(sizes, _INVARIANT_MIN_SPLIT)
    counts = None
    if params.graph:
        counts = np.full(segments.size, _INVARIANT_PIECES)
    return group._replace(segments=segments.split_keys(sizes, counts), why="each row split by its own length alone")
