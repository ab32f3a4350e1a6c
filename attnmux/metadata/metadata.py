"""The description of one batch, shared by all the layers that run it."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NoReturn, Self

import numpy as np
import torch

from attnmux.arrays import Ints, IntsLike, as_int, as_ints
from attnmux.device import is_capturing
from attnmux.errors import InvalidInputError, UnsupportedError
from attnmux.kvcache.config import CacheType
from attnmux.kvcache.ledger import RequestId
from attnmux.kvcache.manager import KVCacheManager
from attnmux.limits import MAX_ROWS, MAX_STEP_TOKENS
from attnmux.metadata.bookkeeping import check_cross_requests, commit, context_lens
from attnmux.metadata.core import MetadataCore
from attnmux.metadata.handles import BY_HANDLE as BY_HANDLE
from attnmux.metadata.handles import new_handle
from attnmux.metadata.params import PlanParams
from attnmux.metadata.rows import KVCacheParams, Rows
from attnmux.metadata.step import Step, check_same_batch
from attnmux.metadata.tables import GivenTables, ManagedTables
from attnmux.parallel.mapping import Mapping

_STEP_FIELDS = frozenset(
    [
        "seq_lens",
        "seq_lens_kv",
        "num_contexts",
        "num_queries",
        "request_ids",
        "prompt_lens",
        "kv_cache_params",
        "position_ids",
    ]
)
_FIXED_FIELDS = frozenset(
    ["max_num_requests", "max_num_tokens", "kv_cache_manager", "mapping", "is_cuda_graph", "workspace_buffer"]
)


class AttentionMetadata:
    """Use `step`; or assign the fields of a batch and call `prepare`. Every backend takes this one class."""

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
        for name, value, kind in (
            ("kv_cache_manager", kv_cache_manager, KVCacheManager),
            ("mapping", mapping, Mapping),
            ("cross", cross, AttentionMetadata),
            ("workspace_buffer", workspace_buffer, torch.Tensor),
        ):
            if value is not None and not isinstance(value, kind):
                raise InvalidInputError(f"{name} must be a {kind.__name__} or None, got {value!r:.80}")
        if is_cuda_graph and kv_cache_manager is None:
            raise UnsupportedError("graph metadata needs a kv_cache_manager; without one, capture ordinary metadata")
        self.max_num_requests = as_int(max_num_requests, "max_num_requests", 1, MAX_ROWS)
        self.max_num_tokens = as_int(max_num_tokens, "max_num_tokens", 1)
        self.kv_cache_manager = kv_cache_manager
        self.mapping = mapping or (kv_cache_manager and kv_cache_manager.mapping) or Mapping()
        self.cross, self.is_cuda_graph, self.workspace_buffer = cross, bool(is_cuda_graph), workspace_buffer
        self.seq_lens, self.seq_lens_kv, self.prompt_lens = seq_lens, seq_lens_kv, prompt_lens
        self.num_contexts, self.num_queries, self.request_ids = num_contexts, num_queries, request_ids
        self.kv_cache_params, self.position_ids = kv_cache_params, position_ids
        self.core = MetadataCore(kv_cache_manager, workspace_buffer, self.is_cuda_graph, new_handle(self))
        self._stepping = False
        self._tokens_per_row: int | None = None
        self._handle = self.core.handle
        if kv_cache_manager and not is_cuda_graph:  # a graph must keep the memory that a replay would write to
            kv_cache_manager._storage.borrowers.add(self)

    def __setattr__(self, name: str, value: Any) -> None:
        fields = self.__dict__
        if name in _STEP_FIELDS and name in fields:
            if self._stepping:
                raise InvalidInputError(f"{name} cannot be assigned inside step()")
            self.core.invalidate(f"{name} was assigned; call prepare() again")
        elif name in _FIXED_FIELDS and name in fields:
            raise InvalidInputError(f"{name} is fixed when the metadata is built; build another")
        fields[name] = value

    def __reduce__(self) -> NoReturn:
        raise UnsupportedError("metadata cannot be copied or pickled, as it owns device buffers; build another")

    @property
    def positions(self) -> torch.Tensor:
        """Each token's position, on the device; the first row of mRoPE's ids. The next step may overwrite it."""
        return self._latest().positions

    @property
    def last_token_indices(self) -> torch.Tensor:
        """The index of each row's last token, on the device; for an empty row, of the token before it."""
        return self._latest().last_token_indices

    @property
    def plan_counts(self) -> dict[PlanParams, int]:
        return self.core.plans.counts()

    def explain(self) -> str:
        """Which kernels the latest step runs, and why."""
        return self.core.plans.explain(self.core.last)

    def prepare(self) -> None:
        """Reads the fields, uploads the step and re-plans the known layers. It never allocates pages or commits."""
        cross = None if self.cross is self else self.cross
        if self._stepping:
            step = self._latest()
            self._load(step.rows, step.tables, step.position_ids)
            if cross is not None:
                cross.prepare()
            return
        try:
            self.core.start_log()
            self._prepare_fields()
            if cross is not None:
                cross.prepare()
                check_same_batch(cross._latest(), self._latest())
        except BaseException:
            for each in filter(None, (self, cross)):
                each._abandon("the last prepare() failed")
            raise

    @contextmanager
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
    ) -> Iterator[Self]:
        """Reserves pages and prepares. The tokens are committed when the block ends, or rolled back if it raises."""
        if self._stepping:
            raise InvalidInputError("this metadata is already inside step(); use another for an overlapping batch")
        manager, cross_step = self.kv_cache_manager, self._cross_step(request_ids, seq_lens, seq_lens_kv, num_contexts)
        new_keys = seq_lens_kv
        if self.cross is not None and self.cross is not self:
            seq_lens_kv = None
        elif seq_lens_kv is None and manager and manager.cache_type == CacheType.CROSS:
            seq_lens_kv = _zeros_like(seq_lens)
        reservation, assigned = None, {name: self.__dict__[name] for name in _STEP_FIELDS}
        try:
            self.core.start_log()
            rows = Rows(seq_lens, seq_lens_kv, num_contexts, num_queries)
            if manager is None:
                self._place(rows, np.zeros(rows.count, np.int64), prompt_lens, None)
                tables = None
            else:
                ids, held = self._find(manager, request_ids, rows, known=False)
                self._place(rows, manager._ledger.tokens[held], prompt_lens, held)
                if self.cross is not None and (encoded := self.cross.kv_cache_manager) not in (None, manager):
                    check_cross_requests(encoded, ids, rows.cached, new_keys)
                reservation = manager._reserve(ids, held, rows.totals[: len(ids)], rows.slots[: len(ids)])
                tables = ManagedTables(manager, ids, reservation.rows, rows.count)
            self.__dict__.update(
                request_ids=request_ids,
                seq_lens=seq_lens,
                seq_lens_kv=seq_lens_kv,
                num_contexts=num_contexts,
                num_queries=num_queries,
                prompt_lens=prompt_lens,
                position_ids=position_ids,
                kv_cache_params=KVCacheParams(manager is not None, rows.cached[: rows.num_real]),
                _stepping=True,
            )
            self._load(rows, tables, position_ids)
            with cross_step:
                yield self
        except BaseException:
            if reservation is not None and manager is not None and not manager._ledger.closed:
                reservation.rollback()
            self._abandon("the last step failed")
            raise
        finally:
            self.__dict__.update(assigned)  # or a later prepare() would inherit this step's arguments
        self._stepping = False
        self.core.invalidate("its step has ended; enter step() again")
        if reservation is not None and manager is not None and not manager._ledger.closed:
            # A graph's replay runs no Python, so it has run whatever is planned.
            planned = (plan.params for plan in self.core.plans.entries() if plan.params)
            commit(manager, reservation, rows, self._latest().run_with.values() or planned, self.mapping)

    def create_cuda_graph_metadata(self, max_batch_size: int, max_draft_tokens: int = 0) -> Self:
        """Metadata for steps of up to so many rows of `1 + max_draft_tokens` tokens, prepared with padding only."""
        count = as_int(max_batch_size, "max_batch_size", 1, self.max_num_requests)
        tokens_per_row = 1 + as_int(max_draft_tokens, "max_draft_tokens", 0, MAX_STEP_TOKENS // count - 1)
        if count * tokens_per_row > self.max_num_tokens:
            raise InvalidInputError(
                f"{count} rows of {tokens_per_row} tokens exceed max_num_tokens={self.max_num_tokens}"
            )
        graph = type(self)(
            max_num_requests=count,
            max_num_tokens=count * tokens_per_row,
            kv_cache_manager=self.kv_cache_manager,
            mapping=self.mapping,
            is_cuda_graph=True,
        )
        if self.cross is not None:
            graph.cross = (
                graph if self.cross is self else self.cross.create_cuda_graph_metadata(count, max_draft_tokens)
            )
        graph._tokens_per_row, graph.core.resources.workspace = tokens_per_row, self.core.resources.workspace
        graph._load_padding()
        return graph

    # Older names for what `core` has.

    def _current(self, device: torch.device) -> Step:
        return self.core.current_step(device)

    @property
    def _plans(self) -> Any:
        return self.core.plans

    @property
    def _bindings(self) -> dict[Hashable, Any]:
        return self.core.bindings

    @property
    def _token_checksum(self) -> int:
        return self.core.token_checksum

    @_token_checksum.setter
    def _token_checksum(self, value: int) -> None:
        self.core.token_checksum = value

    def _drop_pools(self) -> None:
        self.core.bindings.clear()

    def _latest(self) -> Step:
        return self.core.latest_step()

    def _prepare_fields(self) -> None:
        manager, params = self.kv_cache_manager, self.kv_cache_params
        if not isinstance(params, KVCacheParams | None):
            raise InvalidInputError(f"kv_cache_params must be a KVCacheParams, got {params!r:.80}")
        if self.seq_lens is None:
            if not self.is_cuda_graph:
                raise InvalidInputError("prepare() needs seq_lens")
            return self._load_padding()
        rows = Rows(self.seq_lens, self.seq_lens_kv, self.num_contexts, self.num_queries)
        cached = params and params.num_cached_tokens_per_seq
        if manager is None or (params and not params.use_cache):
            if self.is_cuda_graph or (cached is not None and as_ints(cached, "num_cached_tokens_per_seq").any()):
                raise InvalidInputError("cached tokens and graph metadata need a kv_cache_manager and use_cache=True")
            self._place(rows, np.zeros(rows.count, np.int64), self.prompt_lens, None, cached=False)
            self._load(rows, None, self.position_ids)
            return None
        if params is None or cached is None:
            raise InvalidInputError("prepare() needs kv_cache_params=KVCacheParams(True, num_cached_tokens_per_seq)")
        cached = as_ints(cached, "num_cached_tokens_per_seq", rows.count)
        tables: ManagedTables | GivenTables
        if params.block_ids_per_seq is None:
            ids, held = self._find(manager, self.request_ids, rows, known=True)
            self._place(rows, cached, self.prompt_lens, None)
            tables = ManagedTables(manager, ids, held, rows.count)
            tables.check_explicit(rows)
        else:
            manager._ledger.check_open()
            self._place(rows, cached, self.prompt_lens, None)
            tables = GivenTables(manager, params.block_ids_per_seq, rows)
        self._load(rows, tables, self.position_ids)
        return None

    def _find(self, manager: KVCacheManager, request_ids: Any, rows: Rows, known: bool) -> tuple[list[RequestId], Ints]:
        ids, held = manager._ledger.find(request_ids, known=known)
        if len(ids) != rows.count:
            raise InvalidInputError(f"request_ids has {len(ids)} entries, expected {rows.count} like seq_lens")
        if rows.count > manager.max_batch_size:
            raise InvalidInputError(f"a step of {rows.count} rows exceeds max_batch_size={manager.max_batch_size}")
        return ids, held

    def _place(self, rows: Rows, before: Ints, prompt_lens: Any, held: Ints | None, cached: bool = True) -> None:
        """Completes the rows. `held` has their rows in the manager, if it keeps their lengths."""
        manager = self.kv_cache_manager if cached else None
        if manager and rows.cross != (manager.cache_type == CacheType.CROSS):
            raise InvalidInputError(
                f"seq_lens_kv selects cross attention and goes with a CROSS cache; got a {manager.cache_type.name} "
                f"cache {'with' if rows.cross else 'without'} it"
            )
        if self.is_cuda_graph:
            self._check_fits_graph(rows)
        rows.place(before)
        lens = None if prompt_lens is None else as_ints(prompt_lens, "prompt_lens", rows.count)
        if self.mapping.cp_size > 1 and not rows.cross:
            if manager is None:
                raise InvalidInputError("a context that is split across ranks needs a kv_cache_manager")
            rows.split_across_ranks(context_lens(manager, held, rows, lens), self.mapping, manager.tokens_per_block)
        elif manager and held is not None:
            manager._check_unsplit(held)
        if self.mapping.cp_config and not self.is_cuda_graph:
            rows.prompt_lens = lens
        if self._tokens_per_row:
            rows.pad(self.max_num_requests, self._tokens_per_row)

    def _check_fits_graph(self, rows: Rows) -> None:
        each = self._tokens_per_row or (max(int(rows.q_lens[0]), 1) if rows.count else 1)
        if rows.count > self.max_num_requests or each * self.max_num_requests > self.max_num_tokens:
            raise InvalidInputError(
                f"this graph takes {self.max_num_requests} rows and {self.max_num_tokens} tokens, "
                f"got {rows.count} rows of {each}"
            )
        if not (rows.single and each == 1) and (rows.q_lens != each).any():
            raise InvalidInputError(
                f"this graph takes seq_lens of {each} in every row, got {rows.q_lens.tolist()!r:.80}"
            )
        if rows.num_contexts or (rows.cross and rows.kv_starts[-1]):
            raise InvalidInputError("a graph takes neither context rows nor new cross-attention keys")
        self._tokens_per_row, rows.num_contexts = each, 0

    def _load(self, rows: Rows, tables: ManagedTables | GivenTables | None, position_ids: Any) -> Step:
        return self.core.load(rows, tables, position_ids)

    def _load_padding(self) -> None:
        if (manager := self.kv_cache_manager) is not None:
            manager._ledger.check_open()
            rows = Rows([], [] if manager.cache_type == CacheType.CROSS else None, 0, None)
            self._place(rows, rows.q_lens, None, rows.q_lens)
            self._load(rows, ManagedTables(manager, [], rows.q_lens[:0], rows.count), None)

    def _abandon(self, problem: str) -> None:
        manager = self.kv_cache_manager
        self._stepping = False
        self.core.invalidate(problem)
        if self._tokens_per_row and manager and not manager._ledger.closed and not is_capturing(manager.device):
            self._load_padding()  # so that a replay cannot write to pages that were handed back
        else:
            self.core.last = None

    def _cross_step(self, ids: Any, lens: Any, kv_lens: Any, num_contexts: int | None) -> AbstractContextManager[Any]:
        if self.cross is None or self.cross is self:
            return nullcontext()
        return self.cross.step(
            ids, lens, seq_lens_kv=_zeros_like(lens) if kv_lens is None else kv_lens, num_contexts=num_contexts
        )


def _zeros_like(seq_lens: Any) -> Ints:
    return np.zeros_like(as_ints(seq_lens, "seq_lens"))
