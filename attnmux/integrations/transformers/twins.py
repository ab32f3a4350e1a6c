"""Computing a prompt once when several admitted requests bring it in the same step."""

from collections.abc import Hashable

import numpy as np
import torch

from attnmux.arrays import Ints, indptr, ranges
from attnmux.device import upload
from attnmux.integrations.transformers.batches import TokenBatch, Wanted
from attnmux.integrations.transformers.model_cache import ModelCache
from attnmux.integrations.transformers.passes import StepOutput


class Twins:
    """Rows that have the same history and bring the same tokens. The first of each kind runs for the others.

    Attributes:
        distinct: The batch with only those first rows.
    """

    def __init__(self, batch: TokenBatch, leaders: Ints) -> None:
        self._batch = batch
        self._leaders = leaders  # For each row, the row that runs for it.
        running_rows, self._sources = np.unique(leaders, return_inverse=True)
        self.distinct = batch.take(running_rows)

    @classmethod
    def find(cls, cache: ModelCache, batch: TokenBatch) -> "Twins | None":
        """Gives None for a batch without twins."""
        long_rows = np.flatnonzero(batch.lens > 1)
        if len(long_rows) < 2 or not cache.config.enable_block_reuse:
            return None
        starts = indptr(batch.lens)
        leaders = np.arange(len(batch.ids))
        first_rows: dict[Hashable, int] = {}
        for row in long_rows.tolist():
            identity = cache.core.prompt_identity(batch.ids[row])
            if identity is not None:
                tokens = batch.tokens[starts[row] : starts[row + 1]].tobytes()
                leaders[row] = first_rows.setdefault((identity, tokens), row)
        if (leaders == np.arange(len(leaders))).all():
            return None
        cache.can_step(batch.ids, batch.lens)  # This refuses a swapped-out twin, which the step itself would not see.
        return cls(batch, leaders)

    def follow(self, cache: ModelCache) -> None:
        """After the distinct rows have run, lets the others share their pages."""
        followers = np.flatnonzero(self._leaders != np.arange(len(self._leaders)))
        rows = np.union1d(followers, self._leaders[followers])  # After a failed step, others may be unknown.
        ids = [self._batch.ids[row] for row in rows.tolist()]
        cache.core.join_twins(ids, rows.searchsorted(self._leaders[rows]))

    def spread(self, output: StepOutput, wanted: Wanted, device: torch.device) -> StepOutput:
        """Gives every row the results of the one that ran for it."""
        tokens = upload(ranges(indptr(self.distinct.lens)[self._sources], self._batch.lens), device)
        logits = output.logits[tokens if wanted.all_logits else upload(self._sources, device)]
        return StepOutput(logits, [states[tokens] for states in output.hidden_states])
