"""How ranks that share a context exchange their partial results: with collectives that check that they agree."""

import weakref
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from attnmux.arrays import Ints
from attnmux.device import Uploader, allocate
from attnmux.errors import InvalidInputError, UnsupportedError
from attnmux.parallel.mapping import Mapping

_DISAGREEMENT = (
    "the ranks disagree: each must have the same cp_config and contexts, and pass the same rows, other than Star's "
    "contexts, with the same tokens, to the same layer"
)
_CHECKSUMS = 2**23  # The sum of two checksums is still exact in float32.

_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # Torch 2.13 renamed it.


class Gathered(NamedTuple):
    """Every rank's attention over the keys that it stores."""

    outs: torch.Tensor  # float32 [ranks, tokens, heads, size]
    lses: torch.Tensor  # float32 [ranks, tokens, heads]


class Exchange:
    """Gathers the ranks' results. Each message ends in a checksum of what its sender takes the step to be."""

    def __init__(self, mapping: Mapping, device: torch.device, graph: bool) -> None:
        self._mapping = mapping
        self._config_checksum = zlib.crc32(repr(mapping.cp_config).encode())
        self._is_captured = graph and device.type == "cuda"
        self._upload = Uploader(device, torch.float32)
        self._disagreed = allocate((), torch.bool, device)
        self._disagreed_on_host = allocate((), torch.bool, torch.device("cpu"))
        if device.type == "cuda":
            with torch.inference_mode(False):
                self._disagreed_on_host = self._disagreed_on_host.pin_memory()

    def check_earlier_steps(self) -> None:
        """Raises InvalidInputError if the GPU has since reported that the ranks disagreed."""
        if self._disagreed_on_host:
            raise InvalidInputError(f"in an earlier step, whose output was NaN, {_DISAGREEMENT}")

    def begin_step(self, lengths: Sequence[Ints]) -> None:
        """Checks the process group, and takes the checksum of the lengths on which the ranks must agree."""
        self._check_group()
        checksum = zlib.crc32(np.concatenate(lengths).tobytes(), self._config_checksum) % _CHECKSUMS
        (self._checksum,) = self._upload(np.array([checksum]))

    def gather(self, out: torch.Tensor, lse: torch.Tensor, tag: int) -> Gathered:
        """Sends this rank's output and LSE to all the others, and returns theirs beside it.

        Args:
            out: This rank's output, `[tokens, heads, size]`.
            lse: Its log-sum-exp, `[tokens, heads]`.
            tag: Whatever else the ranks must agree on.

        Raises:
            InvalidInputError: If the ranks disagree. On a GPU the LSEs are NaN instead, and a later step raises.
        """
        ranks = self._mapping.cp_size
        if ranks > 1:
            _agree_on_size(self._mapping, out.numel() + lse.numel() + 1)
        return self._gather(out, lse, tag)

    def reduce(self, out: torch.Tensor, lse: torch.Tensor, tag: int) -> None:
        """Replaces this rank's output and LSE by those over all ranks' keys. It takes the arguments of `gather`.

        It makes two collectives, but its traffic and memory don't grow with the number of ranks: only the LSEs are
        gathered, and the weighted outputs are then summed.
        """
        _agree_on_size(self._mapping, -out.numel())  # The sign tells this exchange from the other kind.
        merged_lse = self._gather(out[:0], lse, tag).lses.logsumexp(0)
        weighted = out * (lse - merged_lse).exp()[..., None]
        weighted.masked_fill_((lse == -torch.inf)[..., None], 0)  # A rank without keys has a weight of NaN or 0.
        dist.all_reduce(weighted, group=self._mapping.cp_group)
        out.copy_(weighted)
        lse.copy_(merged_lse)

    def _gather(self, out: torch.Tensor, lse: torch.Tensor, tag: int) -> Gathered:
        ranks = self._mapping.cp_size
        checksum = self._checksum + tag % _CHECKSUMS
        message = torch.cat([out.flatten(), lse.flatten(), checksum])
        messages = message.new_empty(ranks * len(message))
        _all_gather(messages, message, self._mapping.cp_group)
        by_rank = messages.view(ranks, len(message))
        outs = by_rank[:, : out.numel()]
        lses = by_rank[:, out.numel() : -1]
        checksums = by_rank[:, -1]

        disagree = (checksums != checksum).any()
        if out.is_cuda:  # Reading the flag would stall the host.
            lses = lses.masked_fill(disagree, torch.nan)
            self._disagreed.logical_or_(disagree)
            self._disagreed_on_host.copy_(self._disagreed, non_blocking=True)
        elif disagree:
            raise InvalidInputError(_DISAGREEMENT)
        return Gathered(outs=outs.view(ranks, *out.shape), lses=lses.view(ranks, *lse.shape))

    def _check_group(self) -> None:
        mapping = self._mapping
        if not dist.is_initialized():
            raise InvalidInputError(f"cp_size={mapping.cp_size} needs torch.distributed.init_process_group first")
        rank = dist.get_rank(mapping.cp_group)
        size = dist.get_world_size(mapping.cp_group)
        if rank != mapping.cp_rank or size != mapping.cp_size:
            raise InvalidInputError(
                f"the mapping has cp_rank {mapping.cp_rank} of {mapping.cp_size}, but in cp_group this process is "
                f"rank {rank} of {size}"
            )
        if self._is_captured and "cuda:gloo" in dist.get_backend_config(mapping.cp_group):
            raise UnsupportedError("a CUDA graph cannot capture Gloo's collectives; give cp_group NCCL")


@dataclass
class _Agreement:
    """What the ranks of one process group last agreed on."""

    rounds: int = 0  # How often they have compared sizes.
    size: int = 0


_agreements: weakref.WeakKeyDictionary[Any, _Agreement] = weakref.WeakKeyDictionary()


def _agree_on_size(mapping: Mapping, size: int) -> None:
    """Compares the size of the message through the group's store, whenever it changes.

    In steady decode it changes only between layers of unequal sizes.
    On messages of unequal sizes Gloo aborts the process, and NCCL hangs or corrupts them.
    """
    group: Any = mapping.cp_group or dist.group.WORLD
    agreement = _agreements.get(group)
    if agreement is None:
        agreement = _agreements[group] = _Agreement()
    if size == agreement.size:
        return
    this_round = agreement.rounds
    agreement.rounds += 1
    agreement.size = 0

    store = group.get_group_store()
    store.set(f"attnmux/{this_round}/{mapping.cp_rank}", str(size))
    sizes = [_size_of_rank(store, this_round, rank) for rank in range(mapping.cp_size)]
    store.delete_key(f"attnmux/{this_round - 1}/{mapping.cp_rank}")  # Every rank is past the previous round.
    if set(sizes) != {size}:
        raise InvalidInputError(f"{_DISAGREEMENT}; their results have {[abs(each) for each in sizes]} values")
    agreement.size = size


def _size_of_rank(store: Any, this_round: int, rank: int) -> int:
    """A rank whose size has not changed never answers, and the store's time-out alone would not say why."""
    try:
        return int(store.get(f"attnmux/{this_round}/{rank}"))
    except RuntimeError as error:
        error.add_note(f"attnmux waited for cp_rank {rank}. Either it has failed, or {_DISAGREEMENT}.")
        raise
