"""Runs a function on each rank of a process group, whose members talk over the loopback interface."""

import sys
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.multiprocessing as mp


def _main(rank, work, size, backend, path):
    torch.set_num_threads(1)
    dist.init_process_group(backend, f"file://{path}", timedelta(seconds=180), size, rank)
    work(rank, size)
    dist.barrier()
    dist.destroy_process_group()


def run_in_processes(work, size, backend, tmp_path, monkeypatch):
    """Calls `work(rank, size)` in each process, and raises what any of them raised."""
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(name, "lo0" if sys.platform == "darwin" else "lo")
    mp.spawn(_main, (work, size, backend, tmp_path / "store"), size)
