"""torch's FlexAttention as an attnmux backend. RoPE, caching, chunks, sinks and Star come from the base class.

To stay short it runs FlexAttention unfused, on all of a group's queries and keys at once. A fast version would
compile it and give it a block mask.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, flex_attention

from attnmux.plugin import AttentionBackend, Group, Inputs, Kernel, Keys, PlanParams, Step, upload


class FlexKernel(Kernel):
    def __init__(self, params: PlanParams, device: torch.device) -> None:
        super().__init__(params, device)
        self.keys = Keys(params, device)

    def plan(self, group: Group, step: Step) -> None:
        """Works out, for each query, the range of the joined keys that it sees."""
        segments = group.segments
        self.keys.plan(segments, step)
        owner = np.arange(segments.size).repeat(segments.q_len)
        low, high = self.keys.bounds[owner], self.keys.bounds[owner + 1]
        position = low + segments.offset[owner] + np.arange(len(owner)) - np.searchsorted(owner, owner)
        if group.causal:
            high = np.minimum(high, position + 1)
        if group.window:
            low, high = np.maximum(low, position - group.window + 1), np.minimum(high, position + group.window)
        self.low, self.high = upload(low, self.device), upload(high, self.device)

    def run(self, q: Tensor, inputs: Inputs, out: Tensor, lse: Tensor | None) -> None:
        k, v = self.keys.read(inputs, torch.float32)
        if not len(k):  # only padding, in a step of graph metadata
            k, v = k.new_zeros(1, *k.shape[1:]), v.new_zeros(1, *v.shape[1:])
        low, high, cap = self.low, self.high, self.params.soft_cap

        def modify(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            score = cap * torch.tanh(score / cap) if cap else score
            return torch.where((low[query] <= key) & (key < high[query]), score, -torch.inf)

        heads_first = (x.transpose(0, 1)[None] for x in (q.float(), k, v))
        result, extra = flex_attention(
            *heads_first, modify, scale=self.params.scale, enable_gqa=True, return_aux=AuxRequest(lse=True)
        )
        out.copy_(result[0].transpose(0, 1))
        if lse is not None:
            lse.copy_(extra.lse[0].T)


class FlexAttention(AttentionBackend):
    name = "FLEX"
    kernel = FlexKernel
    features = frozenset(["window", "soft cap", "FP8 cache", "INT8 cache"])  # whatever it leaves out is refused
