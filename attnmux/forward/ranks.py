"""Merging a layer's result with those of the other ranks that share its contexts."""

import torch

from attnmux.configs.layer import AttentionInputType
from attnmux.metadata.plans import Planned
from attnmux.metadata.step import Step
from attnmux.ops.merge import merge_stacked
from attnmux.parallel.exchange import Exchange
from attnmux.parallel.mapping import Mapping

_MOST_GATHERED_TOKENS = 256  # Beyond this a prefill's exchange is bound by its bytes, and not by its latency.


class RankMerge(Planned):
    """The exchange of one step, for all the layers whose calls bring the same rows.

    Attributes:
        num_tokens: How many tokens need the other ranks' keys. Under Star they are the query and generation rows,
            which come last. Under exact context parallelism they are all of them.
    """

    def __init__(self, mapping: Mapping, input_type: AttentionInputType, device: torch.device, graph: bool) -> None:
        super().__init__()
        self.num_tokens = 0
        self._input_type = input_type
        self._mapping = mapping
        self._reduces = False
        self._exchange = Exchange(mapping, device, graph)

    def update(self, step: Step) -> None:
        self._exchange.check_earlier_steps()
        rows = step.rows
        first_row, last_row = step.row_range(self._input_type)
        first_query_row = first_row
        if not self._mapping.is_exact:
            first_query_row = min(max(rows.num_contexts or 0, first_row), last_row)
        self.num_tokens = int(rows.q_starts[last_row] - rows.q_starts[first_query_row])
        if not self.num_tokens:
            return
        self._reduces = rows.stripes is not None and not rows.single and self.num_tokens > _MOST_GATHERED_TOKENS
        lengths = [rows.q_lens, rows.cached]
        if rows.shard:
            lengths.append(rows.shard.context_lens)
        self._exchange.begin_step([each[first_query_row:last_row] for each in lengths])

    def merge(self, out: torch.Tensor, lse: torch.Tensor, tag: int, batch_invariant: bool) -> None:
        """Replaces this rank's results by those over all keys. `tag` is whatever else the ranks must agree on."""
        out = out[-self.num_tokens :]
        lse = lse[-self.num_tokens :]
        # An all-reduce adds the ranks in an order that depends on the batch.
        if self._reduces and not batch_invariant:
            self._exchange.reduce(out, lse, tag)
            return
        gathered = self._exchange.gather(out, lse, tag)
        merged_out, merged_lse = merge_stacked(gathered.outs, gathered.lses)
        out.copy_(merged_out)
        lse.copy_(merged_lse)
