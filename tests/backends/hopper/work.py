"""HOPPER's scheduler compiled for a CPU, its work list read as the kernel reads it, and a backend that runs that."""

import ctypes
import heapq
import math
import subprocess
import tempfile
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import torch

import attnmux
from attnmux.backends import hopper
from attnmux.backends.hopper import HopperAttention
from attnmux.backends.hopper.layout import ITEM, QUERY, WorkList
from attnmux.backends.hopper.planner import Planner
from attnmux.backends.hopper.variant import BOX_KEYS, Scheduler
from attnmux.backends.hopper.widening import WideningKernel, may_widen_first
from attnmux.backends.hopper.work_list import DeviceWorkList
from attnmux.plugin import BatchKernel
from attnmux.routing.card import Card
from tests.helpers import make_metadata

ONE_THREAD = Scheduler(threads=1, warp_threads=1)
LISTED = 0


@cache
def compiled_for_a_cpu(scheduler):
    macros = [f"-D{name}={value}" for name, value in scheduler.macros().items()]
    sources = ["-I", Path(hopper.__file__).parent / "cuda", Path(__file__).with_name("on_a_cpu.cpp")]
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/schedule.so"
        options = ["-std=c++20", "-O1", "-shared", "-fPIC", "-pthread", "-fno-gnu-unique", "-o", library]
        subprocess.run(["g++", *options, *macros, *sources], check=True)
        return ctypes.CDLL(library)


class Schedule:
    """A copy of the work list that a scheduler has made."""

    def __init__(self, planner, work_list):
        def read(field):
            return work_list._tensors[field].cpu().numpy().copy()

        self.planner = planner
        self.geometry = planner.geometry
        home = read("home")
        header = WorkList.from_buffer(home)
        self.slices_per_item = header.slices_per_item
        self.part_heads = header.part_heads
        # Whatever lies past the host's bounds is cut off, so that a use of it fails.
        self.items = read("items").view(ITEM)[: planner.bounds.items]
        self.queue = read("queue").view(ITEM)[: planner.bounds.items][range(header.num_chains)]
        self.queries = read("queries").view(QUERY)[: planner.bounds.queries] if planner.tokens is not None else None
        first_items = home[ctypes.sizeof(WorkList) :].view(ITEM)[: header.num_chains]
        assert (first_items == self.queue[: len(first_items)]).all()

    def chains(self):
        """For each entry of the queue: its items, each with the slice of heads that it runs."""
        for leader in self.queue:
            chain = [leader]
            while chain[-1]["next"] >= 0:
                chain.append(self.items[chain[-1]["next"]])
            for offset in range(self.slices_per_item):
                yield [(item, int(item["head_slice"]) + offset) for item in chain]

    def as_lists(self):
        return [[(item.tolist(), self.queries_of(item).tolist()) for item, _ in chain] for chain in self.chains()]

    def items_of_first_slice(self):
        return np.array([item for chain in self.chains() for item, head_slice in chain if head_slice == 0])

    def queries_of(self, item):
        index = np.arange(item["num_queries"])
        if item["num_parts"] == LISTED:
            return self.queries[item["first_query"] + index]
        queries = np.zeros(len(index), QUERY)
        queries["token"] = item["first_query"] + index
        queries["first_part"] = item["first_part"] + index * item["num_parts"]
        queries["part"] = queries["first_part"] + item["part"]
        queries["num_parts"] = item["num_parts"]
        return queries

    def part_rows(self, part, head_slice):
        first = int(part) * self.part_heads + head_slice * self.geometry.slice_heads
        return range(first, first + self.geometry.slice_heads)

    def loads(self):
        """Each processor's total cost, when whichever is free first takes the next entry."""
        totals = [0.0] * self.geometry.processors
        for chain in self.chains():
            heapq.heapreplace(totals, totals[0] + sum(self.cost(item) for item, _ in chain))
        return np.array(totals)

    def cost(self, item):
        keys = item["key_end"] - item["key_begin"] // BOX_KEYS * BOX_KEYS
        blocks = max(math.ceil(keys / self.geometry.block_keys), 1)
        wide = item["num_queries"] * self.geometry.slice_heads > 64
        return (blocks + 1) * (1 if wide else 0.8)


