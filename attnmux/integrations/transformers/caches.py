"""A model's caches: their shapes, and what keeps the prefix cache true to the weights and to sampled tokens."""

from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from attnmux import CacheType, KvCacheConfig, KVCacheManager, Mapping
from attnmux.arrays import Ints, IntsLike, as_int, as_ints, indptr, ranges
from attnmux.errors import InvalidInputError
from attnmux.integrations.transformers.attachment import Attachment
from attnmux.integrations.transformers.batches import TokenBatch
from attnmux.integrations.transformers.media import holds_features, num_to_compute
from attnmux.integrations.transformers.mixers import Mixer
from attnmux.integrations.transformers.sites import Site
from attnmux.integrations.transformers.trees import Bools, Branches
from attnmux.integrations.transformers.weights import WeightWatch
from attnmux.kvcache.ids import RequestId
from attnmux.kvcache.request_state import RequestState

_CACHE_DTYPES = {"FP8": torch.float8_e4m3fn, "INT8": torch.int8}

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


def build_cache(
    model: Any,
    attachment: Attachment,
    sites: list[Site],
    config: KvCacheConfig,
    mapping: Mapping | None,
    storage: dict[str, Any],
) -> ModelCache:
    """Builds the decoder's cache for these sites. `storage` has the manager's page size, dtype and device."""
    if config.max_window_tokens is not None:
        config = _with_windows(config, sites, len(attachment.mixers))
    shape = _shape(sites)
    if attachment.sites.is_indexed:
        shape["index_head_dim"] = [site.index_head_dim for site in sites]
        storage = {**storage, "index_dtype": sites[0].dtype}
    if attachment.mixers:
        shape = _with_states(shape, attachment.mixers)
    return ModelCache(
        attachment.weights,
        config,
        CacheType.SELFKONLY if attachment.sites.is_latent else CacheType.SELF,
        max_seq_len=_position_limit(model.config),
        mapping=mapping,
        **shape,
        **storage,
    )


def build_cross_cache(sites: list[Site], max_tokens: int, storage: dict[str, Any]) -> KVCacheManager:
    """Builds the cache of an encoder's keys and values."""
    return KVCacheManager(KvCacheConfig(max_tokens=max_tokens), CacheType.CROSS, **_shape(sites), **storage)


def cache_dtype(model: Any, sites: list[Site], layer_options: dict[str, Any]) -> torch.dtype:
    """The dtype in which keys and values are stored."""
    quant_config = layer_options.get("quant_config")
    if isinstance(quant_config, list | tuple):
        quant_config = quant_config[0]
    if quant_config is not None and quant_config.kv_cache_quant_algo is not None:
        return _CACHE_DTYPES[quant_config.kv_cache_quant_algo]
    dtype: torch.dtype = sites[0].dtype if sites else model.dtype
    return dtype


def _shape(sites: list[Site]) -> dict[str, Any]:
    """The keywords of `KVCacheManager` that these sites decide."""
    latents = [site.latent for site in sites if site.latent is not None]
    if latents:
        sizes = [latent.cached_size for latent in latents]
        return {"num_layers": len(sites), "num_kv_heads": [1] * len(sites), "head_dim": sizes}
    return {
        "num_layers": len(sites),
        "num_kv_heads": [site.num_kv_heads if site.kv_source is None else None for site in sites],
        "head_dim": [site.head_dim for site in sites],
        "v_head_dim": [site.value_dim for site in sites],
    }


def _with_states(shape: dict[str, Any], mixers: list[Mixer]) -> dict[str, Any]:
    """Attention layers and recurrent layers are each numbered from 0, so the shorter kind is padded with None."""
    by_layer = {name: sizes for name, sizes in shape.items() if name != "num_layers"}
    by_layer["state_shapes"] = [mixer.state_shapes for mixer in mixers]
    num_layers = max(shape["num_layers"], len(mixers))
    padded = {name: entries + [None] * (num_layers - len(entries)) for name, entries in by_layer.items()}
    return {"num_layers": num_layers, **padded}


def _with_windows(config: KvCacheConfig, sites: list[Site], num_mixers: int) -> KvCacheConfig:
    """The configuration under which windowed layers release their pages."""
    max_draft_tokens = config.max_rewind_tokens
    windows = _kept_windows(sites, max_draft_tokens)
    fields = config.model_dump()
    fields["max_attention_window"] = windows + [None] * (num_mixers - len(windows))
    if not num_mixers:  # `keep_path` reaches back over a tree's root too. Recurrent layers take no trees.
        fields["max_rewind_tokens"] = 1 + max_draft_tokens
    return KvCacheConfig(**fields)


def _kept_windows(sites: list[Site], max_draft_tokens: int) -> list[int | None]:
    """How many tokens each layer keeps: all that it or a layer which reads its pages can see, also from a tree."""
    windows = [site.mask.window for site in sites]
    for site in sites:
        if site.kv_source is None:
            continue
        kept = windows[site.kv_source]
        if kept is not None:
            windows[site.kv_source] = None if site.mask.window is None else max(kept, site.mask.window)
    return [None if window is None else window + max_draft_tokens for window in windows]


def _position_limit(config: Any) -> int | None:
    """The size of a table of learned positions. Reading past it on a GPU would end the process."""
    if not config.is_encoder_decoder:
        config = config.get_text_config()
    if getattr(config, "rope_parameters", None):
        return None
    return getattr(config, "max_target_positions", None) or getattr(config, "max_position_embeddings", None)
