"""How `forward` appears to torch.compile and to autograd. A plain eager call never comes here.

To the compiler, `forward` is one opaque op. An op takes only tensors, integers and strings, so a call's arguments are
packed into those, whatever they are, and the op unpacks them again. Adding an argument needs no change here.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch

from attnmux.errors import InvalidInputError, UnsupportedError
from attnmux.forward.arguments import Arguments, check_output, output_dtype
from attnmux.forward.layer import LayerSpec
from attnmux.forward.path import ForwardPath, Result
from attnmux.handles import Handles
from attnmux.metadata.handles import METADATA_HANDLES
from attnmux.metadata.metadata import AttentionMetadata

_NO_BACKWARD = "attnmux is for inference: its attention has no backward pass"
_INT64_LIMIT = 2**63

paths: Handles[ForwardPath] = Handles()  # How compiled code names each layer.


# Packing a call


class _Packed(NamedTuple):
    """A call's arguments, in the types that an op takes."""

    tensors: list[torch.Tensor]
    integers: list[int]
    contents: str  # One line of "name kind text" for each argument. Those of a kind take their values in order.


@dataclass
class _Unusable:
    """Stands for an argument that an op cannot take. Every check refuses it, and shows this text."""

    text: str

    def __repr__(self) -> str:
        return self.text


def _pack(arguments: Arguments) -> _Packed:
    """It raises nothing, because an error raised while tracing would not reach the caller."""
    tensors = []
    integers = []
    lines = []
    for name, value in arguments.by_name().items():
        if isinstance(value, torch.Tensor):
            tensors.append(value)
            lines.append(f"{name} tensor ")
        elif isinstance(value, list | tuple) and all(isinstance(item, torch.Tensor) for item in value):
            tensors += value
            lines.append(f"{name} tensors {len(value)}")
        elif isinstance(value, str):
            lines.append(f"{name} string {getattr(value, 'value', value)}")
        elif isinstance(value, bool):
            lines.append(f"{name} bool {int(value)}")
        elif isinstance(value, int):
            if -_INT64_LIMIT <= value < _INT64_LIMIT:
                integers.append(value)
                lines.append(f"{name} integer ")
            else:
                lines.append(f"{name} unusable an integer of more than 64 bits")
        elif isinstance(value, float):  # As a tensor, another value needs no new compilation.
            tensors.append(torch.full((), value, dtype=torch.float32, device=arguments.q.device))
            lines.append(f"{name} tensor ")
        elif isinstance(value, (np.ndarray, np.number)):  # The compiler sees a NumPy scalar as an array.
            tensors.append(torch.as_tensor(value, device="cpu"))
            lines.append(f"{name} number ")
        else:
            lines.append(f"{name} unusable a {type(value).__name__}")
    return _Packed(tensors, integers, "\n".join(lines))


def _unpack(packed: _Packed) -> Arguments:
    tensors = iter(packed.tensors)
    integers = iter(packed.integers)
    given: dict[str, object] = {}
    for name, kind, text in _parse(packed.contents):
        if kind == "tensor":
            given[name] = next(tensors)
        elif kind == "tensors":
            given[name] = list(itertools.islice(tensors, int(text)))
        elif kind == "string":
            given[name] = text
        elif kind == "bool":
            given[name] = text == "1"
        elif kind == "integer":
            given[name] = next(integers)
        elif kind == "number":
            given[name] = next(tensors).tolist()
        else:
            given[name] = _Unusable(text)
    return Arguments.from_names(given)


@lru_cache(maxsize=256)
def _parse(contents: str) -> list[list[str]]:
    entries = [line.split(" ", 2) for line in contents.split("\n")]
    if any(len(entry) != 3 for entry in entries):
        raise InvalidInputError("a string argument of forward has a line break in it")
    return entries


# The op


