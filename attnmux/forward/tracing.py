"""How `forward` appears to torch.compile and to autograd. Plain eager calls never come here."""

import itertools
import weakref
from typing import Any, NoReturn

import torch

from attnmux.device import allocate
from attnmux.errors import UnsupportedError
from attnmux.forward.arguments import Call, check_output
from attnmux.metadata.metadata import BY_HANDLE, AttentionMetadata

_NO_BACKWARD = "attnmux is for inference: its attention has no backward pass"
_LAYERS: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_handles = itertools.count()


def register(layer: Any) -> torch.Tensor:
    """A number in a host tensor. The compiler would take an int for a constant, and compile each block anew."""
    _LAYERS[number := next(_handles)] = layer
    return allocate((), torch.int64, torch.device("cpu")).fill_(number)


# The cache is not among the arguments. Declaring a write to the metadata's handle stands in for it: it keeps the calls
# in order, and keeps one whose output is unused. Plans change from step to step, so the compiler must not capture it.
@torch.library.custom_op("attnmux::attention", mutates_args=["metadata"], tags=[torch.Tag.cudagraph_unsafe])
def attention(
    metadata: torch.Tensor,
    layer: torch.Tensor,
    q: torch.Tensor,
    k: torch.Tensor | None,
    v: torch.Tensor | None,
    mask_data: list[torch.Tensor],
    sinks: torch.Tensor | None,
    relative_bias: torch.Tensor | None,
    latent_cache: torch.Tensor | None,
    q_pe: torch.Tensor | None,
    qkv_bias: torch.Tensor | None,
    output: torch.Tensor | None,  # only checked: an error raised while tracing would not reach the caller
    out_scale: torch.Tensor | None,
    mask: str | None,
    window: int | None,
    input_type: str,
    masks_are_listed: bool,
    num_heads: int,
    value_size: int,
    return_lse: bool,
) -> tuple[torch.Tensor, torch.Tensor]:
    if output is not None:
        dtype = q.dtype if out_scale is None else torch.float8_e4m3fn
        check_output(output, (q.shape[0], num_heads, value_size), dtype, q.device)
    masks = mask_data if masks_are_listed else next(iter(mask_data), None)
    tensors = sinks, relative_bias, latent_cache, q_pe, qkv_bias, out_scale
    call = Call(q, k, v, masks, *tensors, mask, window, input_type, return_lse)
    result = _LAYERS[int(layer)]._attend(BY_HANDLE[int(metadata)], call, None)
    return result if return_lse else (result, q.new_empty(0, dtype=torch.float32))


@attention.register_fake
def _shapes(metadata: torch.Tensor, layer: Any, q: torch.Tensor, *rest: Any) -> tuple[torch.Tensor, torch.Tensor]:
    *_, out_scale, _, _, _, _, num_heads, value_size, return_lse = rest
    out = q.new_empty(q.shape[0], num_heads * value_size, dtype=q.dtype if out_scale is None else torch.float8_e4m3fn)
    return out, q.new_empty((q.shape[0], num_heads) if return_lse else (0,), dtype=torch.float32)


def traced(layer: Any, metadata: AttentionMetadata, call: Call, output: torch.Tensor | None) -> Any:
    listed = isinstance(call.mask_data, list | tuple)
    masks = list(call.mask_data) if listed else [] if call.mask_data is None else [call.mask_data]
    scale = call.out_scale
    if scale is not None and not isinstance(scale, torch.Tensor):
        scale = torch.full((), scale, dtype=torch.float32, device=call.q.device)
    tensors = call.q, call.k, call.v, masks, call.sinks, call.relative_bias, call.latent_cache, call.q_pe, call.qkv_bias
    mask, input_type = (getattr(option, "value", option) for option in (call.mask, call.input_type))
    options = mask, call.window, input_type, listed, layer.num_heads, layer.v_head_dim, call.return_lse
    with torch.no_grad():
        out, lse = attention(metadata._handle, layer._handle, *tensors, output, scale, *options)
    if torch.is_grad_enabled() and (tracked := [x for x in call.tensors() if x.requires_grad]):
        out, lse = _inference_only(out, tracked), _inference_only(lse, tracked)
    if output is not None:
        out = output.copy_(out.view(output.shape))
    return (out, lse) if call.return_lse else out


# The compiler traces a backward pass ahead of time, whether or not one comes. So the refusal is an op in it.
@torch.library.custom_op("attnmux::refuse_backward", mutates_args=())
def _refuse_backward(grad: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    raise UnsupportedError(_NO_BACKWARD)


@torch.library.custom_op("attnmux::inference_only", mutates_args=())
def _inference_only(result: torch.Tensor, inputs: list[torch.Tensor]) -> torch.Tensor:
    return result.clone()


_refuse_backward.register_fake(lambda grad, like: torch.empty_like(like))
_inference_only.register_fake(lambda result, inputs: torch.empty_like(result))
_inference_only.register_autograd(
    lambda ctx, grad: (None, [_refuse_backward(grad, x) for x in ctx.saved_tensors]),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs[1]),
)


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Any, *inputs: torch.Tensor) -> Any:
        return run()

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> NoReturn:
        raise UnsupportedError(_NO_BACKWARD)


def without_backward(layer: Any, metadata: AttentionMetadata, call: Call, output: torch.Tensor | None) -> Any:
    """Runs on tensors that require gradients. A backward pass then raises, rather than skip the attention."""
    apply: Any = _NoBackward.apply  # torch leaves it untyped
    return apply(lambda: layer._attend(metadata, call, output), *call.tensors())
