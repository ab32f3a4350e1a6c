"""What `step` costs the host when the batch is not the last one over again, as in a server."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

import attnmux
from benchmarks.workloads import log_normal

HEADS = 32
KV_HEADS = 8
HEAD_DIM = 128
PAGE_SIZE = 16
_MOST_PROMPT_TOKENS = 2048
_STEPS_IN_A_TURN = 8
_SHARING_ROWS = 2560
_PREFIX_TOKENS = 131072


class Mix(NamedTuple):
    """How many rows of each kind every step has."""

    decodes: int
    prompts: int


MIXES = {
    "64 decodes": Mix(decodes=64, prompts=0),
    "256 decodes": Mix(decodes=256, prompts=0),
    "64 decodes and a prompt": Mix(decodes=64, prompts=1),
    "256 decodes and 4 prompts": Mix(decodes=256, prompts=4),
}


class Batch(NamedTuple):
    """One step: new prompts, and then rows that decode."""

    ids: list[int]
    new: list[int]
    totals: list[int]
    prompts: int


class Stepper:
    """A cache with one layer, whose steps are timed."""

    def __init__(self, backend: str, max_tokens: int) -> None:
        self.cache = attnmux.KVCacheManager(
            attnmux.KvCacheConfig(max_tokens=max_tokens),
            num_layers=1,
            num_kv_heads=KV_HEADS,
            head_dim=HEAD_DIM,
            tokens_per_block=PAGE_SIZE,
            dtype=torch.bfloat16,
        )
        self.layer = attnmux.create_attention(backend, 0, HEADS, HEAD_DIM, KV_HEADS)
        self.metadata = attnmux.AttentionMetadata(
            max_num_requests=4096, max_num_tokens=16384, kv_cache_manager=self.cache
        )
        self.qkv = torch.randn(16384, (HEADS + 2 * KV_HEADS) * HEAD_DIM, dtype=torch.bfloat16, device="cuda")

    def time(self, batch: Batch) -> float:
        """The seconds of entering and leaving the step. The layer runs in between, untimed, to keep its plan in use."""
        qkv = self.qkv[: sum(batch.new)]
        torch.cuda.synchronize()
        start = time.perf_counter()
        with self.metadata.step(batch.ids, batch.new):
            entered = time.perf_counter()
            self.layer.forward(qkv, None, None, self.metadata)
            leaving = time.perf_counter()
        end = time.perf_counter()
        for request_id in batch.ids[: batch.prompts]:
            self.cache.free(request_id)
        return (entered - start) + (end - leaving)


class StockPlanner:
    """FlashInfer's wrappers for prefill and decode. Only their `plan` calls are timed, on arrays that are ready."""

    def __init__(self) -> None:
        import flashinfer

        from benchmarks.stock import workspace

        self._prefill = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace(), "NHD", backend="auto")
        self._decode = flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace(), "NHD", use_tensor_cores=True)

    def time(self, batch: Batch) -> float:
        """The seconds of planning the batch."""
        from benchmarks.stock import ints, offsets

        def pages_of(lengths: list[int]) -> tuple[torch.Tensor, ...]:
            last_page, last_slot = np.divmod(np.array(lengths, np.int64) - 1, PAGE_SIZE)
            counts = last_page + 1
            return offsets(counts), ints(np.arange(counts.sum())).cuda(), ints(last_slot + 1)

        queries = offsets(batch.new[: batch.prompts])
        prompt_pages = pages_of(batch.totals[: batch.prompts])
        decode_pages = pages_of(batch.totals[batch.prompts :])
        shape = (HEADS, KV_HEADS, HEAD_DIM, PAGE_SIZE)
        torch.cuda.synchronize()
        start = time.perf_counter()
        if batch.prompts:
            self._prefill.plan(queries, *prompt_pages, *shape, causal=True, q_data_type=torch.bfloat16)
        self._decode.plan(*decode_pages, *shape, q_data_type=torch.bfloat16)
        return time.perf_counter() - start


