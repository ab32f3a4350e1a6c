"""Building a backend's layers from a scenario's, and calling them: eagerly, or by replaying a CUDA graph."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from attnmux import AttentionBackend, AttentionMetadata
from attnmux.testing.recurrent import RecurrentLayer
from attnmux.testing.spec import Layer

LayerFactory: TypeAlias = Callable[..., AttentionBackend]


class BackendLayers(NamedTuple):
    """The layer objects for context rows and for the others. Only under MLA are they two objects."""

    context: AttentionBackend
    generation: AttentionBackend


def build_layers(factory: LayerFactory, index: int, layer: Layer) -> BackendLayers:
    """Builds what stands for one of a scenario's layers. The factory is given only the options that are set."""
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
        "sparse": layer.sparse,
        "kv_source_layer": layer.kv_source,
    }
    options = {name: value for name, value in options.items() if value is not None}

    def build(kv_heads: int, head_dim: int, v_head_dim: int | None) -> AttentionBackend:
        sizes = {"num_heads": layer.heads, "head_dim": head_dim, "num_kv_heads": kv_heads}
        if v_head_dim is not None:
            sizes["v_head_dim"] = v_head_dim
        return factory(layer_idx=index, **sizes, **options)

    if layer.mla is None:
        both = build(layer.kv_heads, layer.head_dim, layer.v_head_dim)
        return BackendLayers(context=both, generation=both)
    mla = layer.mla
    # Where the two layers' keys have one size, their values tell them apart.
    is_ambiguous = mla.qk_nope_head_dim == mla.kv_lora_rank
    context = build(layer.heads, mla.qk_nope_head_dim + mla.qk_rope_head_dim, mla.v_head_dim if is_ambiguous else None)
    generation = build(1, layer.cache_shape.key_size, mla.kv_lora_rank if is_ambiguous else None)
    return BackendLayers(context, generation)


class Result(NamedTuple):
    """What a `LayerCall` returned."""

    out: Tensor
    lse: Tensor
    again: Tensor | None  # The output of a second call, which did not ask for the LSE.


@dataclass
class LayerCall:
    """A call of `forward` that lacks only its metadata. With `repeat` it is made twice."""

    layer: AttentionBackend
    arguments: dict[str, Any]
    repeat: bool

    def __call__(self, metadata: AttentionMetadata) -> Result:
        forward: Callable[..., Any] = self.layer.forward
        options = dict(self.arguments)
        q = options.pop("q")
        k = options.pop("k")
        v = options.pop("v")
        out, lse = forward(q, k, v, metadata, return_lse=True, **options)
        if not self.repeat:
            return Result(out, lse, again=None)
        options.pop("output", None)
        return Result(out, lse, again=forward(q, k, v, metadata, **options))

    def tensors(self) -> dict[str, Tensor]:
        """The arguments that are tensors, by name."""
        return {name: value for name, value in self.arguments.items() if isinstance(value, Tensor)}

    def copy_tensors(self) -> dict[str, Tensor]:
        """Copies of those, which show later whether `forward` changed one."""
        return {name: tensor.clone() for name, tensor in self.tensors().items()}


class Graph:
    """Captures `calls` and the recurrent layer once. A CPU has no graphs, so there a replay runs them again."""

    def __init__(
        self,
        calls: Sequence[LayerCall],
        recurrent: RecurrentLayer | None,
        metadata: AttentionMetadata,
        device: torch.device,
    ) -> None:
        self.calls = calls
        self.metadata = metadata
        self._recurrent = recurrent
        self._graph: torch.cuda.CUDAGraph | None = None
        if device.type != "cuda":
            self._results = self._run()
            return
        self._warm_up(device)
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph):
            self._results = self._run()

    def replay(self, calls: Sequence[LayerCall]) -> list[Result]:
        """Runs the captured calls on the tensors of `calls`."""
        for captured, call in zip(self.calls, calls, strict=True):
            for name, tensor in call.tensors().items():
                captured.arguments[name].copy_(tensor)
        if self._graph is None:
            return self._run()
        self._graph.replay()
        return self._results

    def _warm_up(self, device: torch.device) -> None:
        """Plans and compiles on a side stream, as torch's recipe for a capture does."""
        stream = torch.cuda.Stream(device)
        stream.wait_stream(torch.cuda.current_stream(device))
        try:
            with torch.cuda.stream(stream):
                self._run()
        finally:  # After a refusal, the next scenario would reuse memory that this stream has yet to read.
            torch.cuda.current_stream(device).wait_stream(stream)

    def _run(self) -> list[Result]:
        if self._recurrent:
            self._recurrent.advance(self.metadata)
        return [call(self.metadata) for call in self.calls]
