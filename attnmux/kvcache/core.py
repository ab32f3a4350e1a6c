"""The one way into the cache for the rest of attnmux: `manager.core`. It is not part of the public API."""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary, proxy

from attnmux.arrays import Ints
from attnmux.kvcache.ledger import RequestId, Requests
from attnmux.kvcache.transaction import Transaction
from attnmux.kvcache.views import LayerLayout, RequestTables


class CacheCore:
    """What metadata, layers and integrations may ask of a cache.

    Attributes:
        pool_sizes: The number of pages of each layer group.
        streams: The order of the work on this cache across CUDA streams.
        reuses_prefixes: Whether the prefix cache is on. If not, a step need not report its layers or give a proof.
    """

    def __init__(self, manager: Any) -> None:
        self._manager, self._ledger, self._storage = proxy(manager), manager._ledger, manager._storage
        self.pool_sizes: tuple[int, ...] = tuple(group.pool.size for group in self._ledger.groups)
        self.streams = self._storage.streams
        self.reuses_prefixes: bool = manager.config.enable_block_reuse
        self._listeners: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()

    @property
    def closed(self) -> bool:
        """Whether the cache has been shut down."""
        return bool(self._ledger.closed)

    def check_open(self) -> None:
        """Raises InvalidInputError if the cache has been shut down."""
        self._ledger.check_open()

    def on_shutdown(self, method: Callable[[], None]) -> None:
        """Has `shutdown` call a bound method that drops its object's views of the pools. The object is held weakly."""
        self._listeners[method.__self__] = method.__func__  # type: ignore[attr-defined]

    def layout(self, layer_idx: int) -> LayerLayout | None:
        """Where a layer is stored, or None if it has no cache. Raises InvalidInputError for a bad index."""
        if (pool := self._manager._layer(layer_idx)) is None:
            return None
        group = self._ledger.groups[pool.group]
        return LayerLayout(pool.k, pool.v, pool.group, pool.steps, group.pool.size, group.window, self._ledger.sinks)

    def find(self, request_ids: object, *, known: bool = True) -> Requests:
        """Checks a list of ids and looks them up. With `known=False` an id may be new, and then has no tokens."""
        return Requests(*self._ledger.find(request_ids, known=known))

    def lengths(self, requests: Requests) -> Ints:
        """Each request's committed tokens, counted across all ranks."""
        return self._ledger.tokens[requests.records]  # type: ignore[no-any-return]

    def context_lens(self, requests: Requests) -> Ints:
        """The whole length of each request's context if that is split across ranks, and otherwise 0."""
        return self._ledger.context_len[requests.records]  # type: ignore[no-any-return]

    def check_unsplit(self, requests: Requests) -> None:
        """Raises InvalidInputError if a request's context is split across ranks."""
        self._manager._check_unsplit(requests.records)

    def transaction(self, requests: Requests, tokens: Ints, slots: Ints) -> Transaction:
        """A step that has changed nothing yet. It may already raise InvalidInputError.

        Args:
            requests: The step's requests, as `find` has just given them.
            tokens: Each request's length after the step, counted across all ranks. Padding rows are left out.
            slots: The slots that each request then fills on this rank.
        """
        return Transaction(self._manager, requests, tokens, slots)

    def tables(self, requests: Requests, num_rows: int) -> RequestTables:
        """The page tables of known requests, such as `transaction.requests` after `begin`, padded to `num_rows`."""
        return RequestTables(self._ledger, self._storage, requests, num_rows)

    def check_paired(self, cross: "CacheCore", requests: Requests) -> None:
        """Checks, before a step, that the cross cache holds no encoder keys of earlier requests with these ids.

        Raises:
            InvalidInputError: An id was freed here and used again, but was not freed in `cross`.
        """

    def pair(self, cross: "CacheCore", request_ids: list[RequestId]) -> None:
        """Notes, after a step has committed in both caches, that their requests with these ids belong together."""

    def notes(self, request_id: RequestId) -> dict[str, int]:
        """Facts that follow a request's history through forks, and end with it. An unknown request has none."""
        return self._manager._notes(request_id)  # type: ignore[no-any-return]

    def unnamed(self, request_id: RequestId, token_ids: Ints) -> Ints:
        """Those of a request's next tokens that `record_tokens` has yet to get.

        Raises:
            InvalidInputError: One of the others differs from the id under which it was announced.
        """
        return self._manager._prefixes.unnamed(request_id, token_ids)  # type: ignore[no-any-return]
