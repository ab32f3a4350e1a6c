"""Sending states between real processes."""

import sys
from datetime import timedelta

import pytest
import torch.distributed as dist
import torch.multiprocessing as mp

from attnmux import InvalidInputError, StateFileError, receive_states, send_states
from attnmux.kvcache import request_state
from attnmux.saving import ranks
from tests.saving.requests import check_continues, computed_cache, new_cache


def _sender(group):
    states = {"eager": computed_cache().export(0), "lazy": computed_cache().export(0, lazy=True)}
    for dst in (1, 0, 7):  # itself, a rank outside the group, and no rank at all
        with pytest.raises(InvalidInputError, match="dst must be another"):
            send_states(states, dst, group)
    cache = computed_cache()
    stale = cache.export(0, lazy=True)
    cache.free(0)
    with pytest.raises(InvalidInputError, match="changed after its lazy export"):
        send_states({**states, "stale": stale}, 2, group)  # The receiver gets the next message as its first.
    send_states(states, 2, group, {"next token": 5})
    send_states(states, 2)
    ranks.FORMAT_VERSION = 2
    with pytest.raises(StateFileError, match="format version 2"):
        send_states(states, 2)


def _receiver(group):
    received = receive_states(1, group)
    assert received.notes == {"next token": 5}
    for state in received.states.values():
        check_continues(state)
    with pytest.raises(InvalidInputError, match="head_dim"):
        new_cache(size=8).load(0, receive_states(1).states["lazy"])
    with pytest.raises(StateFileError, match="format version 2"):
        receive_states(1)


def _main(rank, store):
    request_state._PIECE_BYTES = 100
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=120), 3, rank)
    group = dist.new_group([1, 2])
    if rank == 1:
        _sender(group)
    if rank == 2:
        _receiver(group)
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.slow
def test_a_request_goes_on_in_another_process_and_a_refusal_leaves_nobody_waiting(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    mp.spawn(_main, (tmp_path / "store",), 3)


def test_there_must_be_a_process_group():
    with pytest.raises(InvalidInputError, match="init_process_group"):
        receive_states(0)
