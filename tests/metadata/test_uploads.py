"""A step's one copy to the device."""

from unittest import mock

import numpy as np
import pytest
import torch

from attnmux import KVCacheParams, uploads
from attnmux.private_torch import delay_gpu
from attnmux.uploads import StagedArrays, Uploads
from tests.helpers import HOPPER, Bench, assert_close

CPU = torch.device("cpu")


@pytest.fixture
def copies():
    with mock.patch.object(uploads._Buffer, "send", autospec=True, side_effect=uploads._Buffer.send) as send:
        yield send


def test_arrays_of_several_owners_leave_in_one_copy_before_the_actions(copies):
    queue, owners, seen = Uploads(CPU), [StagedArrays(), StagedArrays(torch.int64), StagedArrays()], []
    for size in 3, 2000, 5:
        copies.reset_mock()
        queue.start_step()
        views = [owner(queue, np.arange(size) + i, np.array([i])) for i, owner in enumerate(owners)]
        queue.then(lambda views=views: seen.append(views[2][0][-1].item()))
        queue.send()
        assert copies.call_count == 1 and seen.pop() == size + 1
        for i, (first, second) in enumerate(views):
            assert first.tolist() == list(range(i, size + i)) and second.tolist() == [i]
            assert second.data_ptr() % 16 == 0


def test_a_huge_step_does_not_leave_later_ones_with_two_copies(copies):
    queue, growing, steady, counts = Uploads(CPU), StagedArrays(), StagedArrays(), []
    for size in 10, 100_000, 10:
        copies.reset_mock()
        queue.start_step()
        (view,) = growing(queue, np.arange(size))
        steady(queue, np.arange(4))
        queue.send()
        assert view.tolist() == list(range(size))
        counts.append(copies.call_count)
    assert counts == [1, 2, 1]


def test_a_later_copy_spares_what_the_device_wrote_in_that_step():
    queue, (before, middle, after) = Uploads(CPU), [StagedArrays() for _ in range(3)]
    queue.start_step()
    _, (view,), _ = [owner(queue, np.array([1])) for owner in (before, middle, after)]
    queue.then(lambda: view.add_(5))
    queue.send()
    late = [owner(queue, np.array([2]))[0] for owner in (before, after)]
    queue.send()
    assert view.tolist() == [6] and torch.cat(late).tolist() == [2, 2]


def test_an_action_sees_its_own_arrays_when_their_room_is_used_twice():
    queue, staged, seen = Uploads(CPU), StagedArrays(), []
    for values in [1], [2], [3] * 5000:
        (view,) = staged(queue, np.array(values))
        queue.then(lambda view=view: seen.append(view[0].item()))
    queue.send()
    assert seen == [1, 2, 3]


def test_regions_are_reused_only_once_dropped_and_never_run_out():
    queue = Uploads(CPU)
    regions = [queue.reserve(2**16) for _ in range(9)]
    addresses = [region.address for region in regions]
    assert min(np.diff(sorted(addresses))) >= 2**16
    del regions[1]
    assert queue.reserve(2**16).address == addresses[1]


def test_pages_of_a_step_that_failed_before_its_copy_still_reach_the_device():
    bench = Bench("VANILLA")
    bench.step([0], [16])
    bench.step([1], [1])
    bench.cache.fork(0, 2)
    bench.history[2] = bench.history[0]
    failure = mock.patch.object(uploads._Buffer, "send", side_effect=torch.OutOfMemoryError)
    with failure, pytest.raises(torch.OutOfMemoryError):
        bench.step([0, 2], [1, 1])
    bench.step([2, 0], [1, 17])


@pytest.mark.gpu
def test_every_copy_keeps_its_values_however_far_the_host_runs_ahead():
    queue, staged = Uploads(torch.device("cuda", torch.cuda.current_device())), StagedArrays()
    for _ in range(2):  # The second round finds the pinned memory of the first.
        seen = []
        delay_gpu(100_000_000)
        for number in range(20):
            queue.start_step()
            (view,) = staged(queue, np.full(3, number))
            queue.send()
            seen.append(view.clone())
        assert torch.stack(seen).tolist() == [[number] * 3 for number in range(20)]


@pytest.mark.parametrize("backend", [HOPPER])
def test_a_changing_step_is_one_copy(backend, monkeypatch):
    copies = mock.create_autospec(uploads._SharedGpuBuffer.send, side_effect=uploads._SharedGpuBuffer.send)
    monkeypatch.setattr(uploads._SharedGpuBuffer, "send", copies)
    bench = Bench(backend)
    bench.step([0, 1], [16, 5])
    bench.step([1, 0], [1, 1])
    copies.reset_mock()
    bench.step([2, 0, 1], [40, 16, 1])
    assert copies.call_count == 1
    bench.metadata.prepare([20], kv_cache_params=KVCacheParams(True, [0], [[100, 200]]))
    inputs = bench.draw(20)
    assert_close(bench.layer(*inputs, bench.metadata), bench.expect([9], [20], *inputs))
    assert copies.call_count == 2
