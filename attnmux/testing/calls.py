"""Building a backend's layers from a scenario's, and calling them: eagerly, or by replaying a CUDA graph."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnmux import AttentionBackend, AttentionMetadata
from attnmux.testing.spec import Layer


def build_layers(factory: Callable[..., AttentionBackend], index: int, layer: Layer) -> list[AttentionBackend]:
    """The layer objects for context rows and for the others. Only MLA has two."""
    options = {
        "quant_config": layer.quant,
        "q_scaling": layer.q_scaling,
        "softmax_scale": layer.softmax_scale,
        "pos_embd_params": layer.position,
        "mla_params": layer.mla,
        "logits_soft_cap": layer.soft_cap,
        "sink_token_length": layer.sink_tokens,
        "attention_chunk_size": layer.chunk,
        "batch_invariant": layer.batch_invariant or None,
    }
    options = {name: value for name, value in options.items() if value is not None}
    shapes = [layer.cache_shape]
    if layer.mla:
        shapes.insert(0, (layer.heads, layer.mla.qk_nope_head_dim + layer.mla.qk_rope_head_dim))
    return [
        factory(layer_idx=index, num_heads=layer.heads, head_dim=size, num_kv_heads=kv_heads, **options)
        for kv_heads, size in shapes
    ]


class Result(NamedTuple):
    out: Tensor
    lse: Tensor
    again: Tensor | None  # the output of a second call, without the log-sum-exp


@dataclass
class Call:
    layer: AttentionBackend
    arguments: dict[str, Any]
    repeat: bool

    def __call__(self, metadata: AttentionMetadata) -> Result:
        forward: Callable[..., Any] = self.layer.forward
        options = dict(self.arguments)
        q, k, v = (options.pop(name) for name in "qkv")
        out, lse = forward(q, k, v, metadata, return_lse=True, **options)
        options.pop("output", None)
        return Result(out, lse, forward(q, k, v, metadata, **options) if self.repeat else None)

    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in self.arguments.items() if isinstance(value, Tensor)}


class Graph:
    """Captures `calls` once, on padding alone. A CPU has no graphs, so there a replay makes the calls again."""

    def __init__(self, calls: Sequence[Call], metadata: AttentionMetadata, device: torch.device) -> None:
        self.calls = calls
        self.metadata = metadata
        self._graph = None
        if device.type != "cuda":
            self._results = self._run()
            return
        stream = torch.cuda.Stream(device)
        stream.wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.stream(stream):
            self._run()
        torch.cuda.current_stream(device).wait_stream(stream)
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph):
            self._results = self._run()

    def _run(self) -> list[Result]:
        return [call(self.metadata) for call in self.calls]

    def replay(self, calls: Sequence[Call]) -> list[Result]:
        """Runs the captured calls on the tensors of `calls`."""
        for captured, call in zip(self.calls, calls, strict=True):
            for name, tensor in call.tensors().items():
                captured.arguments[name].copy_(tensor)
        if self._graph is None:
            return self._run()
        self._graph.replay()
        return self._results
