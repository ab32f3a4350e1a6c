"""FlashInfer's kernel for the generation phase of multi-head latent attention (MLA)."""

import torch

from attnmux.arrays import indptr
from attnmux.backends.flashinfer import private
from attnmux.backends.flashinfer.kernels import starts_in_mid_page
from attnmux.backends.flashinfer.planner import on_host
from attnmux.device import allocate
from attnmux.forward.kernel import Inputs, Kernel
from attnmux.forward.keys import PageLists
from attnmux.forward.segments import Group
from attnmux.kvcache.storage import token_view
from attnmux.metadata.params import PlanParams
from attnmux.metadata.step import Step
from attnmux.routing.card import card_of

_SCHEDULE_BYTES = 2**20  # nine arrays of 16,384 work items, and a few for each processor
_PARTIAL_RESULTS = 128  # for each processor: two tiles of 64


class LatentKernel(Kernel):
    """Calls the MLA kernel's compiled module directly."""

    def __init__(self, params: PlanParams, device: torch.device) -> None:
        super().__init__(params, device)
        self._card = card_of(device)
        name = "fa3" if self._card.hopper else "fa2"
        private.announce_compilation(name, params, window=False)
        self._module = private.latent_module(name, params)
        self._page_lists = PageLists(params, device)
        self._schedule = allocate(_SCHEDULE_BYTES, torch.uint8, device)
        # The module insists on pinned memory, though it uploads a fresh copy.
        self._staging = torch.empty(_SCHEDULE_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)
        self._workspace: torch.Tensor | None = None

    def plan(self, group: Group, step: Step) -> None:
        """Lists the pages, and has the module schedule the work."""
        params = self.params
        segments = group.segments
        self._causal = group.causal
        self._by_token = starts_in_mid_page(segments, params)
        bounds = self._page_lists.bounds(segments, self._by_token)
        self._page_lists.stage(segments, step, self._by_token, bounds)
        if self._workspace is None:
            result_bytes = 4 * (params.v_head_dim + 2)
            self._workspace = step.resources.workspace.get(_PARTIAL_RESULTS * self._card.processors * result_bytes)
        self._plan_info = self._module.plan(
            self._workspace,
            self._schedule,
            self._staging,
            on_host(indptr(segments.q_len)),
            on_host(bounds),
            on_host(segments.k_len),
            params.num_heads,
            params.v_head_dim,
            group.causal,
        )

    def run(self, q: torch.Tensor, inputs: Inputs, out: torch.Tensor, lse: torch.Tensor | None) -> None:
        """Launches the kernel on the pool's one head, which holds a token's latent and then its rotary key."""
        params = self.params
        pool = inputs.k_pool
        if self._by_token:
            pool = token_view(pool)
        pool = pool[:, :, 0]
        self._module.run(
            self._workspace,
            self._schedule,
            self._plan_info,
            q,
            inputs.q_pe,
            pool[..., : params.v_head_dim],
            pool[..., params.v_head_dim :],
            self._page_lists.pages,
            out,
            lse,
            int(self._causal),  # the mask mode
            params.num_heads,
            pool.shape[1],  # the page size
            params.scale,
            False,  # The log-sum-exp stays in base 2.
            inputs.k_scale,  # of the latents
            inputs.k_scale,  # of the rotary keys
            None,
        )