def changing_batches(mix: Mix, steps: int) -> list[Batch]:
    """The rows that decode have log-normal lengths, and come in another order at each step. The prompts are new."""
    rng = np.random.default_rng(0)
    lengths = log_normal(rng, mix.decodes, median=1100, most=32768)
    prompt_ids = list(range(mix.decodes, mix.decodes + mix.prompts))
    batches = []
    for step in range(steps):
        order = rng.permutation(mix.decodes)
        prompts = log_normal(rng, mix.prompts, median=400, most=_MOST_PROMPT_TOKENS).tolist()
        totals = (lengths[order] + step + 1).tolist()
        batches.append(Batch(prompt_ids + order.tolist(), prompts + [1] * mix.decodes, prompts + totals, mix.prompts))
    return batches


def stepper_for(backend: str, batches: list[Batch]) -> Stepper:
    """A stepper whose cache holds what the first batch's rows have decoded so far."""
    first = batches[0]
    room = sum(batches[-1].totals) + len(first.ids) * PAGE_SIZE + first.prompts * _MOST_PROMPT_TOKENS
    stepper = Stepper(backend, room)
    cached = [total - 1 for total in first.totals[first.prompts :]]
    stepper.cache.add_dummy_requests(first.ids[first.prompts :], cached)
    return stepper


def time_changing(mix: Mix, backends: list[str], steps: int = 128) -> dict[str, float]:
    """The median microseconds of stock's planning and of each backend's `step`, on the same batches."""
    batches = changing_batches(mix, steps)
    timers: dict[str, Callable[[Batch], float]] = {"stock": StockPlanner().time}
    for backend in backends:
        timers[backend] = stepper_for(backend, batches).time
    return _take_turns(timers, batches)


def sharing_batches(steps: int) -> list[Batch]:
    """Decode steps of many rows, in another order each time. Their lengths are left out."""
    rng = np.random.default_rng(0)
    return [Batch(rng.permutation(_SHARING_ROWS).tolist(), [1] * _SHARING_ROWS, [], 0) for _ in range(steps)]


def sharing_stepper(backend: str, shared: bool) -> Stepper:
    """Each row has a few pages of its own. If `shared`, those follow one long prefix."""
    own_tokens = [64 + row % PAGE_SIZE for row in range(_SHARING_ROWS)]
    stepper = Stepper(backend, _PREFIX_TOKENS + 256 * _SHARING_ROWS)
    cache = stepper.cache
    if not shared:
        cache.add_dummy_requests(range(_SHARING_ROWS), own_tokens)
        return stepper
    cache.add_dummy_requests([0], [_PREFIX_TOKENS])
    for row in range(1, _SHARING_ROWS):
        cache.fork(0, row)
    for row, count in enumerate(own_tokens):
        cache.extend(row, count)
    return stepper


def time_sharing(backend: str, steps: int = 32) -> dict[str, float]:
    """The median microseconds of `step` for 2,560 rows, without and with a prefix of 131,072 tokens in common."""
    timers: dict[str, Callable[[Batch], float]] = {
        "no sharing": sharing_stepper(backend, shared=False).time,
        "one prefix": sharing_stepper(backend, shared=True).time,
    }
    return _take_turns(timers, sharing_batches(steps))


def _take_turns(timers: dict[str, Callable[[Batch], float]], batches: list[Batch]) -> dict[str, float]:
    """Taking turns spreads the host's changes of speed over all. The first turn is the warm-up."""
    seconds = defaultdict(list)
    for start in range(0, len(batches), _STEPS_IN_A_TURN):
        for name, timer in timers.items():
            seconds[name] += map(timer, batches[start : start + _STEPS_IN_A_TURN])
    return {name: 1e6 * statistics.median(each[_STEPS_IN_A_TURN:]) for name, each in seconds.items()}
