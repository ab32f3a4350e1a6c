"""HOPPER's work list read as the kernel reads it, and a backend that runs it in torch."""

import heapq
import math
from dataclasses import replace

import numpy as np
import torch

from attnmux.backends.hopper import HopperAttention, balance
from attnmux.backends.hopper.layout import LISTED, QUERY
from attnmux.backends.hopper.planner import Planner
from attnmux.backends.hopper.variant import BOX_KEYS, WARPGROUP_PAIRS
from attnmux.plugin import BatchKernel
from attnmux.routing.card import Card


def chains(planner):
    """For each entry of the queue: its items, each with the slice of heads that it runs."""
    schedule = planner.schedule
    for entry in range(schedule.num_chains * planner.slices_per_item):
        index, offset = divmod(entry, planner.slices_per_item)
        chain = []
        while index >= 0:
            item = schedule.items[index]
            chain.append((item, int(item["head_slice"]) + offset))
            index = item["next"]
        yield chain


def queries_of(planner, item):
    if item["num_parts"] == LISTED:
        return planner.schedule.queries[item["first_query"] : item["first_query"] + item["num_queries"]]
    queries = np.zeros(item["num_queries"], QUERY)
    index = np.arange(len(queries))
    queries["token"] = item["first_query"] + index
    queries["first_part"] = item["first_part"] + index * item["num_parts"]
    queries["part"] = queries["first_part"] + item["part"]
    queries["num_parts"] = item["num_parts"]
    return queries


def visible(item):
    """The item's keys, and which of them each query sees apart from a custom mask."""
    keys = np.arange(item["key_begin"], item["key_end"], dtype=np.int64)
    query = np.arange(item["num_queries"], dtype=np.int64)[:, None]
    return keys, (keys >= item["lowest_visible"] + query) & (keys <= item["highest_visible"] + query)


def cost(planner, item):
    geometry = planner.geometry
    blocks = max(math.ceil((item["key_end"] - item["key_begin"] // BOX_KEYS * BOX_KEYS) / geometry.block_keys), 1)
    wide = item["num_queries"] * geometry.slice_heads > WARPGROUP_PAIRS
    return (blocks + balance.ITEM_COST) * (1 if wide else balance.NARROW_BLOCK_COST)


def loads(planner):
    """Each processor's total cost, when whichever is free first takes the next entry."""
    totals = [0.0] * planner.geometry.processors
    for chain in chains(planner):
        heapq.heapreplace(totals, totals[0] + sum(cost(planner, item) for item, _ in chain))
    return np.array(totals)


class WorkListInTorch(BatchKernel):
    """Follows the work list item by item. It checks the host's side, and says nothing about the CUDA code."""

    takes_any_groups = True

    def __init__(self, params, device):
        super().__init__(params, device)
        self.planner = Planner(params, Card())

    def plan(self, groups, step, num_tokens, steady):
        self.writes_cache = False
        if num_tokens:
            self.planner.plan(groups, step, num_tokens, steady)
            self.writes_cache = self.planner.stores_keys
            self.pages = step.staged_page_entries(self.params.layer_group) if self.params.paged else None

    def run(self, operands):
        params, planner = self.params, self.planner
        if planner.stores_first:
            self.store(operands)
        operands.out.fill_(torch.nan)
        lse = torch.full(operands.out.shape[:2], torch.nan)
        parts = torch.full((planner.schedule.num_parts, params.num_heads, params.v_head_dim), torch.nan)
        part_lse = torch.full(parts.shape[:2], torch.nan)
        parts_done = np.zeros((len(parts), planner.geometry.num_slices), int)
        for chain in chains(planner):
            for item, head_slice in chain:
                heads = slice(
                    head_slice * planner.geometry.slice_heads, (head_slice + 1) * planner.geometry.slice_heads
                )
                results = self.attend(item, heads, operands)
                for (token, part, first, count), out, total in zip(queries_of(planner, item), *results, strict=True):
                    if count > 1:
                        parts[part, heads], part_lse[part, heads] = out, total
                        parts_done[first, head_slice] += 1
                        if parts_done[first, head_slice] < count:
                            continue
                        totals = part_lse[first : first + count, heads]
                        total = totals.logsumexp(0)
                        out = (parts[first : first + count, heads] * weights(totals, total)[..., None]).sum(0)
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
        k = self.read(item, keys, inputs.k, inputs.k_pool, inputs.k_scale, kv_head, operands)
        v = self.read(item, keys, inputs.v, inputs.v_pool, inputs.v_scale, kv_head, operands)
        q = operands.sink_q if item["uses_sink_queries"] else operands.q
        scores = q[queries_of(self.planner, item)["token"].tolist(), heads].float() @ k.T * params.scale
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
            rows.append(new[keys[is_new] + int(item["input_shift"]), kv_head].float())
        if not is_new.all():
            old, size = keys[~is_new], self.params.page_size
            pages = self.pages[int(item["first_page"]) + old // size].long()
            rows.insert(0, pool[:, :, kv_head][pages, old % size].float() * scale)
        return torch.cat(rows)


def weights(logits, total):
    return torch.where(logits == -torch.inf, 0, (logits - total).exp())


class HopperInTorch(HopperAttention):
    @classmethod
    def missing(cls):
        return []

    @classmethod
    def limits(cls, params):
        return super().limits(replace(params, device_type="cuda"))

    @classmethod
    def make_batch_kernel(cls, params, device):
        return WorkListInTorch(params, device)
