"""Whether reading shared prefixes once is worth a launch of its own."""

import numpy as np

from attnmux.arrays import ceil_div
from attnmux.forward.segments import Group
from attnmux.forward.sharing import SharedPrefixes, find_shared_prefixes
from attnmux.metadata.params import PlanParams
from attnmux.metadata.step import Step
from attnmux.routing.card import Card
from attnmux.routing.costs import key_bytes, moving_time, us_per_profile_ns

_EXTRA_LAUNCHES = 3  # a gather of the queries, the attention kernel and a merge
_TILE = 128  # the (query, head) pairs in a thread block that reads a prefix
_TILE_NS = 25  # that block's time per key


def share_prefixes(group: Group, step: Step, params: PlanParams, card: Card) -> list[Group]:
    """Returns the group without its shared prefixes and a group of those, or the group alone if that is faster."""
    if not params.paged:
        return [group]
    prefixes = find_shared_prefixes(group, step.page_table(params.layer_group or 0), params)
    if prefixes is None:
        return [group]
    gain = sharing_gain(prefixes, params, card)
    if gain <= _EXTRA_LAUNCHES * card.launch_us:
        return [group]
    why = f"{prefixes.count} shared prefixes read once, saving {gain:.0f} us"
    return [prefixes.own_group(), prefixes.shared_group()._replace(why=why)]


def sharing_gain(prefixes: SharedPrefixes, params: PlanParams, card: Card) -> float:
    """Returns the microseconds that reading these prefixes once would save, before the cost of the launches."""
    read = key_bytes(params) / card.bytes_per_us
    apart = (1 + prefixes.sharers) / 2 * read  # The L2 cache already halves the cost of reading a key again.

    tiles = ceil_div(prefixes.q_len * params.group_size, _TILE)
    compute = _TILE_NS * us_per_profile_ns(params, card) * params.num_kv_heads / card.processors
    together = np.maximum(read, tiles * compute)

    gather_and_merge = moving_time(2 * int(prefixes.q_len.sum()), params, card) - card.launch_us
    return float(prefixes.k_len @ (apart - together) - gather_and_merge)
