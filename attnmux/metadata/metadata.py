"""`AttentionMetadata`, the public face of this package. It checks its arguments, and hands the work on."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, NoReturn, Self

import torch

from attnmux.arrays import IntsLike, as_int
from attnmux.errors import InvalidInputError, UnsupportedError
from attnmux.kvcache.ids import RequestId
from attnmux.kvcache.manager import KVCacheManager
from attnmux.limits import MAX_ROWS
from attnmux.metadata import explicit
from attnmux.metadata.batch import Batch, KVCacheParams
from attnmux.metadata.block import StepBlock
from attnmux.metadata.core import MetadataCore
from attnmux.metadata.handles import new_handle
from attnmux.metadata.params import PlanParams
from attnmux.metadata.shape import GraphShape
from attnmux.metadata.transaction import StepTransaction
from attnmux.parallel.mapping import Mapping

_FIXED_FIELDS = frozenset(
    ["max_num_requests", "max_num_tokens", "kv_cache_manager", "mapping", "is_cuda_graph", "workspace_buffer"]
)


def _batch_field(name: str) -> Any:
    """An attribute that stands for a field of the immutable batch."""

    def read(metadata: "AttentionMetadata") -> Any:
        return getattr(metadata.core.batch, name)

    def assign(metadata: "AttentionMetadata", value: object) -> None:
        metadata.core.assign(name, value)

    return property(read, assign, doc=f"The batch's `{name}`. After assigning it, call `prepare()`.")


class AttentionMetadata:
    """The description of one batch, shared by all the layers that run it. Every backend takes this one class.

    Either enter `step`, which manages the cache's pages, or assign the fields of a batch and call `prepare`. The fields
    are the arguments from `seq_lens` to `position_ids`. Apart from these and `cross`, the arguments are fixed.

    Args:
        max_num_requests: The most rows of graph metadata that is made from this one. Ordinary steps may have more.
        max_num_tokens: The same for tokens.
        kv_cache_manager: The cache. Without one, each row attends over its own tokens.
        seq_lens: Each row's new tokens.
        seq_lens_kv: Each row's new keys. Giving it selects cross attention.
        num_contexts: How many leading rows are prompts or chunks of them. STAR and MLA need it.
        num_queries: How many rows after those are questions about a Star context.
        request_ids: Each row's request in the cache.
        prompt_lens: The whole length of each row's context, for Star attention.
        kv_cache_params: Each row's cached tokens, and optionally the caller's own block tables.
        position_ids: Positions for RoPE in place of the tokens' indices, as `[tokens]`, or `[3, tokens]` for mRoPE.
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
        mapping: Mapping | None = None,
        cross: "AttentionMetadata | None" = None,
        is_cuda_graph: bool = False,
        workspace_buffer: torch.Tensor | None = None,
    ) -> None:
        _check_type("kv_cache_manager", kv_cache_manager, KVCacheManager)
        _check_type("mapping", mapping, Mapping)
        _check_type("workspace_buffer", workspace_buffer, torch.Tensor)
        if is_cuda_graph and kv_cache_manager is None:
            raise UnsupportedError("graph metadata needs a kv_cache_manager; without one, capture ordinary metadata")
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
        self.core = MetadataCore(kv_cache_manager, self.mapping, shape, workspace_buffer, new_handle(self))
        self.core.assigned = Batch(
            seq_lens, seq_lens_kv, num_contexts, num_queries, request_ids, prompt_lens, position_ids, kv_cache_params
        )

    def __setattr__(self, name: str, value: object) -> None:
        if name in _FIXED_FIELDS and name in vars(self):
            raise InvalidInputError(f"{name} is fixed when the metadata is built; build another")
        if name == "cross":
            _check_type("cross", value, AttentionMetadata)
        super().__setattr__(name, value)

    def __reduce__(self) -> NoReturn:
        raise UnsupportedError("metadata cannot be copied or pickled, as it owns device buffers; build another")

    @property
    def positions(self) -> torch.Tensor:
        """Each token's position, on the device; the first row of mRoPE's ids. The next step may overwrite it."""
        return self.core.latest_step().positions

    @property
    def last_token_indices(self) -> torch.Tensor:
        """The index of each row's last token, on the device. For an empty row it is that of the token before."""
        return self.core.latest_step().last_token_indices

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

    def prepare(self) -> None:
        """Reads the fields, uploads the step, and plans it for the layers in use. It neither allocates nor commits.

        Inside `step`, it loads that step again.

        Raises:
            InvalidInputError: A field is wrong or missing, a request lacks pages, or a graph is being captured.
                `forward` then raises until a later `prepare` succeeds.
        """
        explicit.prepare(self.core, self._cross_core())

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
            prompt_lens: The whole length of each row's context, for Star attention.
            position_ids: Positions for RoPE, as `[tokens]` or `[3, tokens]`.

        Returns:
            A context manager that gives this metadata. The errors below are raised on entering it.

        Raises:
            InvalidInputError: An argument is wrong, or the metadata or a request is already in a step.
            OutOfPagesError: The pool is too full. Nothing has changed.
        """
        batch = Batch(seq_lens, seq_lens_kv, num_contexts, num_queries, request_ids, prompt_lens, position_ids)
        return StepBlock(self, StepTransaction(self.core, self._cross_core()), batch)

    def create_cuda_graph_metadata(self, max_batch_size: int, max_draft_tokens: int = 0) -> Self:
        """Makes metadata whose buffers never move, so that a CUDA graph can capture the layers that use it.

        Args:
            max_batch_size: The most rows in a step. Smaller steps are padded.
            max_draft_tokens: Every row has this many tokens, and one more.

        Returns:
            Metadata on the same cache, prepared with padding alone. It has a `cross` if this one has.

        Raises:
            InvalidInputError: The shape exceeds `max_num_requests` or `max_num_tokens`.
            UnsupportedError: There is no cache.
        """
        shape = GraphShape.within(self.max_num_requests, self.max_num_tokens, max_batch_size, max_draft_tokens)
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
            graph.cross = self.cross.create_cuda_graph_metadata(max_batch_size, max_draft_tokens)
        graph.core.shape = shape
        graph.core.resources.workspace = self.core.resources.workspace
        explicit.prepare(graph.core, None)  # With no `seq_lens`, this loads padding.
        return graph

    def _cross_core(self) -> MetadataCore | None:
        """Metadata may name itself as `cross`, so that a model can always pass `metadata.cross` to such layers."""
        if self.cross is None or self.cross is self:
            return None
        return self.cross.core


def _check_type(name: str, value: object, kind: type) -> None:
    if value is not None and not isinstance(value, kind):
        raise InvalidInputError(f"{name} must be a {kind.__name__} or None, got {value!r:.80}")
