"""How TRITON sorts a step's segments into launches, one for each size of tile, and how it splits their keys."""

import numpy as np

from attnmux.arrays import ceil_div
from attnmux.backends.triton.tiles import KERNELS, MOST_PAIRS, PREFILL, kernel_index, tile_profile
from attnmux.forward.segments import Group
from attnmux.metadata.params import PlanParams
from attnmux.metadata.step import Step
from attnmux.routing import costs
from attnmux.routing.card import Card, card_of
from attnmux.routing.prefixes import share_prefixes

_INVARIANT_SPLIT = 512  # With `batch_invariant`, a piece has at least so many keys.
_MOST_LIST_PIECES = 32  # of a query's `key_indices`
_LEAST_LIST_SPLIT = 128  # A row has no more such pieces than it has runs of so many keys.


def route_step(group: Group, step: Step, params: PlanParams, *, may_share: bool) -> list[Group]:
    """Returns the launches for a group of a step. If it `may_share`, shared prefixes are read once where that pays."""
    card = card_of(step.device)
    parts = share_prefixes(group, step, params, card) if may_share else [group]
    launches = []
    for part in parts:
        for launch in _sort_by_size(part, params):
            launches.append(_split_keys(launch, step, params, card))
    return launches


def _sort_by_size(group: Group, params: PlanParams) -> list[Group]:
    """Returns a group for each kernel that has segments, the largest tile first."""
    if params.key_block:  # Each query has keys of its own, and so tiles of its own.
        return [group._replace(kernel=KERNELS[kernel_index(params.group_size)])]
    q_len = group.segments.q_len
    smallest = kernel_index(int(q_len[q_len.argmin()]) * params.group_size)
    largest = kernel_index(int(q_len[q_len.argmax()]) * params.group_size)
    if smallest == largest:
        return [group._replace(kernel=KERNELS[largest])]
    indices = np.searchsorted(MOST_PAIRS, q_len * params.group_size)
    parts = []
    for index in range(largest, smallest - 1, -1):
        members = (indices == index).nonzero()[0]
        if len(members):
            parts.append(group.take(members)._replace(kernel=KERNELS[index]))
    return parts


def _split_keys(group: Group, step: Step, params: PlanParams, card: Card) -> Group:
    """Sets `split`, by which the kernel cuts the keys."""
    if params.batch_invariant:
        if group.kernel == PREFILL or params.key_block:
            return group._replace(why="never split")
        return group._replace(split=_INVARIANT_SPLIT, why="or more, by each row's own length alone")

    profile = tile_profile(group.kernel, params, card)
    wave = card.processors * profile.resident
    if params.key_block:
        return _split_lists(group, wave, params)

    source = group.source
    if group.kernel == PREFILL and _may_read_inputs(group, step, params):
        source = "inputs"
    spare_blocks = wave if params.graph else None
    estimate = costs.estimate(group, profile, params, card, spare_blocks=spare_blocks)
    why = f"about {estimate.time:.0f} us"
    if group.why:
        why = f"{group.why}; {why}"
    return group._replace(source=source, split=estimate.split, why=why)


def _split_lists(group: Group, wave: int, params: PlanParams) -> Group:
    """The lists of indices may differ in every layer, so the pieces are simply as many as fill the card."""
    segments = group.segments
    pieces = min(wave // (int(segments.q_len.sum()) * params.num_kv_heads), _MOST_LIST_PIECES)
    if pieces < 2:
        return group._replace(why="each query reads its own indices")
    split = max(ceil_div(int(segments.k_len.max()), pieces), _LEAST_LIST_SPLIT)
    return group._replace(split=split, why=f"each query reads its own indices, in up to {pieces} pieces")


def _may_read_inputs(group: Group, step: Step, params: PlanParams) -> bool:
    """Whether the tensors given to `forward` hold all the keys, just as the cache does. They are faster to read."""
    if params.graph or params.quantized or params.latent or params.masks_pages:
        return False
    first_row, _ = step.row_range(params.input_type)
    return group.segments.input_starts(step.rows, first_row) is not None
