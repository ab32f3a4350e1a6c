"""The fastest way for FlashInfer to run one set of segments: which kernel, reading its keys from where."""

from typing import NamedTuple

import numpy as np

from attnmux.backends.flashinfer import cuts
from attnmux.backends.flashinfer.profiles import fa2_profile, fa3_profile, may_split
from attnmux.forward.segments import Group, adjoin
from attnmux.metadata.params import PlanParams
from attnmux.metadata.rows import Rows
from attnmux.routing import costs
from attnmux.routing.card import Card

SCRATCH_BYTES = 2**28  # The keys and values gathered for one launch fit in this, unless its own new keys are more.
_FA3_MIN_QUERIES = 32  # With no more than this mean per segment, FlashAttention-3 (fa3) is never the faster.


class Option(NamedTuple):
    """One way to run some segments: its estimated microseconds, and its launches."""

    time: float
    groups: list[Group]


def fastest(options: list[Option]) -> Option:
    """Returns the option with the least time, and the first of equals."""
    return min(options, key=lambda option: option.time)


class KernelChooser(NamedTuple):
    """Weighs FlashInfer's kernels for the segments of one step and layer.

    Attributes:
        rows: The step's rows.
        first_row: The first of them whose tokens the layer is given.
        params: The layer.
        card: The GPU.
    """

    rows: Rows
    first_row: int
    params: PlanParams
    card: Card

    def choose(self, group: Group) -> list[Group]:
        """Returns the fastest launches for segments whose masks are aligned. The first's `why` has the estimates."""
        queries = int(group.segments.q_len.sum())
        options = {"fa2": self._fa2(group, queries)}
        if queries > _FA3_MIN_QUERIES * group.segments.size and self._fa3_can_run(group):
            options |= self._fa3_options(group._replace(kernel="fa3"))

        why = ", ".join(f"{name} {option.time:.0f} us" for name, option in options.items())
        if group.why:
            why = f"{group.why}; {why}"
        first, *others = fastest(list(options.values())).groups
        return [first._replace(why=why), *others]

    def _fa2(self, group: Group, queries: int) -> Option:
        params = self.params
        profile = fa2_profile(queries * params.group_size // group.segments.size, params)
        time, split = costs.estimate(group, profile, params, self.card, splits=may_split(group, params))
        group = group._replace(kernel="fa2", source="pages", split=split)
        if (profile.tile > 16 or not params.paged) and self._keys_are_in_inputs(group):
            group = group._replace(source="inputs")
        elif not params.paged:
            group = group._replace(source="gathered")
        return Option(time, [group])

    def _fa3_can_run(self, group: Group) -> bool:
        if not self.card.hopper or self.params.bias or self.params.mask == "custom":
            return False
        return group.causal or not group.window

    def _fa3_options(self, group: Group) -> dict[str, Option]:
        params = self.params
        ragged_time = self._unsplit_time(group, fa3_profile(params, paged=False))
        if self._keys_are_in_inputs(group) and self._rows_end_on_tiles(group):
            options = {"fa3": Option(ragged_time, [group._replace(source="inputs")])}
            if group.causal:  # Pages are slower to read, and pay only where no mask keeps the keys from being split.
                return options
        else:
            options = {"fa3 on a copy": self._fa3_on_a_copy(group, ragged_time)}
        if params.paged and not params.quantized:
            options["paged fa3"] = self._paged_fa3(group)
        return options

    def _rows_end_on_tiles(self, group: Group) -> bool:
        """Ragged fa3 loads whole tiles of keys, so a NaN among the next row's values would otherwise reach a row."""
        tile = 128
        if self.params.head_dim == 256:
            tile = 64
        elif self.params.head_dim == 128 and not group.causal:
            tile = 192
        return not (group.segments.k_len[:-1] % tile).any()

    def _fa3_on_a_copy(self, group: Group, ragged_time: float) -> Option:
        params = self.params
        token_bytes = params.num_kv_heads * (params.head_dim + params.v_head_dim) * params.dtype.itemsize
        traffic = 1.7 if params.quantized else 2.2  # per byte of the copy
        copy_time = int(group.segments.k_len.sum()) * token_bytes * traffic / self.card.bytes_per_us
        launches = cuts.limit_keys(group._replace(source="gathered"), max(SCRATCH_BYTES // 2 // token_bytes, 1))
        return Option(ragged_time + self.card.launch_us + copy_time, launches)

    def _paged_fa3(self, group: Group) -> Option:
        """Runs the segments whole, or cut by keys if that pays, since fa3 cannot split them itself."""
        profile = fa3_profile(self.params, paged=True)
        whole = Option(self._unsplit_time(group, profile), [group])
        if group.window or (group.causal and not np.count_nonzero(group.segments.offset)):
            return whole
        peeled = cuts.peel(group, self.params.page_size)
        unmasked = cuts.drop_empty(peeled.unmasked)
        if not unmasked.segments.size:
            return whole
        wary = profile._replace(setup_us=2 * profile.setup_us)  # Estimates for many pieces are the least sure.
        pieces_time, split = costs.estimate(unmasked, wary, self.params, self.card)
        if not split:
            return whole

        launches = []
        time = 0.0
        if peeled.diagonal is not None and peeled.diagonal.segments.k_len.any():
            diagonal = cuts.drop_empty(peeled.diagonal)
            launches.append(diagonal)
            time += self._unsplit_time(diagonal, profile) + self.card.launch_us
        launches.append(unmasked.cut(unmasked.segments.split_keys(split)))
        time += costs.moving_time(int(unmasked.segments.q_len.sum()), self.params, self.card)  # to gather the queries
        return fastest([whole, Option(time + pieces_time, launches)])

    def _unsplit_time(self, group: Group, profile: costs.KernelProfile) -> float:
        return costs.estimate(group, profile, self.params, self.card, splits=False).time

    def _keys_are_in_inputs(self, group: Group) -> bool:
        """Whether the keys are one run of the tensors given to `forward`, and equal to those in the cache."""
        if self.params.quantized:
            return False
        starts = group.segments.input_starts(self.rows, self.first_row)
        return starts is not None and adjoin(starts, group.segments.k_len)
