"""The examples of the bare API. Each checks itself against the oracle, on the device that it finds."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parent.parent
EXAMPLES = [
    "prefill_decode",
    "own_pages",
    "own_engine",
    "own_selection",
    "cuda_graphs",
    "cross_attention",
    "star",
    "star_ranks",
]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def run_python(*arguments, device):
    env = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))}
    if device == "cpu":
        env["CUDA_VISIBLE_DEVICES"] = ""
    done = subprocess.run([sys.executable, *map(str, arguments)], env=env, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", EXAMPLES)
def test_example(name, device, capsys):
    path = ROOT / "examples" / f"{name}.py"
    if device == "cpu" and torch.cuda.is_available():  # only a new process can hide the GPU
        output = run_python(path, device=device)
    else:
        assert runpy.run_path(str(path), run_name="__main__")["DEVICE"] == device
        output = capsys.readouterr().out
    assert "error against the oracle" in output


@pytest.mark.parametrize("device", DEVICES)
def test_star_under_torchrun(device):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2]
    output = run_python(*launcher, ROOT / "examples" / "star_ranks.py", device=device)
    assert "rank 0 of 2 fed 256 of 500" in output
    assert "rank 1 of 2 fed 276 of 500" in output
