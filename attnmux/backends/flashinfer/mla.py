"""FlashInfer's MLA kernel, for the generation phase."""

import torch

from attnmux.arrays import indptr
from attnmux.backends.flashinfer import private
from attnmux.backends.flashinfer.wrappers import on_host, starts_in_mid_page
from attnmux.device import allocate
from attnmux.forward.costs import card_of
from attnmux.forward.kernel import Inputs, Kernel, PageLists
from attnmux.forward.segments import Group
from attnmux.kvcache.storage import token_view
from attnmux.metadata.params import PlanParams
from attnmux.metadata.step import Step

_SCHEDULE_BYTES = 2**20  # nine arrays of 16,384 work items, and a few for each processor


class LatentKernel(Kernel):
    def __init__(self, params: PlanParams, device: torch.device) -> None:
        super().__init__(params, device)
        self._card = card_of(device)
        name = "fa3" if self._card.hopper else "fa2"
        private.announce_compilation(name, params, window=False)
        self._module = private.latent_module(name, params)
        self._lists = PageLists(params, device)
        self._schedule = allocate(_SCHEDULE_BYTES, torch.uint8, device)
        # The module insists on pinned memory, though it uploads a fresh copy.
        self._staging = torch.empty(_SCHEDULE_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)
        self._scratch: torch.Tensor | None = None

    def plan(self, group: Group, step: Step) -> None:
        params, segments = self.params, group.segments
        self._causal, self._by_token = group.causal, starts_in_mid_page(segments, params)
        bounds = self._lists.bounds(segments, self._by_token)
        self._lists.fill(segments, step, self._by_token, bounds)
        if self._scratch is None:  # two partial tiles of 64 rows for each processor
            self._scratch = step.resources.workspace.get(128 * self._card.processors * 4 * (params.v_head_dim + 2))
        lengths = map(on_host, (indptr(segments.q_len), bounds, segments.k_len))
        self._info = self._module.plan(
            self._scratch, self._schedule, self._staging, *lengths, params.num_heads, params.v_head_dim, group.causal
        )

    def run(self, q: torch.Tensor, inputs: Inputs, out: torch.Tensor, lse: torch.Tensor | None) -> None:
        params, pool = self.params, (token_view(inputs.k_pool) if self._by_token else inputs.k_pool)[:, :, 0]
        self._module.run(
            *(self._scratch, self._schedule, self._info, q, inputs.q_pe),
            *(pool[..., : params.v_head_dim], pool[..., params.v_head_dim :], self._lists.pages, out, lse),
            *(int(self._causal), params.num_heads, pool.shape[1], params.scale),
            *(False, inputs.k_scale, inputs.k_scale, None),  # a base-2 log-sum-exp; the scales of the two parts
        )
