"""What the author of a backend needs. docs/backends.md explains it, and `attnmux.testing` tests the result."""

from attnmux.backends.registry import register_backend
from attnmux.device import upload
from attnmux.forward.backend import AttentionBackend
from attnmux.forward.kernel import BatchKernel, Inputs, Kernel, Operands
from attnmux.forward.keys import Keys, PageLists
from attnmux.forward.segments import Group, Segments
from attnmux.metadata.params import PlanParams
from attnmux.metadata.step import Step

__all__ = [
    "AttentionBackend",
    "BatchKernel",
    "Group",
    "Inputs",
    "Kernel",
    "Keys",
    "Operands",
    "PageLists",
    "PlanParams",
    "Segments",
    "Step",
    "register_backend",
    "upload",
]
