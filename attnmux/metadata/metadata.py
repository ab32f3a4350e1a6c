"""`AttentionMetadata`, the public face of this package. It checks its arguments, and hands the work on."""

import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, NoReturn, Self

import torch

from attnmux.arrays import IntsLike, as_int, check_type
from attnmux.errors import InvalidInputError, UnsupportedError
from attnmux.kvcache.ids import RequestId
from attnmux.kvcache.manager import KVCacheManager
from attnmux.limits import MAX_ROWS
from attnmux.metadata import explicit
from attnmux.metadata.batch import Batch, KVCacheParams
from attnmux.metadata.bidirectional import SpansByRow
from attnmux.metadata.block import StepBlock
from attnmux.metadata.core import MetadataCore
from attnmux.metadata.counts import BatchCounts
from attnmux.metadata.handles import METADATA_HANDLES
from attnmux.metadata.params import PlanParams
from attnmux.metadata.shape import GraphShape
from attnmux.metadata.state_slots import StateSlots
from attnmux.metadata.transaction import StepTransaction
from attnmux.parallel.mapping import Mapping

_FIXED_FIELDS = frozenset(
    ["max_num_requests", "max_num_tokens", "kv_cache_manager", "mapping", "is_cuda_graph", "workspace_buffer"]
)
# TensorRT-LLM's metadata has these. Here they are ordinary attributes, so a port that counts on them gets a warning.
_BEAM_FIELDS = frozenset(["beam_width", "cache_indirection"])


def _batch_field(name: str) -> Any:
    """An attribute that stands for a field of the immutable batch."""

    def read(metadata: "AttentionMetadata") -> Any:
        return getattr(metadata.core.batch, name)

    def assign(metadata: "AttentionMetadata", value: object) -> None:
        metadata.core.assign(name, value)

    return property(read, assign, doc=f"The batch's `{name}`. After assigning it, call `prepare()`.")


