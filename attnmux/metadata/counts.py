"""Counts that follow from a batch's fields, under the names that TensorRT-LLM's model code reads."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from attnmux.arrays import Ints, as_int, as_ints
from attnmux.metadata.core import MetadataCore


def unless_assigned(compute: Callable[[Any], object]) -> Any:
    """A property that yields to an assigned value, since engines keep attributes of their own on the metadata."""
    name = compute.__name__

    def read(owner: object) -> object:
        if name in vars(owner):
            return vars(owner)[name]
        return compute(owner)

    def assign(owner: object, value: object) -> None:
        vars(owner)[name] = value

    return property(read, assign, doc=compute.__doc__)


class BatchCounts:
    """The part of `AttentionMetadata` that counts the batch's real rows and tokens. Nothing need be prepared."""

    core: MetadataCore

    @unless_assigned
    def num_seqs(self) -> int:
        """The number of rows."""
        return len(self._seq_lens())

    @unless_assigned
    def num_tokens(self) -> int:
        """The new tokens in all rows. For cross attention these are the new keys."""
        seq_lens_kv = self.core.batch.seq_lens_kv
        if seq_lens_kv is not None:
            return int(as_ints(seq_lens_kv, "seq_lens_kv").sum())
        return int(self._seq_lens().sum())

    @unless_assigned
    def context_lens(self) -> torch.Tensor:
        """The new tokens of each of the first `num_contexts` rows, as an int32 tensor on the host."""
        return torch.from_numpy(self._context_lens().astype(np.int32))

    @unless_assigned
    def num_ctx_tokens(self) -> int:
        """The new tokens in the first `num_contexts` rows together."""
        return int(self._context_lens().sum())

    @unless_assigned
    def num_generations(self) -> int:
        """The number of rows that follow those counted by `num_contexts` and `num_queries`."""
        after_contexts = len(self._seq_lens()) - len(self._context_lens())
        return after_contexts - as_int(self.core.batch.num_queries or 0, "num_queries", 0, after_contexts)

    def _seq_lens(self) -> Ints:
        seq_lens = self.core.batch.seq_lens
        return as_ints([] if seq_lens is None else seq_lens, "seq_lens")

    def _context_lens(self) -> Ints:
        seq_lens = self._seq_lens()
        return seq_lens[: as_int(self.core.batch.num_contexts or 0, "num_contexts", 0, len(seq_lens))]
