import gc
import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # must be set before Triton is imported
if workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):
    torch.set_num_threads(max(1, (os.cpu_count() or 1) // int(workers)))

# These count as marked `slow`. Most have quick cases, which only together take long.
SLOW_TESTS = {
    "test_a_busy_prefix_cache",
    "test_a_failed_allocation_changes_nothing",
    "test_an_interrupt_on_any_line",
    "test_an_interrupted_call_has_happened_or_it_has_not",
    "test_every_route_gives_the_oracles_result_in_torch",
    "test_following_the_work_list_gives_the_oracles_result",
    "test_in_processes",
    "test_launches_made_on_padding_serve_any_batch",
    "test_vanillas_long_prefill_builds_no_score_matrix",
}


@pytest.fixture
def torch_modes_restored():
    """An interrupt inside torch's own `inference_mode` leaves a guard, which sets the modes whenever it is freed."""
    with torch.inference_mode(False):
        yield
        gc.collect()


@pytest.hookimpl(tryfirst=True)  # The marks must be there before `-m` selects by them.
def pytest_collection_modifyitems(items):
    capability = torch.cuda.get_device_capability() if torch.cuda.is_available() else None
    for item in items:
        if getattr(item, "originalname", None) in SLOW_TESTS:
            item.add_marker(pytest.mark.slow)
        if item.get_closest_marker("gpu") and capability is None:
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))
        elif item.get_closest_marker("hopper") and capability != (9, 0):
            item.add_marker(pytest.mark.skip(reason="needs a GPU of compute capability 9.0"))
