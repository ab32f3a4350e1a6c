"""What follows attention: the merge across ranks, the learned sinks, the scales and the caller's `output`."""

import torch

from attnmux.forward.arguments import Arguments, HeadsShape, as_floats, as_out_scale, check_output, output_dtype
from attnmux.forward.binding import Binding
from attnmux.ops.write import quantize


class Epilogue:
    """The end of one call, and who applies it. Building it checks the arguments. A plain call has no need of one.

    The kernels get the sinks and the scale if they can apply both and no other rank has keys to add. Otherwise they get
    neither, and `finish` applies everything.

    Attributes:
        kernel_sinks: The `attention_sinks` for the kernels.
        kernel_scale: The `out_scale` for the kernels.
        needs_lse: Whether `finish` needs the kernels' log-sum-exp (LSE).
    """

    def __init__(self, arguments: Arguments, binding: Binding, shape: HeadsShape, device: torch.device) -> None:
        plan = binding.plan
        self._arguments = arguments
        self._shape = shape
        self._writes_in_place = False
        self._head_factors = binding.head_scales.out_factors
        self._batch_invariant = plan.params.batch_invariant
        self._rank_merge = None
        if binding.rank_merge is not None and binding.rank_merge.num_tokens:
            self._rank_merge = binding.rank_merge
        kernels_apply_it = self._rank_merge is None
        if binding.rank_merge is not None and plan.params.batch_invariant:
            kernels_apply_it = False  # The two ways round differently, and other rows must not decide between them.

        sinks = None
        if arguments.attention_sinks is not None:
            sinks = as_floats(arguments.attention_sinks, "attention_sinks", (plan.params.num_heads,), device)
            sinks = sinks.contiguous()
            kernels_apply_it &= plan.applies_sinks
        scale = None
        if arguments.out_scale is not None:
            scale = as_out_scale(arguments.out_scale, device)
            kernels_apply_it &= plan.applies_out_scale and self._head_factors is None
        if arguments.output is not None:
            check_output(arguments.output, shape, output_dtype(arguments), device)

        self.kernel_sinks: torch.Tensor | None = None
        self.kernel_scale: float | torch.Tensor | None = None
        self._sinks: torch.Tensor | None = None
        self._scale: float | torch.Tensor | None = None
        if kernels_apply_it:
            self.kernel_sinks = sinks
            self.kernel_scale = scale
        else:
            self._sinks = sinks
            self._scale = scale
        self.needs_lse = self._rank_merge is not None or self._sinks is not None

    def kernel_output(self) -> torch.Tensor:
        """Returns the tensor for the kernels to fill, which is the caller's own where that is possible."""
        arguments = self._arguments
        output = arguments.output
        if output is not None and self._scale is None and _kernels_can_write(output, arguments):
            self._writes_in_place = True
            return output.view(*self._shape)
        if self.kernel_scale is not None:
            return arguments.q.new_empty(*self._shape, dtype=torch.float8_e4m3fn)
        return arguments.q.new_empty(*self._shape)

    def finish(self, out: torch.Tensor, lse: torch.Tensor | None, tag: int) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Turns the kernels' result into the call's output and LSE. Ranks must agree on `tag`."""
        if lse is not None:
            if self._rank_merge is not None:
                self._rank_merge.merge(out, lse, tag, self._batch_invariant)
            if self._sinks is not None:
                lse = _add_sinks(out, lse, self._sinks)
        if self._head_factors is not None:
            out.mul_(self._head_factors)
        if self._scale is not None:
            out = _scale_to_fp8(out, self._scale)

        output = self._arguments.output
        if output is None:
            tokens, heads, size = self._shape
            return out.view(tokens, heads * size), lse
        if not self._writes_in_place:
            output.copy_(out.view(output.shape))
        return output, lse


def _kernels_can_write(output: torch.Tensor, arguments: Arguments) -> bool:
    """Kernels need an output that is dense and aligned, and that shares no input's memory."""
    if not output.is_contiguous() or output.data_ptr() % 16:
        return False
    memory = output.untyped_storage().data_ptr()
    return all(tensor.untyped_storage().data_ptr() != memory for tensor in arguments.input_tensors())


def _add_sinks(out: torch.Tensor, lse: torch.Tensor, attention_sinks: torch.Tensor) -> torch.Tensor:
    """Adds each head's learned logit to the softmax's denominator. It scales `out` in place, and returns the LSE."""
    lse_with_sinks = torch.logaddexp(lse, attention_sinks.float())
    weight_of_keys = (lse - lse_with_sinks).exp_().nan_to_num_(0)  # It is NaN where both are -inf.
    out.mul_(weight_of_keys[..., None])
    return lse_with_sinks


def _scale_to_fp8(out: torch.Tensor, out_scale: float | torch.Tensor) -> torch.Tensor:
    if isinstance(out_scale, torch.Tensor):
        out_scale = out_scale.reshape(())
    return quantize(out.float() * out_scale, torch.float8_e4m3fn)
