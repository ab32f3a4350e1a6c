"""How FLASHINFER sorts a step's segments into launches. `choices.py` then picks the kernel for each."""

from typing import NamedTuple

import numpy as np

from attnmux.arrays import Ints
from attnmux.backends.flashinfer import cuts
from attnmux.backends.flashinfer.choices import KernelChooser, Option, fastest
from attnmux.backends.flashinfer.profiles import fa2_profile
from attnmux.forward.segments import Group
from attnmux.metadata.params import PlanParams
from attnmux.metadata.step import Step
from attnmux.routing.card import Card, card_of
from attnmux.routing.costs import split_for_graph
from attnmux.routing.prefixes import share_prefixes


class _Partition(NamedTuple):
    """The launch that each kind of segment goes to. The launch with the highest number runs first."""

    decode: int  # up to 16 (query, head) pairs for a KV head
    short: int  # up to 64 pairs
    medium: int  # up to 64 queries
    chunk: int  # more queries, on cached keys
    prompt: int  # more queries, on keys that are all new


_KIND = _Partition(decode=0, short=1, medium=2, chunk=3, prompt=4)  # each kind's place in a partition
_PARTITIONS = {
    "all together": _Partition(decode=0, short=0, medium=0, chunk=0, prompt=0),
    "decode apart": _Partition(decode=0, short=1, medium=1, chunk=1, prompt=1),
    "prefill apart": _Partition(decode=0, short=0, medium=0, chunk=1, prompt=1),
    "decode and prefill apart": _Partition(decode=0, short=1, medium=1, chunk=2, prompt=2),
    "each size apart": _Partition(decode=0, short=1, medium=2, chunk=3, prompt=3),
    "decode and prompts apart": _Partition(decode=0, short=1, medium=1, chunk=1, prompt=2),
    "chunks and prompts apart": _Partition(decode=0, short=0, medium=0, chunk=1, prompt=2),
    "decode, chunks and prompts apart": _Partition(decode=0, short=1, medium=1, chunk=2, prompt=3),
    "each kind apart": _KIND,
}
_LAUNCH_OF_KIND = np.array(list(_PARTITIONS.values()))  # [partitions, kinds]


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
    launches = []
    for part in cuts.align_masks(group, params):
        if params.latent == "generation":
            launches += cuts.cut_for_mla(part._replace(kernel="mla"), params.num_heads)
        elif params.graph:
            launches += _route_for_graph(part._replace(kernel="fa2"), params, chooser.card)
        else:
            launches += _best_partition(part, chooser).groups
    return launches


def _route_for_graph(group: Group, params: PlanParams, card: Card) -> list[Group]:
    """Cuts a fixed number of pieces, since FlashInfer's own split changes the launches with the lengths."""
    if group.sink_queries or (group.window and params.mask != "custom"):
        return [group]
    unmasked, diagonal = cuts.peel(group, params.page_size)
    profile = fa2_profile(int(group.segments.q_len[0]) * params.group_size, params)
    pieces = split_for_graph(unmasked, profile, params, card)
    if diagonal is None:
        return [pieces]
    return [diagonal, pieces]


def _best_partition(group: Group, chooser: KernelChooser) -> Option:
    """Tries each of `_PARTITIONS` that sorts these segments in its own way."""
    if group.segments.q_len.max() * chooser.params.group_size <= 16:
        return chooser.choose(group)

    distinct = {labels.tobytes(): labels for labels in _LAUNCH_OF_KIND[:, _kinds(group, chooser)]}
    chosen: dict[bytes, Option] = {}  # Partitions have launches in common, so each is weighed only once.
    options = []
    for labels in distinct.values():
        parts = []
        for label in np.unique(labels)[::-1]:
            members = labels == label
            key = members.tobytes()
            if key not in chosen:
                chosen[key] = chooser.choose(group.take(members), is_whole=bool(members.all()))
            parts.append(chosen[key])
        options.append(_in_sequence(parts, chooser.card))
    return fastest(options)


def _kinds(group: Group, chooser: KernelChooser) -> Ints:
    """Returns each segment's entry of `_KIND`."""
    segments = group.segments
    rows = chooser.rows
    group_size = chooser.params.group_size
    kinds = np.searchsorted([16, 64, 64 * group_size], segments.q_len * group_size)
    first_new_key = rows.slots - rows.kv_lens
    has_only_new_keys = segments.k_start >= first_new_key[segments.row]
    return np.where((kinds == _KIND.chunk) & has_only_new_keys, _KIND.prompt, kinds)


def _in_sequence(parts: list[Option], card: Card) -> Option:
    draining = 2 * card.launch_us * (len(parts) - 1)  # The card runs empty between launches.
    time = sum(part.time for part in parts) + draining
    return Option(time, [launch for part in parts for launch in part.groups])
