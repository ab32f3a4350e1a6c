"""Phase 2 across ranks: one all-gather in each layer, and a merge."""

import weakref
import zlib
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from attnmux.configs.layer import AttentionInputType
from attnmux.device import Uploader, allocate
from attnmux.errors import InvalidInputError, UnsupportedError
from attnmux.metadata.plans import Planned
from attnmux.metadata.step import Step
from attnmux.ops.merge import merge_stacked
from attnmux.parallel.mapping import Mapping, star_config

_DISAGREEMENT = (
    "the ranks disagree: each must have the same cp_config and contexts, and pass the same query and generation "
    "rows, with the same tokens, to the same layer"
)
_CHECKSUMS = 2**23  # the sum of two is exact in float32

_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # renamed in torch 2.13
_agreed: weakref.WeakKeyDictionary[Any, tuple[int, int]] = weakref.WeakKeyDictionary()  # by group: round, size


class Exchange(Planned):
    """Each message ends in a checksum of what its sender takes the step to be."""

    def __init__(self, mapping: Mapping, input_type: AttentionInputType, device: torch.device, graph: bool) -> None:
        super().__init__()
        self._graph = graph and device.type == "cuda"
        self._mapping, self._input_type = mapping, input_type
        self._upload = Uploader(device, torch.float32)
        self._disagreed = allocate((), torch.bool, device)
        self._disagreed_on_host = allocate((), torch.bool, torch.device("cpu"))
        if device.type == "cuda":
            with torch.inference_mode(False):
                self._disagreed_on_host = self._disagreed_on_host.pin_memory()

    def update(self, step: Step) -> None:
        if self._disagreed_on_host:
            raise InvalidInputError(f"in an earlier step, whose output was NaN, {_DISAGREEMENT}")
        rows, star = step.rows, star_config(self._mapping)
        first, last = step.row_range(self._input_type)
        contexts = min(max(rows.num_contexts or 0, first), last)
        self.num_tokens = int(rows.q_starts[last] - rows.q_starts[contexts])
        if self.num_tokens:
            self._check_group()
            if self._graph and "cuda:gloo" in dist.get_backend_config(self._mapping.cp_group):
                raise UnsupportedError("a CUDA graph cannot capture Gloo's collectives; give cp_group NCCL")
            lengths = [rows.q_lens, rows.cached, rows.shard.context_lens if rows.shard else rows.cached]
            facts = np.concatenate([[star.block_size, star.cp_anchor_size], *(x[contexts:last] for x in lengths)])
            (self._checksum,) = self._upload(np.array([zlib.crc32(facts.tobytes()) % _CHECKSUMS]))

    def merge(self, out: torch.Tensor, lse: torch.Tensor, tag: int) -> None:
        """Replaces this rank's results for the query and generation rows by those over all keys.

        `tag` is whatever else the ranks must agree on.
        """
        out, lse, ranks = out[-self.num_tokens :], lse[-self.num_tokens :], self._mapping.cp_size
        message = torch.cat([out.flatten(), lse.flatten(), self._checksum + tag % _CHECKSUMS])
        if ranks > 1:
            _agree_on_size(self._mapping, len(message))
        gathered = message.new_empty(ranks * len(message))
        _all_gather(gathered, message, self._mapping.cp_group)
        outs, lses, checksums = gathered.view(ranks, -1).split_with_sizes([out.numel(), lse.numel(), 1], 1)
        disagree = (checksums != message[-1]).any()
        if out.is_cuda:  # reading the flag would stall, so this step gives NaN and a later one raises
            lses = lses.masked_fill(disagree, torch.nan)
            self._disagreed_on_host.copy_(self._disagreed.logical_or_(disagree), non_blocking=True)
        elif disagree:
            raise InvalidInputError(_DISAGREEMENT)
        merged, total = merge_stacked(outs.view(ranks, *out.shape), lses.view(ranks, *lse.shape))
        out.copy_(merged)
        lse.copy_(total)

    def _check_group(self) -> None:
        mapping = self._mapping
        if not dist.is_initialized():
            raise InvalidInputError(f"cp_size={mapping.cp_size} needs torch.distributed.init_process_group first")
        actual = dist.get_rank(mapping.cp_group), dist.get_world_size(mapping.cp_group)
        if actual != (mapping.cp_rank, mapping.cp_size):
            raise InvalidInputError(
                f"the mapping has cp_rank {mapping.cp_rank} of {mapping.cp_size}, but in cp_group this process is "
                f"rank {actual[0]} of {actual[1]}"
            )


def _agree_on_size(mapping: Mapping, size: int) -> None:
    """Gloo aborts the process on messages of unequal sizes, and NCCL hangs or corrupts them.

    So whenever the size changes, the ranks compare it through the group's store. A steady decode never does.
    """
    group: Any = mapping.cp_group or dist.group.WORLD
    turn, agreed = _agreed.get(group, (0, 0))
    if size == agreed:
        return
    store, _agreed[group] = group.get_group_store(), (turn + 1, 0)
    store.set(f"attnmux/{turn}/{mapping.cp_rank}", str(size))
    sizes = [int(store.get(f"attnmux/{turn}/{rank}")) for rank in range(mapping.cp_size)]
    store.delete_key(f"attnmux/{turn - 1}/{mapping.cp_rank}")  # every rank is past it
    if set(sizes) != {size}:
        raise InvalidInputError(f"{_DISAGREEMENT}; their results have {sizes} values")
    _agreed[group] = turn + 1, size
