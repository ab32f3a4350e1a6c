"""Sending states to another rank with torch.distributed: their manifest first, and then their tensors in pieces."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist

from attnmux.arrays import as_int
from attnmux.errors import InvalidInputError
from attnmux.kvcache.request_state import RequestState, check_readable
from attnmux.saving.manifest import (
    FORMAT_VERSION,
    MAX_MANIFEST_BYTES,
    SavedStates,
    StateFileError,
    raw_bytes,
    read_manifest,
    tensor_name,
    write_manifest,
)


class _Link:
    """Messages to and from one other rank. NCCL takes them only from the GPU."""

    def __init__(self, peer: int, name: str, group: dist.ProcessGroup | None) -> None:
        if not dist.is_available() or not dist.is_initialized():
            raise InvalidInputError("states travel in a process group: call torch.distributed.init_process_group first")
        self._peer = as_int(peer, name)
        members = dist.get_process_group_ranks(group or dist.group.WORLD)
        if self._peer not in members or self._peer == dist.get_rank():
            raise InvalidInputError(f"{name} must be another of the group's ranks {members}, got {peer}")
        self._group = group
        self._device = "cuda" if dist.get_backend(group) == dist.Backend.NCCL else "cpu"

    def send(self, tensor: torch.Tensor) -> None:
        dist.send(raw_bytes(tensor).to(self._device), self._peer, self._group)

    def receive_into(self, tensor: torch.Tensor) -> torch.Tensor:
        target = raw_bytes(tensor)
        buffer = target if self._device == "cpu" else torch.empty_like(target, device=self._device)
        dist.recv(buffer, self._peer, self._group)
        target.copy_(buffer)
        return tensor

    def send_integer(self, value: int) -> None:
        self.send(torch.tensor([value], device="cpu"))

    def receive_integer(self) -> int:
        return int(self.receive_into(torch.empty(1, dtype=torch.int64, device="cpu")))


def send_states(
    states: Mapping[str, RequestState],
    dst: int,
    group: dist.ProcessGroup | None = None,
    notes: Mapping[str, Any] | None = None,
) -> None:
    """Sends states to a rank that calls `receive_states`, and waits until it has taken them.

    Args:
        states: The states, under names of your own.
        dst: The receiver's global rank.
        group: A process group that has both ranks. The default is the world.
        notes: Anything else to send with them that JSON can hold.

    Raises:
        InvalidInputError: An argument is wrong, a lazily exported request has changed since, or there is no process
            group. Nothing was sent.
        StateFileError: The receiver uses another version of the format.
    """
    manifest = bytearray(write_manifest(states, notes).encode())
    link = _Link(dst, "dst", group)
    for state in states.values():
        check_readable(state)  # After the first message, a failure would leave the receiver in the middle of one.
    link.send_integer(FORMAT_VERSION)
    _check_same_version(link.receive_integer(), f"rank {dst}")
    link.send_integer(len(manifest))
    link.send(torch.frombuffer(manifest, dtype=torch.uint8))
    for state in states.values():
        for piece in state.pieces():
            link.send(state.read(*piece))


def receive_states(src: int, group: dist.ProcessGroup | None = None) -> SavedStates:
    """Waits for the states that another rank sends with `send_states`.

    All of them arrive in host memory before this returns, so a cache that refuses one leaves no sender waiting.

    Args:
        src: The sender's global rank.
        group: The group that the sender gives.

    Returns:
        The states and their notes.

    Raises:
        InvalidInputError: `src` is wrong, or there is no process group.
        StateFileError: The sender uses another version of the format, or sent something else.
    """
    link = _Link(src, "src", group)
    source = f"the message from rank {src}"
    version = link.receive_integer()
    link.send_integer(FORMAT_VERSION)  # So the sender, too, learns of a mismatch, and does not wait.
    _check_same_version(version, f"rank {src}")
    manifest_size = link.receive_integer()
    if not 0 < manifest_size <= MAX_MANIFEST_BYTES:
        raise StateFileError(f"{source} claims a manifest of {manifest_size} bytes")
    manifest = link.receive_into(torch.empty(manifest_size, dtype=torch.uint8, device="cpu")).numpy().tobytes()

    tensors: dict[str, torch.Tensor] = {}

    def read(name: str, start: int, stop: int) -> torch.Tensor:
        return tensors[name][start:stop]

    saved = read_manifest(manifest.decode(errors="replace"), read, source)
    for state_name, state in saved.states.items():
        for name, spec in state.specs.items():
            tensors[tensor_name(state_name, name)] = torch.empty(spec.shape, dtype=spec.dtype, device="cpu")
        for piece in state.pieces():
            link.receive_into(tensors[tensor_name(state_name, piece.name)][piece.start : piece.stop])
    return saved


def _check_same_version(version: int, peer: str) -> None:
    if version != FORMAT_VERSION:
        raise StateFileError(
            f"{peer} uses format version {version} and this rank format version {FORMAT_VERSION}: "
            "run the same release of attnmux on both"
        )
