"""Finding out, before any capture, whether a model's pass could be replayed as a CUDA graph."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

# These wait for the device inside their kernels' launchers, at least for some dtypes, and carry no tag that says so.
_UNTAGGED = ("is_nonzero", "histc", "grouped_mm")


class SyncWatch(TorchDispatchMode):
    """Notes the first operation that makes the host wait for the device or copies between the two."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.found: str | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if self.found is None and _synchronises(func, args, result):
            self.found = str(func)
        return result


def _synchronises(func: Any, args: Any, result: Any) -> bool:
    name = func.overloadpacket.__name__
    if name in ("index", "index_put", "index_put_"):
        indices = [index for index in args[1] if index is not None]
        return any(index.dtype == torch.bool or index.device != args[0].device for index in indices)
    if name == "lift_fresh":  # torch.tensor(..., device=...)
        return isinstance(result, Tensor) and not result.is_cpu
    if name in ("_to_copy", "to"):
        return bool(result.device != args[0].device)
    if name == "copy_":
        return isinstance(args[1], Tensor) and args[1].device != args[0].device
    if name == "repeat_interleave" and func._overloadname == "self_int":
        return False
    tagged = torch.Tag.data_dependent_output in func.tags or torch.Tag.dynamic_output_shape in func.tags
    return tagged or any(part in name for part in _UNTAGGED)
