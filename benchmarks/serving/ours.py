"""attnmux as an engine uses it: the manager's pages and prefix cache, and every step in a CUDA graph."""

import torch

import attnmux
from benchmarks.serving.engine import Engine, Model
from benchmarks.serving.trace import MAX_ROWS, MAX_STEP_TOKENS, PAGE_SIZE, Arrival, Step


class Attnmux(Engine):
    def __init__(self, model: Model, max_tokens: int, backend: str = "AUTO") -> None:
        self._cache = attnmux.KVCacheManager(
            attnmux.KvCacheConfig(max_tokens=max_tokens, enable_block_reuse=True),
            num_layers=model.layers,
            num_kv_heads=model.kv_heads,
            head_dim=model.head_dim,
            tokens_per_block=PAGE_SIZE,
            dtype=model.dtype,
            device=model.device,
        )
        layers = [
            attnmux.create_attention(backend, index, model.heads, model.head_dim, model.kv_heads)
            for index in range(model.layers)
        ]

        def run_layers(metadata: attnmux.AttentionMetadata, qkv: torch.Tensor) -> torch.Tensor:
            for layer in layers:
                output = layer.forward(qkv, None, None, metadata)
            return output

        metadata = attnmux.AttentionMetadata(
            max_num_requests=MAX_ROWS, max_num_tokens=MAX_STEP_TOKENS, kv_cache_manager=self._cache
        )
        self._qkv = model.projections()
        self._graphs = attnmux.StepGraphs(metadata, run_layers, [self._qkv])
        self._graphs.capture()

    def admit(self, arrival: Arrival) -> None:
        cached = self._cache.admit(arrival.id, arrival.prompt)
        if cached != arrival.cached:
            raise AssertionError(f"the prefix cache found {cached} tokens, and the peers are given {arrival.cached}")

    def run(self, step: Step) -> torch.Tensor:
        return self._graphs.step(step.ids, step.lens, self._qkv[: sum(step.lens)])

    def fork(self, parent: int, child: int) -> None:
        self._cache.fork(parent, child)

    def free(self, request_id: int) -> None:
        self._cache.free(request_id)
