"""FlashInfer's kernel for the generation phase of multi-head latent attention (MLA), dense or on `key_indices`."""

import numpy as np
import torch

from attnmux.arrays import Ints, indptr
from attnmux.backends.flashinfer import indices, private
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
from attnmux.uploads import StagedArrays

_SCHEDULE_BYTES = 2**20  # nine arrays of 16,384 work items, and a few for each processor
_PARTIAL_RESULTS = 128  # for each processor: two tiles of 64
_TYPICAL_INDICES = 2048  # for each query. The work is balanced for so many, and is right for any number.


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
        self._schedule_work(step, indptr(segments.q_len), bounds, segments.k_len)

    def run(self, q: torch.Tensor, inputs: Inputs, out: torch.Tensor, lse: torch.Tensor | None) -> None:
        """Launches the kernel on the pool's one head, which holds a token's latent and then its rotary key."""
        self._launch(self._schedule, self._page_lists.pages, q, inputs, out, lse)

    def _schedule_work(self, step: Step, query_bounds: Ints, page_bounds: Ints, k_len: Ints) -> None:
        params = self.params
        if self._workspace is None:
            result_bytes = 4 * (params.v_head_dim + 2)
            self._workspace = step.resources.workspace.get(_PARTIAL_RESULTS * self._card.processors * result_bytes)
        self._plan_info = self._module.plan(
            self._workspace,
            self._schedule,
            self._staging,
            on_host(query_bounds),
            on_host(page_bounds),
            on_host(k_len),
            params.num_heads,
            params.v_head_dim,
            self._causal,
        )

    def _launch(
        self,
        schedule: torch.Tensor,
        pages: torch.Tensor,
        q: torch.Tensor,
        inputs: Inputs,
        out: torch.Tensor,
        lse: torch.Tensor | None,
    ) -> None:
        params = self.params
        pool = inputs.k_pool
        if self._by_token:
            pool = token_view(pool)
        pool = pool[:, :, 0]
        self._module.run(
            self._workspace,
            schedule,
            self._plan_info,
            q,
            inputs.q_pe,
            pool[..., : params.v_head_dim],
            pool[..., params.v_head_dim :],
            pages,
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


class IndexedLatentKernel(LatentKernel):
    """Gives each query its own keys, as pages of one token.

    The kernel has no mask, and the host never learns how many of a query's indices are visible. So each layer lists the
    visible ones on the device, and then fits a copy of the step's schedule to their numbers.
    """

    def __init__(self, params: PlanParams, device: torch.device) -> None:
        super().__init__(params, device)
        self._fitted_schedule = allocate(_SCHEDULE_BYTES, torch.uint8, device)
        self._staged_queries = StagedArrays()
        self._causal = False
        self._by_token = True

    def plan(self, group: Group, step: Step) -> None:
        """Lists the rows' pages, and has the module schedule each query as a segment of its own."""
        params = self.params
        segments = group.segments
        bounds = self._page_lists.bounds(segments, by_token=False)
        self._page_lists.stage(segments, step, False, bounds)

        owner = np.arange(segments.size).repeat(segments.q_len)
        token = group.token_list()
        k_start = segments.k_start[owner]
        k_len = segments.k_len[owner]
        if group.causal:
            position = segments.offset[owner] + token - segments.q_start[owner]
            k_len = np.clip(position + 1, 0, k_len)
        table_start = bounds[owner] - k_start // params.page_size
        on_device = self._staged_queries(step.uploads, token, table_start, k_start, k_start + k_len)
        self._queries = indices.Queries(*on_device)

        each_alone = np.arange(len(token) + 1)
        self._schedule_work(step, each_alone, each_alone, np.minimum(k_len, _TYPICAL_INDICES))
        self._fitted_schedule.copy_(self._schedule)
        self._layout = private.latent_layout(self._plan_info)

    def run(self, q: torch.Tensor, inputs: Inputs, out: torch.Tensor, lse: torch.Tensor | None) -> None:
        """Lists the layer's keys, fits the schedule to them, and launches the kernel."""
        if inputs.key_indices is None:
            raise AssertionError("a sparse plan is always given its choice of keys")
        slots, counts = indices.list_slots(inputs.key_indices, self._queries, self._page_lists.pages, self.params)
        indices.fit_schedule(self._fitted_schedule, self._schedule, self._layout, counts, width=slots.shape[1])
        self._launch(self._fitted_schedule, slots.view(-1), q, inputs, out, lse)
