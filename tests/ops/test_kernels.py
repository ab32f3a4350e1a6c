"""What Triton's interpreter cannot tell: that the kernels compile, and what a direct launch hands to the driver."""

import inspect
import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from attnmux.ops.kernels import launch, private, write
from attnmux.ops.write import Part
from tests.pages import ROOT

H100_SHARED_BYTES = 227 * 1024


@pytest.mark.slow
def test_every_kernel_compiles_for_an_h100():
    env = os.environ | {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "tests.ops.compile_kernels"]
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    kernels = json.loads(done.stdout)
    names = {"attend", "merge_parts", "_write", "_merge", "_list_pages", "_gather_keys", "_pack"}
    assert {each["name"] for each in kernels} >= names
    # Not every version of Triton fuses multiplications with additions by default. `_pack` has no floats.
    assert {each["name"] for each in kernels if not each["fused"]} == {"_pack"}
    assert max(each["shared"] for each in kernels) <= H100_SHARED_BYTES


class RecordingKernel:
    """Stands in for a `triton.jit` function. It records launches through Triton, and direct ones."""

    def __init__(self):
        self.through_triton, self.direct = [], []

    def __getitem__(self, grid):
        def run(*arguments, **options):
            self.through_triton.append(SimpleNamespace(grid=grid, arguments=arguments, options=options))
            return SimpleNamespace(run=lambda *call: self.direct.append(call), function="f", packed_metadata="m")

        return run


@pytest.fixture
def kernel(monkeypatch):
    recording = RecordingKernel()
    monkeypatch.setattr(write, "_launch", launch.Launcher(recording, overlaps=True))
    monkeypatch.setattr(private, "current_raw_stream", lambda device: "stream")
    return recording


def as_direct_call(grid, tensors, scalars):
    addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
    return (*grid, "stream", "f", "m", None, None, None, *addresses, *scalars)


def test_the_write_kernels_pointers_are_in_the_order_of_its_parameters():
    parameters = list(inspect.signature(write._write.fn).parameters)
    assert tuple(parameters[: len(write.Pointers._fields)]) == write.Pointers._fields


def test_a_repeated_append_launches_what_triton_would(kernel):
    k_pool, v_pool = torch.zeros(2, 4, 16, 2, 8)
    append = write.appender(k_pool, v_pool, 0.5, 0.25)
    append(*torch.zeros(2, 3, 2, 8), torch.arange(3))
    (k, v), slots = torch.zeros(2, 5, 2, 8), torch.arange(5)
    append(k, v, slots)
    (first,) = kernel.through_triton
    absent = write.Pointers(*[None] * len(write.Pointers._fields))
    tensors = absent._replace(k=k, v=v, k_pool=k_pool, v_pool=v_pool, slots=slots)
    assert kernel.direct == [as_direct_call((5, 1, 1), tensors, first.arguments[len(tensors) :])]
    assert first.options["enable_fp_fusion"]


@pytest.mark.parametrize("change", ["strides", "alignment"])
def test_an_append_of_other_tensors_goes_through_triton_again(kernel, change):
    append = write.appender(*torch.zeros(2, 4, 16, 2, 8), 1.0, 1.0)
    k, v = torch.zeros(2, 3, 2, 8)
    append(k, v, torch.arange(3))
    other = torch.zeros(3, 2, 16)[..., :8] if change == "strides" else torch.zeros(49)[1:].view(3, 2, 8)
    append(other, v, torch.arange(3))
    assert (len(kernel.through_triton), kernel.direct) == (2, [])


def test_with_a_changed_triton_every_launch_goes_through_triton(kernel, monkeypatch):
    monkeypatch.setattr(launch, "private_name_problems", lambda *_: ("it has changed",))
    q = torch.zeros(3, 2, 8)
    for _ in range(2):
        write.write(q.device, Part(q, out=q), None, None, None, None)
    assert (len(kernel.through_triton), kernel.direct) == (2, [])
