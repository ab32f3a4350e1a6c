"""The one way into the cache for the rest of attnmux: `manager.core`. It is not part of the public API."""

import logging
from collections.abc import Callable, Hashable
from types import MethodType
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from attnmux.arrays import Ints, as_int
from attnmux.errors import InvalidInputError, UnsupportedError
from attnmux.kvcache import naming, together
from attnmux.kvcache.ids import RequestId, Requests, as_request_id
from attnmux.kvcache.ledger import STEPPING, Ledger
from attnmux.kvcache.pairing import Pairing
from attnmux.kvcache.prefix import PrefixIndex
from attnmux.kvcache.provenance import Rule
from attnmux.kvcache.publishing import Publisher
from attnmux.kvcache.saved_rules import LoadedProvenance
from attnmux.kvcache.state_step import StateStep
from attnmux.kvcache.storage import Storage, token_steps
from attnmux.kvcache.transaction import Transaction
from attnmux.kvcache.views import LayerLayout, RequestTables, ReusedPrefix
from attnmux.parallel.mapping import Mapping

logger = logging.getLogger(__name__)


class CacheCore:
    """What metadata, layers and integrations may ask of a cache.

    Attributes:
        pool_sizes: The number of pages of each layer group.
        streams: The order of the work on this cache across CUDA streams.
        reuses_prefixes: Whether the prefix cache is on. If not, a step need not report its layers or give a proof.
        stripes: The tokens that this rank stores under exact context parallelism, and otherwise None.
        has_state: Whether the cache keeps recurrent state, for which each transaction then has slots.
        has_index_keys: Whether any layer keeps the keys of an indexer.
        lent_index_layers: The layers whose indexer's keys the caller has asked for, and so may write by itself.
        rules_seen: By layer, the rules that `note_rule` has been given.
        pairing: This cache's side of `check_paired` and `pair`.
    """

    def __init__(
        self, ledger: Ledger, storage: Storage, prefixes: PrefixIndex, mapping: Mapping | None, max_seq_len: int
    ) -> None:
        self.pool_sizes = tuple(storage.pool_sizes)
        self.streams = storage.streams
        self.reuses_prefixes = prefixes.enabled
        self.stripes = ledger.stripes
        self.has_state = ledger.states is not None
        self.has_index_keys = any(layer is not None and layer.index_keys is not None for layer in storage.layers)
        self.lent_index_layers: set[int] = set()
        self.rules_seen: dict[int, set[Rule]] = {}
        self.pairing = Pairing(ledger)
        self._caller_owns_pages = False
        self._ledger = ledger
        self._storage = storage
        self._prefixes = prefixes
        self._max_seq_len = max_seq_len
        self._spans_ranks = mapping is not None and mapping.cp_size > 1
        self._publisher = Publisher(ledger, prefixes, storage, mapping.star if mapping else None)
        self._shutdown_listeners: WeakKeyDictionary[object, Callable[[object], None]] = WeakKeyDictionary()

    @property
    def closed(self) -> bool:
        """Whether the cache has been shut down."""
        return self._ledger.closed

    def check_open(self) -> None:
        """Raises InvalidInputError if the cache has been shut down."""
        self._ledger.check_open()

    def note_given_tables(self) -> None:
        """Notes that a step uses the caller's block tables. With no request here, those name pages of its choosing."""
        if not self._ledger.records:
            self._caller_owns_pages = True

    def note_given_writes(self, pool_slots: Ints) -> None:
        """Notes that the caller's block tables make a step write these slots, so that no later request reuses them."""
        self._prefixes.withdraw_overwritten(pool_slots)

    def warn_of_two_allocators(self) -> None:
        """Warns once if the manager allocates after the caller has. Those pages may well be out of use by then."""
        if self._caller_owns_pages:
            self._caller_owns_pages = False
            logger.warning(
                "the KVCacheManager is allocating in a pool whose pages were handed out by the caller's own "
                "block_ids_per_seq; it will overwrite any of those that are still in use"
            )

    def on_shutdown(self, method: Callable[[], None]) -> None:
        """Has `shutdown` call a bound method that drops its object's views of the pools. The object is held weakly."""
        if not isinstance(method, MethodType):
            raise TypeError(f"on_shutdown takes a bound method, got {method!r}")
        self._shutdown_listeners[method.__self__] = method.__func__

    def shutdown(self) -> None:
        """Forgets all requests and lets go of the memory."""
        self._ledger.close()
        for pool in self._ledger.pools:
            if pool.host is not None:
                pool.host.release()
        self._storage.release()
        for listener, function in list(self._shutdown_listeners.items()):
            function(listener)

    def layout(self, layer_idx: int) -> LayerLayout | None:
        """Where a layer is stored, or None if it has no cache. Raises InvalidInputError for a bad index."""
        self._ledger.check_open()
        layers = self._storage.layers
        pool = layers[as_int(layer_idx, "layer_idx", 0, len(layers) - 1)]
        if pool is None:
            return None
        group = self._ledger.groups[pool.group]
        return LayerLayout(
            k=pool.k,
            v=pool.v,
            group=pool.group,
            steps=token_steps(pool.k),
            num_pages=group.pool.size,
            window=group.window,
            sinks=group.sinks,
            index_keys=pool.index_keys,
            summaries=pool.summaries,
        )

    def note_rule(self, layer_idx: int, rule: Rule) -> None:
        """Notes a rule that a layer follows here, once for each kind of call. An exported request names the rules."""
        self.rules_seen.setdefault(layer_idx, set()).add(rule)
        self._publisher.note_layer(layer_idx)

    def check_replay(self, prefixes: list[ReusedPrefix]) -> None:
        """Checks the loaded ones among a step's prefixes after a graph has run, whose calls the host may not know.

        Raises:
            InvalidInputError: A request was computed under a rule that one of the layers has never followed here.
        """
        for prefix in prefixes:
            if isinstance(prefix.provenance, LoadedProvenance):
                for layer_idx, rules in self.rules_seen.items():
                    prefix.provenance.check_any(prefix.row, prefix.length, layer_idx, rules)

    def find(self, request_ids: object, *, known: bool = True) -> Requests:
        """Checks a list of ids and looks them up. With `known=False` an id may be new, and then has no tokens."""
        return self._ledger.find(request_ids, known=known)

    def request_ids(self) -> list[RequestId]:
        """All the requests in the cache, in any state."""
        self._ledger.recover()
        return list(self._ledger.records)

    def lengths(self, requests: Requests) -> Ints:
        """Each request's committed tokens, counted across all ranks."""
        return self._ledger.tokens[requests.records]

    def context_lens(self, requests: Requests) -> Ints:
        """The whole length of each request's context if that is split across ranks, and otherwise 0."""
        return self._ledger.context_len[requests.records]

    def check_unsplit(self, requests: Requests) -> None:
        """Raises InvalidInputError if a request's context is split across ranks."""
        if np.count_nonzero(self._ledger.context_len[requests.records]):
            raise InvalidInputError("a request whose context is split across ranks grows only in steps of that mapping")

    def transaction(self, requests: Requests, tokens: Ints, slots: Ints) -> Transaction:
        """A step that has changed nothing yet. Begin it before anything else changes the cache.

        Args:
            requests: The step's requests, as `find` has just given them.
            tokens: Each request's length after the step, counted across all ranks. Padding rows are left out.
            slots: The slots that each request then fills on this rank.

        Raises:
            InvalidInputError: A request is swapped out, is in another step, or would grow past `max_seq_len`.
        """
        if requests.ids:
            self.warn_of_two_allocators()
        if np.count_nonzero(tokens > self._max_seq_len):
            raise InvalidInputError(
                f"request {requests.ids[tokens.argmax()]!r} would have {tokens.max()} tokens, "
                f"past max_seq_len={self._max_seq_len}"
            )
        state = None
        if self._ledger.states is not None:
            state = StateStep(self._ledger, self._ledger.states, self._prefixes, self.lengths(requests), tokens)
        return Transaction(self._ledger, self._storage, self._publisher, requests, tokens, slots, state)

    def tables(self, requests: Requests, num_rows: int) -> RequestTables:
        """The page tables of known requests, such as `transaction.requests` after `begin`, padded to `num_rows`."""
        return RequestTables(self._ledger, self._storage, requests, num_rows)

    def check_paired(self, cross: "CacheCore", requests: Requests) -> None:
        """Checks, before a step, that the cross cache holds no encoder keys of earlier requests with these ids.

        Raises:
            InvalidInputError: An id was freed here and used again, but was not freed in `cross`.
        """
        cross.pairing.check(self.pairing.identify(requests))

    def pair(self, cross: "CacheCore", request_ids: list[RequestId]) -> None:
        """Notes, after a step has committed in both caches, that their requests with these ids belong together."""
        cross.pairing.note(self.pairing.identify(self._ledger.find(request_ids, known=False)))

    def note_encoders(self, requests: Requests, encoder_lens: Ints) -> None:
        """Notes how many encoder keys each request attends over. Only a namespace tells such requests' pages apart."""
        self._prefixes.require_namespace(requests.records[encoder_lens > 0])

    def notes(self, request_id: RequestId) -> dict[str, Any]:
        """Facts that follow a request's history through forks, and end with it. An unknown request has none."""
        record = self._ledger.records.get(as_request_id(request_id))
        if record is None:
            return {}
        return self._ledger.notes.setdefault(record, {})

    def count_unnamed(self, request_ids: list[RequestId], token_ids: Ints, lens: Ints) -> Ints:
        """How many of the last of each request's next tokens have yet to be named. Ask before their step.

        Args:
            request_ids: The requests, which may be new.
            token_ids: Their next tokens, packed, with -1 for one that the host does not know.
            lens: How many of those belong to each request.

        Raises:
            InvalidInputError: One of the other tokens differs from the id under which it was announced.
        """
        return naming.count_unnamed(self._ledger, self.find(request_ids, known=False), token_ids, lens)

    def name_tokens(self, request_ids: list[RequestId], token_ids: Ints, lens: Ints) -> None:
        """Does `record_tokens` for several requests, whose ids are packed. It skips those that were not admitted."""
        naming.name_tokens(self._ledger, self._prefixes, self.find(request_ids, known=False).records, token_ids, lens)

    def prompt_identity(self, request_id: RequestId) -> Hashable | None:
        """A value that is equal for twins: requests of one prompt, all text, with the same part of it still to feed.

        It is None for a request that can have no twin, or is unknown.
        """
        return together.prompt_identity(self._ledger, self._ledger.records.get(request_id, 0))

    def join_twins(self, request_ids: list[RequestId], leaders: Ints) -> None:
        """Gives request `i` the history of `request_ids[leaders[i]]`, its twin until that stepped for both."""
        together.join_twins(self._ledger, self._prefixes, self.find(request_ids), leaders)

    def keep_only(self, request_id: RequestId, num_tokens: int) -> None:
        """Makes a request's open step commit only so many tokens in all, because the others will be fed again.

        Raises:
            InvalidInputError: The request is in no step, or that step neither reaches nor starts from that length.
            UnsupportedError: The cache has recurrent state, or the request's context is split across ranks.
        """
        ledger = self._ledger
        record = ledger.record_of(request_id, STEPPING)
        if ledger.state[record] != STEPPING:
            raise InvalidInputError(f"request {request_id!r} is in no step")
        if self.has_state or self._spans_ranks:
            raise UnsupportedError("a step with recurrent state, or across ranks, must keep all of its tokens")
        ledger.to_keep[record] = as_int(num_tokens, "num_tokens", ledger.tokens[record], ledger.slots[record])
