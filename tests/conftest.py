import gc
import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # must be set before Triton is imported
if workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):
    torch.set_num_threads(max(1, (os.cpu_count() or 1) // int(workers)))


@pytest.fixture
def torch_modes_restored():
    """An interrupt inside torch's own `inference_mode` leaves a guard, which sets the modes whenever it is freed."""
    with torch.inference_mode(False):
        yield
        gc.collect()


def pytest_collection_modifyitems(items):
    capability = torch.cuda.get_device_capability() if torch.cuda.is_available() else None
    for item in items:
        if item.get_closest_marker("gpu") and capability is None:
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))
        elif item.get_closest_marker("hopper") and capability != (9, 0):
            item.add_marker(pytest.mark.skip(reason="needs a GPU of compute capability 9.0"))
