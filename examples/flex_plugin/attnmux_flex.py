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
        owner = np.arange(segments.size).repeat(segments.q_len)  # Each query's segment.
        within_segment = np.arange(len(owner)) - np.searchsorted(owner, owner)
        start = self.keys.bounds[owner]
        end = self.keys.bounds[owner + 1]
        position = start + segments.offset[owner] + within_segment
        if group.causal:
            end = np.minimum(end, position + 1)
        if group.window:
            start = np.maximum(start, position - group.window + 1)
            end = np.minimum(end, position + group.window)
        self.start = upload(start, self.device)
        self.end = upload(end, self.device)

    def run(self, q: Tensor, inputs: Inputs, out: Tensor, lse: Tensor | None) -> None:
        """Attends over all the joined keys, and hides those outside each query's range."""
        k, v = self.keys.read(inputs, torch.float32)
        if not len(k):  # A step of graph metadata may hold nothing but padding.
            k = k.new_zeros(1, *k.shape[1:])
            v = v.new_zeros(1, *v.shape[1:])
        start = self.start
        end = self.end
        cap = self.params.soft_cap

        def modify(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            if cap:
                score = cap * torch.tanh(score / cap)
            return torch.where((start[query] <= key) & (key < end[query]), score, -torch.inf)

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
    features = frozenset(["window", "soft cap", "FP8 cache", "INT8 cache"])  # Whatever it leaves out is refused.