class AttentionMetadata(BatchCounts):
    """The description of one batch, shared by all the layers that run it. Every backend takes this one class.

    Either enter `step`, which manages the cache's pages, or describe a batch to `prepare`. A batch's fields are the
    arguments from `seq_lens` to `bidirectional_spans`, and can be assigned too. Apart from these and `cross`, the
    arguments are fixed, except that metadata without a cache can be given one, as after an engine's warm-up pass.

    Args:
        max_num_requests: The most rows of graph metadata that is made from this one. Ordinary steps may have more.
        max_num_tokens: The same for tokens.
        kv_cache_manager: The cache. Without one, each row attends over its own tokens.
        seq_lens: Each row's new tokens.
        seq_lens_kv: Each row's new keys. Giving it selects cross attention.
        num_contexts: How many leading rows are prompts or chunks of them. STAR and MLA need it.
        num_queries: How many rows after those are questions about a Star context.
        request_ids: Each row's request in the cache.
        prompt_lens: The whole length of each row's context, for Star and for sparse attention.
        kv_cache_params: Each row's cached tokens, and optionally the caller's own block tables.
        position_ids: Positions for RoPE in place of the tokens' indices, as `[tokens]`, or `[3, tokens]` for mRoPE.
        bidirectional_spans: For each row, `(start, end)` ranges of positions whose tokens see each other both ways.
        mapping: This process's place among the ranks. The default is the cache's.
        cross: The metadata of the cross-attention layers, which is then stepped and prepared with this one.
        is_cuda_graph: Whether steps are padded to one shape. `create_cuda_graph_metadata` is the usual way to that.
        workspace_buffer: Scratch memory for the kernels. By default it is allocated, and grows, as needed.

    Raises:
        InvalidInputError: An argument has the wrong type or is out of range. The fields are checked by `prepare`.
        UnsupportedError: Graph metadata has no cache.
    """

    seq_lens: IntsLike | None = _batch_field("seq_lens")
    seq_lens_kv: IntsLike | None = _batch_field("seq_lens_kv")
    num_contexts: int | None = _batch_field("num_contexts")
    num_queries: int | None = _batch_field("num_queries")
    request_ids: Sequence[RequestId] | None = _batch_field("request_ids")
    prompt_lens: IntsLike | None = _batch_field("prompt_lens")
    kv_cache_params: KVCacheParams | None = _batch_field("kv_cache_params")
    position_ids: Any = _batch_field("position_ids")
    bidirectional_spans: SpansByRow | None = _batch_field("bidirectional_spans")

    def __init__(
        self,
        *,
        max_num_requests: int,
        max_num_tokens: int,
        kv_cache_manager: KVCacheManager | None = None,
        seq_lens: IntsLike | None = None,
        seq_lens_kv: IntsLike | None = None,
        num_contexts: int | None = None,
        num_queries: int | None = None,
        request_ids: Sequence[RequestId] | None = None,
        prompt_lens: IntsLike | None = None,
        kv_cache_params: KVCacheParams | None = None,
        position_ids: Any = None,
        bidirectional_spans: SpansByRow | None = None,
        mapping: Mapping | None = None,
        cross: "AttentionMetadata | None" = None,
        is_cuda_graph: bool = False,
        workspace_buffer: torch.Tensor | None = None,
    ) -> None:
        check_type(kv_cache_manager, "kv_cache_manager", KVCacheManager)
        check_type(mapping, "mapping", Mapping)
        check_type(workspace_buffer, "workspace_buffer", torch.Tensor)
        if is_cuda_graph and kv_cache_manager is None:
            raise UnsupportedError("graph metadata needs a kv_cache_manager; without one, capture ordinary metadata")
        self._given_mapping = mapping
        if mapping is None and kv_cache_manager is not None:
            mapping = kv_cache_manager.mapping
        self.max_num_requests = as_int(max_num_requests, "max_num_requests", 1, MAX_ROWS)
        self.max_num_tokens = as_int(max_num_tokens, "max_num_tokens", 1)
        self.kv_cache_manager = kv_cache_manager
        self.mapping = mapping or Mapping()
        self.cross = cross
        self.is_cuda_graph = bool(is_cuda_graph)
        self.workspace_buffer = workspace_buffer

        shape = GraphShape(self.max_num_requests, self.max_num_tokens) if is_cuda_graph else None
        self.core = MetadataCore(kv_cache_manager, self.mapping, shape, workspace_buffer, METADATA_HANDLES.new(self))
        self.core.assigned = Batch(
            seq_lens=seq_lens,
            seq_lens_kv=seq_lens_kv,
            num_contexts=num_contexts,
            num_queries=num_queries,
            request_ids=request_ids,
            prompt_lens=prompt_lens,
            position_ids=position_ids,
            kv_cache_params=kv_cache_params,
            bidirectional_spans=bidirectional_spans,
        )

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _FIXED_FIELDS and name in vars(self):
            if name == "kv_cache_manager" and value is self.kv_cache_manager:
                return
            if name == "kv_cache_manager" and self.kv_cache_manager is None:
                self._take_cache(value)
                return
            raise InvalidInputError(f"{name} is fixed when the metadata is built; build another")
        if name in _BEAM_FIELDS and value is not None and not (type(value) is int and value == 1):
            warnings.warn(f"attnmux ignores metadata.{name}: fork each beam, and use cache.reorder", stacklevel=2)
        if name == "cross":
            check_type(value, "cross", AttentionMetadata)
        super().__setattr__(name, value)

    def __reduce__(self) -> NoReturn:
        raise UnsupportedError("metadata cannot be copied or pickled, as it owns device buffers; build another")

    @property
    def positions(self) -> torch.Tensor:
        """Each token's position, on the device; the first row of mRoPE's ids. The next step may overwrite it.

        On graph metadata it keeps its size and its address from step to step, and padding has position 0.
        """
        return self.core.latest_step().arrays.positions

    @property
    def last_token_indices(self) -> torch.Tensor:
        """The index of each row's last token, on the device. For an empty row it is that of the token before.

        On graph metadata it has `max_num_requests` valid indices, and keeps its address from step to step.
        """
        return self.core.latest_step().arrays.last_token_indices

    @property
    def state_slots(self) -> StateSlots:
        """The slots of the cache's state buffers from which each row reads its recurrent state, and to which it writes.

        On graph metadata each has `max_num_requests` entries and keeps its address, and padding changes no state.

        Raises:
            InvalidInputError: The step was not loaded by `step`, the cache keeps no recurrent state, or a row's last
                step skipped the recurrent layers.
        """
        step = self.core.latest_step()
        if step.state is not None:
            step.state.ask()
        slots = step.arrays.state_slots
        if slots is None:
            raise InvalidInputError("state_slots needs step(), over a cache that was built with state_shapes")
        return slots

    @property
    def plan_counts(self) -> dict[PlanParams, int]:
        """How often each kind of layer call has been planned. A kind that falls out of use is dropped in time."""
        return self.core.plans.counts()

    def explain(self) -> str:
        """Says which kernels the latest step runs, and why.

        Returns:
            A few lines for each plan, meant for people to read.
        """
        return self.core.plans.explain(self.core.last)

    def prepare(
        self,
        seq_lens: IntsLike | None = None,
        *,
        kv_cache_params: KVCacheParams | None = None,
        request_ids: Sequence[RequestId] | None = None,
        seq_lens_kv: IntsLike | None = None,
        num_contexts: int | None = None,
        num_queries: int | None = None,
        prompt_lens: IntsLike | None = None,
        position_ids: Any = None,
        bidirectional_spans: SpansByRow | None = None,
    ) -> None:
        """Uploads a step, and plans it for the layers in use. It neither allocates nor commits.

        With `seq_lens`, the arguments are the whole batch and replace all the fields. Without arguments it reads the
        fields as they were assigned, and inside `step` it loads that step again.

        Args:
            seq_lens: Each row's new tokens.
            kv_cache_params: Each row's cached tokens, and optionally the caller's own block tables.
            request_ids: Each row's request, if the block tables are the manager's.
            seq_lens_kv: Each row's new keys. Giving it selects cross attention.
            num_contexts: How many leading rows are prompts or chunks of them.
            num_queries: How many rows after those are questions about a Star context.
            prompt_lens: The whole length of each row's context, for Star and for sparse attention.
            position_ids: Positions for RoPE, as `[tokens]` or `[3, tokens]`.
            bidirectional_spans: For each row, `(start, end)` ranges of positions whose tokens see each other.

        Raises:
            InvalidInputError: A field is wrong or missing, a request lacks pages, or a graph is being captured.
                `forward` then raises until a later `prepare` succeeds.
            UnsupportedError: This is graph metadata over a cache with recurrent state, which only `step` can advance.
        """
        batch = Batch(
            seq_lens=seq_lens,
            seq_lens_kv=seq_lens_kv,
            num_contexts=num_contexts,
            num_queries=num_queries,
            request_ids=request_ids,
            prompt_lens=prompt_lens,
            position_ids=position_ids,
            kv_cache_params=kv_cache_params,
            bidirectional_spans=bidirectional_spans,
        )
        if seq_lens is not None:
            self.core.assign_all(batch)
        elif any(field is not None for field in batch):
            raise InvalidInputError("prepare() takes the whole batch or no argument, but seq_lens is missing")
        explicit.prepare(self.core, cross_core(self))

    def step(
        self,
        request_ids: Sequence[RequestId] | None,
        seq_lens: IntsLike,
        *,
        seq_lens_kv: IntsLike | None = None,
        num_contexts: int | None = None,
        num_queries: int | None = None,
        prompt_lens: IntsLike | None = None,
        position_ids: Any = None,
        bidirectional_spans: SpansByRow | None = None,
    ) -> AbstractContextManager[Self]:
        """Runs one batch in a `with` block: creates the new requests, takes pages for the tokens, and prepares.

        The tokens are committed when the block ends, and rolled back if it raises. After an interrupt at any point,
        the step has happened or it has not. Its pages enter the prefix cache only if every layer has written them.

        Args:
            request_ids: Each row's request. It may be None if there is no cache.
            seq_lens: Each row's new tokens.
            seq_lens_kv: Each row's new cross-attention keys. With `cross`, or a CROSS cache, the default is none.
            num_contexts: How many leading rows are prompts or chunks of them.
            num_queries: How many rows after those are questions about a Star context.
            prompt_lens: The whole length of each row's context, for Star and for sparse attention.
            position_ids: Positions for RoPE, as `[tokens]` or `[3, tokens]`.
            bidirectional_spans: For each row, `(start, end)` ranges of its request's positions whose tokens see each
                other in both directions. Those outside the step are ignored, and the others must be fed whole.

        Returns:
            A context manager that gives this metadata. The errors below are raised on entering it.

        Raises:
            InvalidInputError: An argument is wrong, or the metadata or a request is already in a step.
            OutOfPagesError: The pool is too full. Nothing has changed.
        """
        batch = Batch(
            seq_lens=seq_lens,
            seq_lens_kv=seq_lens_kv,
            num_contexts=num_contexts,
            num_queries=num_queries,
            request_ids=request_ids,
            prompt_lens=prompt_lens,
            position_ids=position_ids,
            bidirectional_spans=bidirectional_spans,
        )
        return StepBlock(self, StepTransaction(self.core, cross_core(self)), batch)

    def create_cuda_graph_metadata(
        self, max_batch_size: int, max_draft_tokens: int = 0, *, max_num_tokens: int | None = None
    ) -> Self:
        """Makes metadata whose buffers never move, so that a CUDA graph can capture the layers that use it.

        Args:
            max_batch_size: The most rows in a step. Smaller steps are padded.
            max_draft_tokens: Every row has this many tokens, and one more.
            max_num_tokens: Sizes the graph by tokens instead. It then takes any batch of up to so many, with prompts,
                chunks, drafts and decode rows together, and pads it to this number.

        Returns:
            Metadata on the same cache, prepared with padding alone. It has a `cross` if this one has.

        Raises:
            InvalidInputError: The shape exceeds `max_num_requests` or `max_num_tokens`.
            UnsupportedError: There is no cache, or a graph that is sized by tokens would run Star across ranks.
        """
        shape = self._graph_shape(max_batch_size, max_draft_tokens, max_num_tokens)
        graph = type(self)(
            max_num_requests=shape.num_rows,
            max_num_tokens=shape.max_tokens,
            kv_cache_manager=self.kv_cache_manager,
            mapping=self.mapping,
            is_cuda_graph=True,
        )
        if self.cross is self:
            graph.cross = graph
        elif self.cross is not None:
            graph.cross = self.cross.create_cuda_graph_metadata(
                max_batch_size, max_draft_tokens, max_num_tokens=max_num_tokens
            )
        graph.core.shape = shape
        if shape.any_batch:
            graph.core.resources.log.graph_rows = shape.num_rows
        graph.core.resources.workspace = self.core.resources.workspace
        explicit.prepare(graph.core, None)  # With no `seq_lens`, this loads padding.
        return graph

    def _graph_shape(self, max_batch_size: int, max_draft_tokens: int, max_num_tokens: int | None) -> GraphShape:
        if max_num_tokens is None:
            return GraphShape.by_rows(self.max_num_requests, self.max_num_tokens, max_batch_size, max_draft_tokens)
        if as_int(max_draft_tokens, "max_draft_tokens"):
            raise InvalidInputError("with max_num_tokens a graph takes rows of any length; leave out max_draft_tokens")
        if self.mapping.star and (self.mapping.cp_size > 1 or self.mapping.cp_group is not None):
            raise UnsupportedError(
                "under Star a graph cannot be sized by tokens across ranks, whose exchange follows the batch"
            )
        return GraphShape.by_tokens(self.max_num_requests, self.max_num_tokens, max_batch_size, max_num_tokens)

    def _take_cache(self, manager: KVCacheManager) -> None:
        """Starts afresh over a cache, with the same fields. The plans so far were for steps without one."""
        check_type(manager, "kv_cache_manager", KVCacheManager)
        if self.core.is_stepping():
            raise InvalidInputError("kv_cache_manager cannot be assigned inside step()")
        mapping = self._given_mapping or manager.mapping or Mapping()
        core = MetadataCore(manager, mapping, None, self.workspace_buffer, self.core.handle)
        core.assigned = self.core.assigned
        self.core.resources.streams.enter_to_plan()  # Queued work may still read the buffers that go.
        vars(self).update(kv_cache_manager=manager, mapping=mapping, core=core)


def cross_core(metadata: AttentionMetadata) -> MetadataCore | None:
    """Metadata may name itself as `cross`, so that a model can always pass `metadata.cross` to such layers."""
    if metadata.cross is None or metadata.cross is metadata:
        return None
    return metadata.cross.core
