"""The decoder's cache, kept true to the model's weights and to what each request was given."""

from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from attnmux import KVCacheManager
from attnmux.arrays import Ints, IntsLike, as_int, as_ints, indptr, ranges
from attnmux.errors import InvalidInputError
from attnmux.integrations.transformers.batches import TokenBatch
from attnmux.integrations.transformers.media import holds_features, num_to_compute
from attnmux.integrations.transformers.trees import Bools, Branches
from attnmux.integrations.transformers.weights import WeightWatch
from attnmux.kvcache.ids import RequestId
from attnmux.kvcache.request_state import RequestState

# The keys of a request's notes.
_OLD_WEIGHTS = "old_weights"  # It has keys or a picture's features from before a change of the weights.
_BRANCHES = "branches"  # It has run a tree, of which no path was kept yet.
_PROMPT_LEN = "prompt_len"
_PROMPT_END = "prompt_end"  # Where the prompt counts as ending, since a rewind has dropped some of it.


class Names(NamedTuple):
    """A step's token ids, on their way to the prefix index."""

    batch: TokenBatch
    counts: Ints  # How many of each row's last tokens were not announced.
    sampled: Tensor | None  # A copy of the batch's sampled tokens on the host.
    arrival: torch.cuda.Event | None  # After it, that copy may be read.


class _Origin(NamedTuple):
    """The weights that computed an exported state."""

    weights: WeightWatch
    changes: int


_ORIGINS: WeakKeyDictionary[RequestState, _Origin] = WeakKeyDictionary()