def visible(item):
    """The item's keys, and which of them each query sees apart from a custom mask."""
    keys = np.arange(item["key_begin"], item["key_end"], dtype=np.int64)
    query = np.arange(item["num_queries"], dtype=np.int64)[:, None]
    return keys, (keys >= item["lowest_visible"] + query) & (keys <= item["highest_visible"] + query)


class WorkListInTorch(BatchKernel):
    """Follows the work list item by item. It checks the host's side, and says nothing about the CUDA code."""

    takes_any_groups = True

    def __init__(self, params, device):
        super().__init__(params, device)
        self.planner = Planner(params, Card())
        self.work_list = DeviceWorkList(params, self.planner.geometry, device)

    def plan(self, groups, step, num_tokens, steady):
        self.writes_cache = False
        if num_tokens:
            self.planner.plan(groups, step, num_tokens, steady)
            self.writes_cache = self.planner.stores_keys
            self.work_list.stage(self.planner, step)
            self.pages = self.work_list._tensors.get("pages")
            step.uploads.then(self.make_schedule)

    def make_schedule(self, scheduler=ONE_THREAD):
        if self.device.type == "cuda":
            from attnmux.backends.hopper.driver import Launcher

            Launcher(Scheduler(), self.device, blocks=1).launch(self.work_list.job, overlaps=False)
        else:
            compiled_for_a_cpu(scheduler).run(ctypes.byref(self.work_list.job))
        self.schedule = Schedule(self.planner, self.work_list)
        return self.schedule

    def run(self, operands):
        planner, schedule = self.planner, self.schedule
        if planner.stores_first:
            self.store(operands)
        operands.out.fill_(torch.nan)
        lse = torch.full(operands.out.shape[:2], torch.nan)
        parts = torch.full((planner.bounds.part_rows, self.params.v_head_dim), torch.nan)
        part_lse = torch.full(parts.shape[:1], torch.nan)
        parts_done = np.zeros(len(parts), int)
        slice_heads = planner.geometry.slice_heads
        for chain in schedule.chains():
            for item, head_slice in chain:
                heads = slice(head_slice * slice_heads, (head_slice + 1) * slice_heads)
                results = self.attend(item, heads, operands)
                for (token, part, first, count), out, total in zip(schedule.queries_of(item), *results, strict=True):
                    if count > 1:
                        rows = torch.tensor([schedule.part_rows(first + each, head_slice) for each in range(count)])
                        parts[rows[part - first]], part_lse[rows[part - first]] = out, total
                        parts_done[rows[0, 0]] += 1
                        if parts_done[rows[0, 0]] < count:
                            continue
                        total = part_lse[rows].logsumexp(0)
                        out = (parts[rows] * weights(part_lse[rows], total)[..., None]).sum(0)
                    operands.out[token, heads], lse[token, heads] = out, total
        if operands.lse is not None:
            operands.lse.copy_(lse)
        if not planner.stores_first:  # Last, since the kernel promises no order.
            self.store(operands)

    def store(self, operands):
        params = self.params
        if operands.slots is not None:
            stored = operands.slots >= 0
            where = operands.slots[stored] // params.page_size, operands.slots[stored] % params.page_size
            operands.inputs.k_pool[where] = operands.inputs.k[stored]
            operands.inputs.v_pool[where] = operands.inputs.v[stored]

    def attend(self, item, heads, operands):
        params, inputs = self.params, operands.inputs
        keys, sees = (torch.from_numpy(each) for each in visible(item))
        if inputs.mask is not None:
            mask_rows = int(item["mask_start"]) + torch.arange(len(sees))[:, None] * int(item["mask_width"])
            sees &= inputs.mask[mask_rows + keys]
        kv_head = heads.start // params.group_size
        if params.masks_pages and len(keys):
            tile = inputs.token_tiles[self.schedule.queries_of(item)["token"][0]]
            pages = keys // params.page_size
            sees &= (inputs.page_mask[tile, kv_head, pages // 32] >> pages % 32 & 1).bool()
        k = self.read(item, keys, inputs.k, inputs.k_pool, inputs.k_scale, kv_head, operands)
        v = self.read(item, keys, inputs.v, inputs.v_pool, inputs.v_scale, kv_head, operands)
        q = operands.sink_q if item["uses_sink_queries"] else operands.q
        scores = q[self.schedule.queries_of(item)["token"].tolist(), heads].float() @ k.T * params.scale
        if params.soft_cap:
            scores = params.soft_cap * torch.tanh(scores / params.soft_cap)
        scores = scores.masked_fill(~sees[:, None], -torch.inf)
        total = scores.logsumexp(-1)
        return weights(scores, total[..., None]) @ v, total

    def read(self, item, keys, new, pool, scale, kv_head, operands):
        is_new = keys >= int(item["first_new_key"])
        if self.params.paged and operands.slots is None:
            is_new[:] = False
        rows = [torch.zeros(0, pool.shape[-1])]
        if is_new.any():
            factor = scale if self.planner.reads_copy else 1.0
            rows.append(new[keys[is_new] + int(item["input_shift"]), kv_head].float() * factor)
        if not is_new.all():
            old, size = keys[~is_new], self.params.page_size
            pages = self.pages[int(item["first_page"]) + old // size].long()
            rows.insert(0, pool[:, :, kv_head][pages, old % size].float() * scale)
        return torch.cat(rows)


def weights(logits, total):
    return torch.where(logits == -torch.inf, 0, (logits - total).exp())


class WideningInTorch(WideningKernel):
    applies_epilogue = False


class HopperInTorch(HopperAttention):
    @classmethod
    def missing(cls):
        return []

    @classmethod
    def limits(cls, params):
        return super().limits(replace(params, device_type="cuda"))

    @classmethod
    def make_batch_kernel(cls, params, device):
        if may_widen_first(params):
            return WideningInTorch(params, device, WorkListInTorch)
        return WorkListInTorch(params, device)


class PlanOnly(HopperInTorch):
    class Kernel(WorkListInTorch):
        def run(self, operands):
            PlanOnly.kernel = self

    @classmethod
    def make_batch_kernel(cls, params, device):
        return cls.Kernel(params, device)


def plan(rows, heads=32, kv_heads=8, shared=0, layer=None, tables=None, device="cpu", **options):
    """Plans rows of (new, total) tokens on pages of 16, whose first `shared` tokens are on the same pages."""
    new, totals = np.array(rows).T
    own = -(-(totals - shared) // 16)
    starts = shared // 16 + own.cumsum() - own
    tables = tables or [np.r_[: shared // 16, start : start + n] for start, n in zip(starts, own, strict=True)]
    # No page is touched, so a CPU's memory is never really taken.
    pools = torch.empty(2, shared // 16 + own.sum(), 16, kv_heads, 64, dtype=torch.bfloat16, device=device)
    params = attnmux.KVCacheParams(True, totals - new, tables)
    metadata = make_metadata(attnmux.KVCacheManager.from_buffers(pools[:1], pools[1:]), seq_lens=new)
    metadata.kv_cache_params = params
    metadata.prepare()
    qkv = torch.empty(new.sum(), (heads + 2 * kv_heads) * 64, dtype=torch.bfloat16, device=device)
    PlanOnly(0, heads, 64, kv_heads, **layer or {})(qkv, None, None, metadata, **options)
    return PlanOnly.kernel.schedule
