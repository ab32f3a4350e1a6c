"""How FLASHINFER sorts a step's segments into launches. `choices.py` then picks the kernel for each."""

import numpy as np

from attnmux.backends.flashinfer import cuts
from attnmux.backends.flashinfer.choices import KernelChooser
from attnmux.backends.flashinfer.profiles import fa2_profile, fa3_profile, graph_spare_blocks, may_split
from attnmux.forward.segments import Group
from attnmux.metadata.params import PlanParams
from attnmux.metadata.step import Step
from attnmux.routing import costs
from attnmux.routing.card import Card, card_of
from attnmux.routing.prefixes import share_prefixes

_FEW_QUERIES = 64  # A segment with no more may go to a launch apart from the prefills.

# These two were fitted, so that the rule agrees with estimates of both ways on random batches.
_APART_US = 20.0  # the cost of a second launch, with the time in which the card runs empty
_APART_MOVES = 4  # what gathering the queries and scattering the results cost, in moves of all the tokens


def route_step(group: Group, step: Step, params: PlanParams) -> list[Group]:
    """Returns the launches for a group of a step, with its shared prefixes read once where that pays."""
    card = card_of(step.device)
    first_row, _ = step.row_range(params.input_type)
    chooser = KernelChooser(step.rows, first_row, params, card)
    if params.latent or params.graph:  # A graph cannot gain the launch for a prefix.
        return route(group, chooser)
    launches = []
    for part in share_prefixes(group, step, params, card):
        launches += route(part, chooser)
    return launches


def route(group: Group, chooser: KernelChooser) -> list[Group]:
    """Returns the launches for a group, each with its kernel named."""
    params = chooser.params
    if params.key_block:  # The kernel masks each query's keys itself.
        return cuts.cut_for_indexed_mla(group._replace(kernel="mla"), params.num_heads)
    launches = []
    for aligned in cuts.align_masks(group, params):
        if params.latent == "generation":
            launches += cuts.cut_for_mla(aligned._replace(kernel="mla"), params.num_heads)
        elif params.graph:
            launches.append(_route_for_graph(aligned, params, chooser.card))
        else:
            for part in _set_prefills_apart(aligned, params, chooser.card):
                launches += chooser.choose(part)
    return launches


def _route_for_graph(group: Group, params: PlanParams, card: Card) -> Group:
    """A graph always makes one launch of fa2, which has spare blocks for the pieces of any step."""
    profile = fa2_profile(int(group.segments.q_len[0]) * params.group_size, params)
    estimate = costs.estimate(
        group, profile, params, card, splits=may_split(group, params), spare_blocks=graph_spare_blocks(card)
    )
    return group._replace(kernel="fa2", split=estimate.split, why=f"fa2 {estimate.time:.0f} us")


def _set_prefills_apart(group: Group, params: PlanParams, card: Card) -> list[Group]:
    """Gives the segments of few queries their own launch, if they would waste more in the large tiles of the others."""
    segments = group.segments
    has_few = segments.q_len <= _FEW_QUERIES
    if np.count_nonzero(has_few) in (0, segments.size):
        return [group]
    few = group.take(has_few)
    many = group.take(~has_few)

    profile = fa3_profile(params, paged=True)
    idle_share = 1 - few.segments.q_len / profile.tile
    us_per_key = profile.alone_ns * costs.us_per_profile_ns(params, card) * params.num_heads / card.processors
    waste = float(idle_share.dot(few.segments.k_len)) * us_per_key
    cost = _APART_US
    if np.count_nonzero(has_few[1:] != has_few[:-1]) > 1:  # The two kinds are interleaved.
        cost += _APART_MOVES * costs.moving_time(int(segments.q_len.sum()), params, card)
    if waste <= cost:
        return [group]
    return [many, few]
