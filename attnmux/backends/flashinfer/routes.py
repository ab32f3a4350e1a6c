"""Which FlashInfer kernel runs which rows.

fa2 packs a KV head's query heads into a tile and can split the keys, so it suits few queries per row. fa3 does
neither, but has twice the arithmetic. Both align masks to the bottom right of a segment.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from attnmux.arrays import Ints, ceil_div, indptr
from attnmux.forward.costs import Card, Engine, card_of, estimate, moving_time, split_evenly
from attnmux.forward.segments import Group, adjoin
from attnmux.forward.sharing import share_prefixes
from attnmux.metadata.params import PlanParams
from attnmux.metadata.rows import Rows
from attnmux.metadata.step import Step

SCRATCH_BYTES = 2**28  # of keys and values gathered for one launch, unless its own new keys are more
_MLA_TILES = 8192  # its planner has room for 16,384 work items

# Fitted to timings on an H100. fa2's are by its tile and whether the cache is FP8; (64, True) is interpolated.
_FA2 = {
    # tile, packs_heads, resident, alone, shared, setup, disorder, merging, merge_setup, min_split
    (16, False): Engine(16, True, 2, 11.0, 7.4, 2.6, 0.4, 0.2, 3.1, 64),
    (64, False): Engine(64, True, 2, 22.5, 13.8, 1.8, 0.3, 1.5, 4.0),
    (128, False): Engine(128, True, 2, 39.7, 22.8, 2.5, 0.85, 1.5, 2.0),
    (16, True): Engine(16, True, 2, 21.0, 10.2, 2.6, 0.3, 0.2, 7.0, 64),
    (64, True): Engine(64, True, 2, 28.0, 20.0, 1.8, 0.3, 1.5, 4.0),
    (128, True): Engine(128, True, 2, 45.0, 29.3, 2.5, 0.85, 1.5, 2.0),
}
_FA3_RAGGED = Engine(128, False, 1, 11.2, 0.0, 3.3, 0.4, min_split=1024)
_FA3_PAGED = Engine(128, False, 1, 14.1, 0.0, 3.6, 0.8, 0.6, min_split=1024)


class Option(NamedTuple):
    time: float
    groups: list[Group]


class Router(NamedTuple):
    rows: Rows
    first_row: int
    params: PlanParams
    card: Card

    def route(self, group: Group) -> list[Group]:
        if self.params.latent == "generation":
            return [each for part in self._aligned(group) for each in self._latent(part)]
        if self.params.graph:
            return self._for_graph(group)
        return [each for part in self._aligned(group) for each in self._partition(part).groups]

    def _aligned(self, group: Group) -> Iterator[Group]:
        """Pieces whose masks end at their bottom right corner."""
        segments = group.segments
        if self.params.mask == "custom" or self.params.graph:  # a custom mask takes the window in
            yield group
        elif group.window and self.params.mask == "full":
            # A two-sided window is a causal one, twice as wide, that ends ahead of the query; until the keys run out.
            ahead = group.window - 1
            count = np.clip(segments.k_len - segments.offset - ahead, 0, segments.q_len)
            shifted = segments._replace(
                q_len=count, k_len=segments.offset + ahead + count, offset=segments.offset + ahead
            )
            rest = segments.queries(count, segments.q_len - count)
            parts = group._replace(segments=shifted, causal=True, window=2 * ahead + 1), group._replace(segments=rest)
            yield from (part.take(part.segments.q_len > 0) for part in parts if part.segments.q_len.any())
        elif group.causal and (past := segments.offset + segments.q_len > segments.k_len).any():
            if not past.all():
                yield group.take(~past)
            yield group.take(past)._replace(causal=False)
        else:
            yield group

    def _partition(self, group: Group) -> Option:
        """Tries a few ways to sort the rows into launches, by their number of queries."""
        segments = group.segments
        packed = segments.q_len * self.params.group_size
        if packed.max() <= 16:
            return self._launch(group)
        size = np.searchsorted([16, 64, 64 * self.params.group_size], packed)  # decode, two kinds of short, long
        fresh = segments.k_start >= (self.rows.slots - self.rows.kv_lens)[segments.row]
        launches: dict[bytes, Option] = {}

        def cost(labels: Ints) -> Option:
            parts = []
            for label in np.unique(labels)[::-1]:
                members = labels == label
                if (key := members.tobytes()) not in launches:
                    launches[key] = self._launch(group.take(members), alone=bool(members.all()))
                parts.append(launches[key])
            time = sum(part.time for part in parts) + 2 * self.card.launch * (len(parts) - 1)  # each drains the card
            return Option(time, [each for part in parts for each in part.groups])

        ways = [size * 0, np.minimum(size, 1), size // 3, np.minimum(size, 1) + size // 3, size]
        ways += [way + fresh * (size == 3) for way in ways[1:]]
        return min(map(cost, {way.tobytes(): way for way in ways}.values()), key=lambda option: option.time)

    def _launch(self, group: Group, alone: bool = True) -> Option:
        """The fastest kernel for these segments."""
        params, card, segments = self.params, self.card, group.segments
        queries = int(segments.q_len.sum())
        options = {"fa2": self._fa2(group, queries)}
        if queries > 32 * segments.size and self._has_fa3(group):
            options |= self._fa3(group)
        if not alone and group.token_range() is None:
            scattered = 2 * moving_time(queries, params, card)
            options = {name: Option(time + scattered, groups) for name, (time, groups) in options.items()}
        best = min(options.values(), key=lambda option: option.time)
        why = f"{group.why}; " * bool(group.why) + ", ".join(
            f"{name} {time:.0f} us" for name, (time, _) in options.items()
        )
        return Option(best.time, [best.groups[0]._replace(why=why), *best.groups[1:]])

    def _fa2(self, group: Group, queries: int) -> Option:
        params = self.params
        engine = fa2_engine(queries * params.group_size // group.segments.size, params)
        # With a window and no causal mask, fa2's own split drops keys.
        splits = group.causal or not group.window or params.mask == "custom"
        time, split = estimate(group, engine, params, self.card, splits=splits)
        source = "pages" if params.paged else "gathered"
        if (engine.tile > 16 or not params.paged) and self._in_place(group):
            source = "inputs"
        return Option(time, [group._replace(kernel="fa2", source=source, split=split)])  # type: ignore[arg-type]

    def _has_fa3(self, group: Group) -> bool:
        params = self.params
        return self.card.hopper and not params.bias and params.mask != "custom" and (group.causal or not group.window)

    def _fa3(self, group: Group) -> dict[str, Option]:
        params, card, segments = self.params, self.card, group.segments
        group = group._replace(kernel="fa3")
        options = {}
        # Ragged fa3 loads whole tiles, so a NaN among the next row's values would reach this one.
        tile = 64 if params.head_dim == 256 else 192 if params.head_dim == 128 and not group.causal else 128
        if self._in_place(group) and not (segments.k_len[:-1] % tile).any():
            time = estimate(group, fa3_engine(params, paged=False), params, card, splits=False).time
            options["fa3"] = Option(time, [group._replace(source="inputs")])
        else:
            copy = (
                int(segments.k_len.sum()) * self._token_bytes() * (1.7 if params.quantized else 2.2) / card.bytes_per_us
            )
            time = estimate(group, fa3_engine(params, paged=False), params, card, splits=False).time
            options["fa3 on a copy"] = Option(time + card.launch + copy, self._in_scratch(group))
        if params.paged and not params.quantized:
            options["paged fa3"] = min(self._paged_fa3(group), key=lambda option: option.time)
        return options

    def _paged_fa3(self, group: Group) -> Iterator[Option]:
        """Whole, and cut by keys if that may pay: fa3 cannot split them itself."""
        params, card, engine = self.params, self.card, fa3_engine(self.params, paged=True)
        yield Option(estimate(group, engine, params, card, splits=False).time, [group])
        if group.window:
            return
        seen, *diagonal = (part.take(part.segments.k_len > 0) for part in self._peel(group, params.page_size))
        wary = engine._replace(setup=2 * engine.setup)  # estimates for many pieces are the least sure
        if seen.segments.size and (best := estimate(seen, wary, params, card)).split:
            diagonal = [part for part in diagonal if part.segments.size]
            time = sum(estimate(part, engine, params, card, splits=False).time + card.launch for part in diagonal)
            time += moving_time(int(seen.segments.q_len.sum()), params, card)  # gathering their queries
            yield Option(time + best.time, [*diagonal, seen.cut(seen.segments.split_keys(best.split))])

    def _in_place(self, group: Group) -> bool:
        """Whether the keys are one run of the tensors given to `forward`."""
        starts = None if self.params.quantized else group.segments.input_starts(self.rows, self.first_row)
        return starts is not None and adjoin(starts, group.segments.k_len)

    def _token_bytes(self) -> int:
        params = self.params
        return params.num_kv_heads * (params.head_dim + params.v_head_dim) * params.dtype.itemsize

    def _in_scratch(self, group: Group) -> list[Group]:
        """Launches whose gathered keys each fit the scratch space."""
        group, most = group._replace(source="gathered"), max(SCRATCH_BYTES // 2 // self._token_bytes(), 1)
        if group.segments.k_len.sum() <= 2 * most:
            return [group]
        parts = [group]
        if not group.window:
            parts = self._peel(group, 1)
            parts[0] = parts[0].cut(parts[0].segments.split_keys(most))
        launches = []
        for part in (part.take(part.segments.k_len > 0) for part in parts[::-1] if part.segments.k_len.any()):
            turn = indptr(part.segments.k_len)[:-1] // most
            launches += [part.take(turn == each) for each in np.unique(turn)]
        return launches

    def _peel(self, group: Group, unit: int) -> list[Group]:
        """The keys that every query sees, which can be cut anywhere; then, if it is causal, the diagonal."""
        if not group.causal:
            return [group]
        segments = group.segments
        count = np.clip(segments.offset, 0, segments.k_len) // unit * unit
        return [
            group._replace(segments=segments.keys(0, count), causal=False),
            group._replace(segments=segments.keys(count, segments.k_len - count)),
        ]

    def _for_graph(self, group: Group) -> list[Group]:
        """FlashInfer's own split changes the launches with the lengths, so we cut a fixed number of pieces."""
        params, group = self.params, group._replace(kernel="fa2")
        if group.sink_queries or (group.window and params.mask != "custom"):
            return [group]
        seen, *diagonal = self._peel(group, params.page_size)
        engine = fa2_engine(int(group.segments.q_len[0]) * params.group_size, params)
        return [*diagonal, split_evenly(seen, engine, params, self.card)]

    def _latent(self, group: Group) -> list[Group]:
        heads, segments = self.params.num_heads, group.segments
        if group.causal:
            # The kernel loses a key where a tile of 64 or 128 ends inside a query's heads.
            whole = 64 % heads == 0 or heads == 128
            if not whole or segments.q_len.max() * heads > 64 * _MLA_TILES:
                segments = segments.split_queries(64 * _MLA_TILES // heads if whole else 1)
                group = group._replace(segments=segments, causal=whole)
        turn = indptr(ceil_div(segments.q_len * heads, 128 if segments.q_len.min() * heads > 64 else 64))[:-1]
        turn //= _MLA_TILES // 2
        group = group._replace(kernel="mla")
        return [group.take(turn == each) for each in np.unique(turn)] if turn[-1] else [group]


def fa2_engine(packed_queries: int, params: PlanParams) -> Engine:
    """fa2 sizes its tile by a launch's mean number of (query, head) pairs."""
    tile = 16 if packed_queries <= 16 else 64 if packed_queries <= 64 or params.v_head_dim >= 256 else 128
    return _FA2[tile, params.quantized]


def fa3_engine(params: PlanParams, paged: bool) -> Engine:
    engine = _FA3_PAGED if paged else _FA3_RAGGED
    slower = 1.5 / 0.7  # heads of 64 take a larger tile, and spend more of their time in the softmax
    return engine._replace(tile=192, alone=slower * engine.alone) if params.v_head_dim == 64 else engine


def route_step(group: Group, step: Step, params: PlanParams) -> list[Group]:
    card = card_of(step.device)
    router = Router(step.rows, step.row_range(params.input_type)[0], params, card)
    table = step.page_table(params.layer_group or 0) if params.paged and not params.latent else None
    return [each for part in share_prefixes(group, table, params, card) for each in router.route(part)]
