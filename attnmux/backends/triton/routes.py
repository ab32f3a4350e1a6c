"""How TRITON sorts a step's segments into launches, one for each size of tile, and how it splits their keys."""

import numpy as np

from attnmux.backends.triton.tiles import KERNELS, MOST_PAIRS, PREFILL, kernel_index, tile_profile
from attnmux.forward.segments import Group
from attnmux.metadata.params import PlanParams
from attnmux.metadata.step import Step
from attnmux.routing import costs
from attnmux.routing.card import Card, card_of
from attnmux.routing.prefixes import share_prefixes

_INVARIANT_SPLIT = 512  # With `batch_invariant`, a piece has at least so many keys.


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
        if group.kernel == PREFILL:
            return group._replace(why="never split")
        return group._replace(split=_INVARIANT_SPLIT, why="or more, by each row's own length alone")

    source = group.source
    if group.kernel == PREFILL and _may_read_inputs(group, step, params):
        source = "inputs"
    profile = tile_profile(group.kernel, params, card)
    spare_blocks = card.processors * profile.resident if params.graph else None  # A graph's launch has a wave to spare.
    estimate = costs.estimate(group, profile, params, card, spare_blocks=spare_blocks)
    why = f"about {estimate.time:.0f} us"
    if group.why:
        why = f"{group.why}; {why}"
    return group._replace(source=source, split=estimate.split, why=why)


def _may_read_inputs(group: Group, step: Step, params: PlanParams) -> bool:
    """Whether the tensors given to `forward` hold all the keys, just as the cache does. They are faster to read."""
    if params.graph or params.quantized or params.latent:
        return False
    first_row, _ = step.row_range(params.input_type)
    return group.segments.input_starts(step.rows, first_row) is not None