class ModelCache(KVCacheManager):
    """The decoder's cache. It stays right even for a caller who uses it directly.

    It looks at the weights before it serves a prefix. Tokens that were sampled on the device are named once their copy
    has reached the host: in the next step, or before a request's history is read or changed. It remembers each tree of
    drafts until one of its paths is kept.

    Attributes:
        cross_cache: The cache that has the same requests' encoder keys, or None.
    """

    def __init__(self, weights: WeightWatch, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._weights = weights
        self._weight_changes = weights.count_changes()
        self._late_names: Names | None = None
        self._has_trees = False  # Until a step has one, no step need look for them.
        self._has_media = False  # Until a prompt has some, `can_step` need not look for them.
        self.cross_cache: KVCacheManager | None = None

    def with_cross_cache(self) -> list[KVCacheManager]:
        """The caches that hold a part of each request: this one, and then the cross cache if there is one."""
        if self.cross_cache is None:
            return [self]
        return [self, self.cross_cache]

    def follow_weights(self, weight_changes: int) -> None:
        """Takes the weights' latest count of changes. If it has risen, all keys in the cache belong to old weights."""
        if weight_changes == self._weight_changes:
            return
        self.reset_prefix_cache()
        for cache in self.with_cross_cache():
            for request_id in cache.core.request_ids():
                if cache.num_tokens(request_id) or holds_features(cache, request_id):
                    cache.core.notes(request_id)[_OLD_WEIGHTS] = 1
        self._weight_changes = weight_changes

    def note_prompt(self, request_id: RequestId, length: int) -> None:
        """Remembers the length of a request's whole prompt."""
        self.core.notes(request_id)[_PROMPT_LEN] = length

    def prompt_len(self, request_id: RequestId) -> int:
        """The length of the announced prompt, or 0. Some kinds of RoPE rotate by it, even after a rewind."""
        length: int = self.core.notes(request_id).get(_PROMPT_LEN, 0)
        return length

    def prompt_end(self, request_id: RequestId) -> int:
        """The same for sparse layers, to which a rewind into the prompt makes it shorter."""
        end: int = self.core.notes(request_id).get(_PROMPT_END, self.prompt_len(request_id))
        return end

    def note_trees(self, trees: dict[RequestId, Bools]) -> None:
        """Takes the ancestries of the trees in a step that has succeeded."""
        self._has_trees = True
        for request_id, ancestry in trees.items():
            self.core.notes(request_id)[_BRANCHES] = Branches(ancestry, self.num_tokens(request_id) - len(ancestry))

    def check_no_branches(self, request_ids: list[RequestId]) -> None:
        """Raises `InvalidInputError` if a request holds a tree, all of whose branches its next token would see."""
        if not self._has_trees:
            return
        for request_id in request_ids:
            if self._branches_of(request_id) is not None:
                raise InvalidInputError(f"request {request_id!r} holds a tree of drafts: call keep_path() first")

    def check_names(self, batch: TokenBatch) -> Names | None:
        """Compares a step's tokens with those that were announced. Call it before the step, and `name` after it.

        Raises:
            InvalidInputError: They differ. A page under the wrong ids would be served to other requests.
        """
        if not self.config.enable_block_reuse:
            return None
        self._settle_names()
        counts = self.core.count_unnamed(batch.ids, batch.tokens.clip(min=-1), batch.lens)
        if batch.sampled is None:
            return Names(batch, counts, None, None)
        # The copy is queued ahead of the step, so waiting for it never means waiting for the step.
        sampled = batch.sampled.to("cpu", non_blocking=True, copy=True)
        arrival = None
        if batch.sampled.is_cuda:
            arrival = torch.cuda.current_stream(self.device).record_event()
        return Names(batch, counts, sampled, arrival)

    def name(self, names: Names) -> None:
        """Gives the prefix index the ids of a step that has succeeded."""
        self._late_names = names
        if names.sampled is None:
            self._settle_names()

    def admit(self, request_id: RequestId, token_ids: IntsLike, **options: Any) -> int:
        """As on `KVCacheManager`."""
        self._update_prefixes()
        self._has_media |= "contents" in options
        return super().admit(request_id, token_ids, **options)

    def can_step(self, request_ids: Sequence[RequestId], seq_lens: IntsLike) -> bool:
        """As on `KVCacheManager`, but a chunk that cuts a bidirectional span needs room for all of that."""
        if not self._has_media:
            return super().can_step(request_ids, seq_lens)
        ids = self.core.find(request_ids, known=False).ids
        lens = as_ints(seq_lens, "seq_lens", len(ids)).tolist()
        computed = [num_to_compute(self, request_id, count) for request_id, count in zip(ids, lens, strict=True)]
        return super().can_step(ids, computed)

    def match_prefix(self, token_ids: IntsLike, **options: Any) -> int:
        """As on `KVCacheManager`."""
        self._update_prefixes()
        return super().match_prefix(token_ids, **options)

    def catch_up(self, request_ids: Sequence[RequestId]) -> dict[RequestId, int]:
        """As on `KVCacheManager`."""
        self._update_prefixes()
        return super().catch_up(request_ids)

    def record_tokens(self, request_id: RequestId, token_ids: IntsLike) -> None:
        """As on `KVCacheManager`."""
        self._settle_names()
        super().record_tokens(request_id, token_ids)

    def fork(self, parent: RequestId, child: RequestId) -> None:
        """As on `KVCacheManager`."""
        self._settle_names()
        super().fork(parent, child)

    def reorder(
        self, request_ids: Sequence[Any], parents: IntsLike | None = None, *, cache_indirection: Any = None
    ) -> None:
        """As on `KVCacheManager`."""
        self._settle_names()
        super().reorder(request_ids, parents, cache_indirection=cache_indirection)

    def rewind(self, request_id: RequestId, num_tokens: int) -> None:
        """As on `KVCacheManager`."""
        self._settle_names()
        super().rewind(request_id, num_tokens)
        if num_tokens:
            self._end_prompt_early(request_id)

    def keep_path(self, request_id: RequestId, num_draft: int, accepted: IntsLike) -> None:
        """As on `KVCacheManager`, but after a tree it raises `InvalidInputError` unless `accepted` is a path of it."""
        self._settle_names()
        branches = self._branches_of(request_id)
        if branches is not None:
            num_tokens = self.num_tokens(request_id)
            first_draft = num_tokens - as_int(num_draft, "num_draft", 0, num_tokens)
            branches.check_path(first_draft, as_ints(accepted, "accepted", high=max(num_draft - 1, 0)))
        super().keep_path(request_id, num_draft, accepted)
        self.core.notes(request_id).pop(_BRANCHES, None)
        if len(accepted) < num_draft:
            self._end_prompt_early(request_id)

    def free(self, request_id: RequestId) -> None:
        """As on `KVCacheManager`."""
        self._settle_names()
        super().free(request_id)

    def export(self, request_id: RequestId, *, lazy: bool = False) -> RequestState:
        """As on `KVCacheManager`, but it raises `InvalidInputError` for keys of earlier weights, or for a tree."""
        self.follow_weights(self._weights.count_changes())
        self._settle_names()
        self.check_no_branches([request_id])
        if any(_OLD_WEIGHTS in cache.core.notes(request_id) for cache in self.with_cross_cache()):
            raise InvalidInputError(f"request {request_id!r} has keys from before the model's weights changed")
        state = super().export(request_id, lazy=lazy)
        _ORIGINS[state] = _Origin(self._weights, self._weight_changes)
        return state

    def load(self, request_id: RequestId, state: RequestState, **options: Any) -> None:
        """As on `KVCacheManager`, but it raises `InvalidInputError` for a state of this model's earlier weights."""
        self.follow_weights(self._weights.count_changes())
        origin = _ORIGINS.get(state) if isinstance(state, RequestState) else None
        if origin is not None and origin.weights is self._weights and origin.changes != self._weight_changes:
            raise InvalidInputError("state was exported before the model's weights changed")
        super().load(request_id, state, **options)

    def _branches_of(self, request_id: RequestId) -> Branches | None:
        """Gives None for a request that is one chain, also if it has become one by a rewind."""
        notes = self.core.notes(request_id)
        if _BRANCHES in notes and not notes[_BRANCHES].begin_before(self.num_tokens(request_id)):
            del notes[_BRANCHES]
        return notes.get(_BRANCHES)

    def _end_prompt_early(self, request_id: RequestId) -> None:
        """After tokens were dropped, the rest of the prompt may never come, so the next step must count as its last.

        One token is left of it, because a caller may have dropped the last only to feed it again for its logits.
        """
        end = self.num_tokens(request_id) + 1
        if end < self.prompt_end(request_id):
            self.core.notes(request_id)[_PROMPT_END] = end

    def _update_prefixes(self) -> None:
        if self.config.enable_block_reuse:
            self.follow_weights(self._weights.count_changes())
        self._settle_names()

    def _settle_names(self) -> None:
        names = self._late_names
        if names is None:
            return
        # If an interrupt loses the names, those requests merely publish no more pages.
        self._late_names = None
        batch = names.batch
        if names.arrival is not None:
            names.arrival.synchronize()
        tokens = batch.tokens if names.sampled is None else batch.with_sampled(names.sampled).tokens
        unnamed = ranges(indptr(batch.lens)[1:] - names.counts, names.counts)
        self.core.name_tokens(batch.ids, tokens[unnamed], names.counts)
