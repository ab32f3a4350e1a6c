"""Finding out, before any capture, whether a model's pass could be replayed as a CUDA graph."""

from typing import Any

import torch
from torch import Tensor

from attnmux.private_torch import TorchDispatchMode

# These wait for the device inside their kernels' launchers, at least for some dtypes, and carry no tag that says so.
_UNTAGGED = ("is_nonzero", "histc", "grouped_mm")


class SyncWatch(TorchDispatchMode):
    """Notes, as `found`, the first operation that makes the host wait for the device or copies between the two."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.found: str | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if self.found is None and _synchronises(func, args, result):
            self.found = str(func)
        return result


def _synchronises(operator: Any, args: Any, result: Any) -> bool:
    name = operator.overloadpacket.__name__
    if name in ("index", "index_put", "index_put_"):
        tensor, indices = args[:2]
        given = [index for index in indices if index is not None]
        return any(index.dtype == torch.bool or index.device != tensor.device for index in given)
    if name == "lift_fresh":  # This is torch.tensor(..., device=...).
        return isinstance(result, Tensor) and not result.is_cpu
    if name in ("_to_copy", "to"):
        return bool(result.device != args[0].device)
    if name == "copy_":
        destination, source = args[:2]
        return isinstance(source, Tensor) and source.device != destination.device
    if operator is torch.ops.aten.repeat_interleave.self_int:  # One count for all entries fixes the output's shape.
        return False
    if torch.Tag.data_dependent_output in operator.tags or torch.Tag.dynamic_output_shape in operator.tags:
        return True
    return any(part in name for part in _UNTAGGED)