# The cache is not among the arguments. Declaring a write to the metadata's handle stands in for it: it keeps the calls
# in order, and keeps one whose output is unused. Plans change from step to step, so the compiler must not capture it.
@torch.library.custom_op("attnmux::attention", mutates_args=["metadata"], tags=[torch.Tag.cudagraph_unsafe])
def attention(
    metadata: torch.Tensor,
    layer: torch.Tensor,
    tensors: list[torch.Tensor],
    integers: list[int],
    contents: str,
    num_heads: int,
    v_head_dim: int,
    dtype: torch.dtype,
    return_lse: bool,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Runs a packed call. The last four arguments tell the compiler the shapes of the output and the LSE."""
    arguments = _unpack(_Packed(tensors, integers, contents))
    q = arguments.q
    if arguments.output is not None:  # The op only checks it, and the compiled code around the op fills it.
        check_output(arguments.output, (q.shape[0], num_heads, v_head_dim), dtype, q.device)
        arguments.output = None
    arguments.return_lse = return_lse
    result = paths.find(layer).attend(METADATA_HANDLES.find(metadata), arguments)
    if isinstance(result, tuple):
        return result
    return result, q.new_empty(0, dtype=torch.float32)


@attention.register_fake
def _attention_shapes(
    metadata: torch.Tensor,
    layer: torch.Tensor,
    tensors: list[torch.Tensor],
    integers: list[int],
    contents: str,
    num_heads: int,
    v_head_dim: int,
    dtype: torch.dtype,
    return_lse: bool,
) -> tuple[torch.Tensor, torch.Tensor]:
    q = tensors[0]  # It is the first argument in the table.
    out = q.new_empty(q.shape[0], num_heads * v_head_dim, dtype=dtype)
    if return_lse:
        return out, q.new_empty(q.shape[0], num_heads, dtype=torch.float32)
    return out, q.new_empty(0, dtype=torch.float32)


def traced(handle: torch.Tensor, layer: LayerSpec, metadata: AttentionMetadata, arguments: Arguments) -> Result:
    """Runs `forward` while the compiler traces it. `handle` is the layer's among `paths`."""
    packed = _pack(arguments)
    dtype = output_dtype(arguments)
    return_lse = bool(arguments.return_lse)
    out: torch.Tensor
    lse: torch.Tensor
    with torch.no_grad():
        out, lse = attention(
            metadata.core.handle, handle, *packed, layer.num_heads, layer.v_head_dim, dtype, return_lse
        )
    tracked = [tensor for tensor in arguments.input_tensors() if tensor.requires_grad]
    if tracked and torch.is_grad_enabled():
        out = _inference_only(out, tracked)
        lse = _inference_only(lse, tracked)
    if isinstance(arguments.output, torch.Tensor):
        out = arguments.output.copy_(out.view(arguments.output.shape))
    if return_lse:
        return out, lse
    return out


# Refusing a backward pass. Without this, autograd would silently skip the attention.


# The compiler traces a backward pass ahead of time, whether or not one comes. So the refusal is an op in that pass.
@torch.library.custom_op("attnmux::refuse_backward", mutates_args=())
def _refuse_backward(grad: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    raise UnsupportedError(_NO_BACKWARD)


@torch.library.custom_op("attnmux::inference_only", mutates_args=())
def _inference_only(result: torch.Tensor, inputs: list[torch.Tensor]) -> torch.Tensor:
    return result.clone()


def _save_inputs(ctx: Any, inputs: tuple[torch.Tensor, list[torch.Tensor]], output: torch.Tensor) -> None:
    _, tracked = inputs
    ctx.save_for_backward(*tracked)


def _refusing_gradients(ctx: Any, grad: torch.Tensor) -> tuple[None, list[torch.Tensor]]:
    return None, [_refuse_backward(grad, tensor) for tensor in ctx.saved_tensors]


_refuse_backward.register_fake(lambda grad, like: torch.empty_like(like))
_inference_only.register_fake(lambda result, inputs: torch.empty_like(result))
_inference_only.register_autograd(_refusing_gradients, setup_context=_save_inputs)


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Callable[[], Result], *inputs: torch.Tensor) -> Result:
        return run()

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> NoReturn:
        raise UnsupportedError(_NO_BACKWARD)


def without_backward(path: ForwardPath, metadata: AttentionMetadata, arguments: Arguments) -> Result:
    """Runs an eager call on tensors that require gradients, such that a backward pass raises."""
    apply: Callable[..., Result] = _NoBackward.apply  # Torch leaves it untyped.
    return apply(lambda: path.attend(metadata, arguments), *arguments.input_tensors())
