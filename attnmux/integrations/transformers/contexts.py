"""Caching whole contexts: which of their tokens this process must compute, and in which chunks."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from attnmux import star_partition
from attnmux.arrays import Ints
from attnmux.integrations.transformers.batches import TokenBatch
from attnmux.integrations.transformers.options import Options
from attnmux.integrations.transformers.runner import Runner
from attnmux.kvcache.ids import RequestId

_Contexts = dict[RequestId, Ints]


def ingest_contexts(
    runner: Runner,
    contexts: _Contexts,
    options: Options,
    chunk_size: int,
    namespace: Any,
    progress: Callable[[int, int], object] | None,
) -> None:
    """Does the work of `PagedModel.ingest`: it computes this rank's share, or what follows a cached prefix."""
    mapping = options.mapping
    remaining = {}
    is_split = mapping is not None and mapping.star is not None and mapping.cp_size > 1
    for request_id, context in contexts.items():
        if mapping is not None and is_split:
            remaining[request_id] = context[star_partition(len(context), mapping).numpy()]
        else:
            remaining[request_id] = context[runner.cache.admit(request_id, context, namespace=namespace) :]
            runner.cache.note_prompt(request_id, len(context))
    context_lens = {request_id: len(context) for request_id, context in contexts.items()}
    total = sum(map(len, remaining.values()))
    done = 0

    while remaining:
        ready = remaining.copy()
        if runner.cache.config.enable_block_reuse and not is_split:
            # A context that starts as an earlier one does waits for a later round, and then finds those pages.
            cached = runner.cache.catch_up(list(remaining))
            ready = {request_id: contexts[request_id][start:] for request_id, start in cached.items()}
        for request_id, rest in ready.items():
            done += len(remaining.pop(request_id)) - len(rest)
        for chunk in _chunked(ready, chunk_size, options.is_batch_invariant):
            runner.ingest(chunk, context_lens)
            done += len(chunk.tokens)
            if progress is not None:
                progress(done, total)

    for request_id, context in contexts.items():
        runner.note_context(request_id, context)


def _chunked(contexts: _Contexts, chunk_size: int, is_batch_invariant: bool) -> Iterator[TokenBatch]:
    """Packs contexts into steps of at most `chunk_size` tokens.

    An empty context still gets a row. Under Star, that is how a rank without a share learns the context's length.
    """
    rows: dict[RequestId, Ints] = {}
    room = chunk_size
    for request_id, remaining in contexts.items():
        # A sparse prefill's tiles start afresh in each chunk, so the other contexts must not decide where one is cut.
        if is_batch_invariant and rows and len(remaining) > room:
            yield _pack(rows)
            rows = {}
            room = chunk_size
        while True:
            rows[request_id] = remaining[:room]
            remaining = remaining[room:]
            room -= len(rows[request_id])
            if not room:
                yield _pack(rows)
                rows = {}
                room = chunk_size
            if not len(remaining):
                break
    if rows:
        yield _pack(rows)


def _pack(rows: dict[RequestId, Ints]) -> TokenBatch:
    tokens = list(rows.values())
    return TokenBatch(list(rows), np.concatenate(tokens), np.array([len(row) for row in tokens]))
