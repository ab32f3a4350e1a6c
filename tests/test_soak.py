"""The soak, briefly on the CPU, and that it notices what it is there for."""

import torch

from attnmux.kvcache.storage import Storage
from benchmarks import soak

CPU = torch.device("cpu")


def test_a_short_soak_does_everything_and_finds_nothing():
    report = soak.soak(400, "AUTO", CPU)
    assert report["problems"] == []
    assert report["counts"]["mixed graph steps"] > 50


def test_the_soak_notices_lost_pages_and_growing_memory(monkeypatch):
    sizes = iter(range(0, 2**40, 2**23))
    monkeypatch.setattr(Storage, "restore", lambda *_: None)
    monkeypatch.setattr(soak, "resident_bytes", lambda: next(sizes))
    problems = "; ".join(soak.soak(200, "VANILLA", CPU)["problems"])
    assert "host grew" in problems and "an output was off" in problems
