"""Learning what a model's attention layers do by watching them on four tokens, and refusing what cannot be packed."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from attnmux.errors import UnsupportedError
from attnmux.integrations.transformers.latent import recognise_latent
from attnmux.integrations.transformers.masks import MaskPattern, RecordedMask
from attnmux.integrations.transformers.passes import Pass, attention
from attnmux.integrations.transformers.patches import IMPLEMENTATION, Patches
from attnmux.integrations.transformers.selections import Selection
from attnmux.integrations.transformers.sites import Latent, Site, Sites
from attnmux.integrations.transformers.syncs import SyncWatch

_WITH_MASKS = "attnmux_probe"
AttentionInterface.register(_WITH_MASKS, attention)
AttentionMaskInterface.register(_WITH_MASKS, RecordedMask)

# These tensors may reach the attention function. Each is either honoured or says nothing about attention.
_KNOWN_TENSORS = {
    *("s_aux", "position_ids", "cache_position", "token_type_ids", "encoder_hidden_states"),
    *("labels", "shift_labels", "num_items_in_batch"),
}


_OWN_MASK = "it builds an attention mask or bias of its own"

# Runs the encoder or the decoder in the given pass and on the given tokens, and gives a result for each token.
_Run: TypeAlias = Callable[[Pass, Tensor], Tensor]


class _Call(NamedTuple):
    """A site, and the tensors that it was given."""

    site: Site
    key: Tensor
    value: Tensor
    selection: Selection | None


def probe(model: Any, patches: Patches) -> Sites:
    """Runs a patched model a few times, without a cache.

    Raises:
        UnsupportedError: The model would give wrong results on a packed batch.
    """
    positions = torch.arange(4, device=model.device)
    vocab_size = model.get_input_embeddings().weight.shape[0]
    tokens = (positions + 5) % vocab_size  # The lowest ids are often special tokens.

    def decode(running: Pass, token_ids: Tensor) -> Tensor:
        return running.decode(model, token_ids)

    def encode(running: Pass, token_ids: Tensor) -> Tensor:
        return running.encode(model, _sample_source(model, token_ids))

    sites = Sites()
    with recording_masks(patches):
        sites.decoder = _find_sites(patches, model.get_decoder(), decode, tokens, positions)
        if model.config.is_encoder_decoder:
            numbered = None if takes_audio(model) else model.get_encoder()
            sites.encoder = _find_sites(patches, numbered, encode, tokens, positions)

    if not model.config.is_encoder_decoder:
        _find_latents(model, sites.decoder, tokens, positions)
    elif not takes_audio(model):
        _check_packing(encode, tokens, positions)
    sites.host_sync = _check_packing(decode, tokens, positions)
    return sites


@contextmanager
def recording_masks(patches: Patches) -> Iterator[None]:
    """Within the block the model builds its masks, and each reaches its layers as a `RecordedMask`."""
    try:
        patches.select(_WITH_MASKS)
        yield
    finally:
        patches.select(IMPLEMENTATION)


def takes_audio(model: Any) -> bool:
    """Whether the model's encoder takes features of audio, and not tokens."""
    return bool(model.main_input_name == "input_features")


def feature_shape(config: Any) -> tuple[int, int]:
    """The mel bins and the frames of Whisper's input. Its convolutions halve the frames."""
    return config.num_mel_bins, 2 * config.max_source_positions


def unknown_tensors(keywords: dict[str, Any]) -> list[str]:
    """The names of the tensors among an attention function's keywords that attnmux would ignore."""
    return [name for name, item in keywords.items() if isinstance(item, Tensor) and name not in _KNOWN_TENSORS]


def stated_causality(module: nn.Module, keywords: dict[str, Any]) -> bool | None:
    """Whether a call, or else its module, says that it is causal. None if neither says."""
    stated = keywords.get("is_causal")
    if stated is None:
        stated = getattr(module, "is_causal", None)
    return None if stated is None else bool(stated)


def _sample_source(model: Any, tokens: Tensor) -> Tensor:
    if takes_audio(model):
        return torch.zeros(1, *feature_shape(model.config), dtype=model.dtype, device=model.device)
    return tokens[None]


def _find_sites(patches: Patches, stack: nn.Module | None, run: _Run, tokens: Tensor, positions: Tensor) -> list[Site]:
    """Records an encoder's or a decoder's sites, and checks that it takes positions as it would number its tokens."""
    masks: list[object] = []

    def note_mask(current: Pass, query: Tensor, key: Tensor, value: Tensor, mask: object, **keywords: object) -> Tensor:
        _check_call(query, key, keywords)
        masks.append(mask)
        return own_value(query, value)

    with_own_positions = run(Pass(lambda module: note_mask, positions=None), tokens)
    if stack is not None:
        patches.use_packed_positions(stack)

    # A multimodal model's masks may be defined only for the tokens at hand, so its text decoder must make its own.
    calls: list[_Call] = []
    recording = Pass(lambda module: partial(_record, calls, module), positions, edit_decoder_inputs=_without_mask)
    if _differ(run(recording, tokens), with_own_positions):
        raise UnsupportedError("its positions do not count from 0")
    sites = [call.site for call in calls]
    if patches.text_decoder is not None:
        _check_text_masks(sites, masks, len(tokens))
    return sites


def _without_mask(keywords: dict[str, Any]) -> dict[str, Any]:
    return {**keywords, "attention_mask": None}


def _check_text_masks(sites: list[Site], masks: list[object], num_tokens: int) -> None:
    """Checks that a multimodal model masks plain text as its text decoder would."""
    for site, mask in zip(sites, masks, strict=True):
        if isinstance(mask, RecordedMask):
            if not torch.equal(mask.rows(0, num_tokens, num_tokens).cpu(), site.mask.rows(0, num_tokens)):
                raise UnsupportedError("it lets a prompt's text see later tokens, so its keys cannot be cached")
        elif mask is not None:
            raise UnsupportedError(_OWN_MASK)


def _check_call(query: Tensor, key: Tensor, keywords: dict[str, Any]) -> None:
    unknown = unknown_tensors(keywords)
    if unknown:
        raise UnsupportedError(f"its attention takes {', '.join(unknown)}")
    if key.shape[2] not in (1, query.shape[2]):  # Cross attention is shown one key.
        raise UnsupportedError("its attention has other keys than its tokens' own")


def _record(
    calls: list[_Call],
    module: Any,
    current: Pass,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Any,
    **keywords: Any,
) -> Tensor:
    _, num_heads, _, head_dim = query.shape
    _, num_kv_heads, _, value_dim = value.shape
    scale = keywords.get("scaling")
    site = Site(
        module,
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        head_dim=head_dim,
        value_dim=value_dim,
        dtype=value.dtype,
        scale=head_dim**-0.5 if scale is None else float(scale),
        soft_cap=keywords.get("softcap"),
        mask=_mask_pattern(module, mask, keywords),
        kv_source=_kv_source(calls, key, value),
    )
    selection = keywords.get("selection")
    if selection is not None and not any(call.selection is selection for call in calls):
        site.index_head_dim = selection.k.shape[1]
    calls.append(_Call(site, key, value, selection))
    return own_value(query, value)


def _kv_source(earlier_calls: list[_Call], key: Tensor, value: Tensor) -> int | None:
    """The first call that was given these very keys and values. The calls keep theirs alive, so no address recurs."""
    for index, call in enumerate(earlier_calls):
        if key.is_set_to(call.key) and value.is_set_to(call.value):
            return index
    return None


def _find_latents(model: Any, sites: list[Site], tokens: Tensor, positions: Tensor) -> None:
    """Sets each site's `latent`, if in every one of them a child of the attention module expands a latent."""
    if any(site.num_kv_heads != site.num_heads or site.kv_source is not None for site in sites):
        return
    child_calls: dict[nn.Module, tuple[object, object]] = {}  # Each child's latest input and result.

    def note_call(child: nn.Module, args: tuple[Any, ...], result: object) -> None:
        if len(args) == 1:
            child_calls[child] = (args[0], result)

    latents: list[Latent | None] = []

    def layer(current: Pass, query: Tensor, key: Tensor, value: Tensor, mask: object, **keywords: object) -> Tensor:
        candidates = [recognise_latent(child, *call, key, value) for child, call in list(child_calls.items())]
        latents.append(next(filter(None, candidates), None))
        child_calls.clear()
        return own_value(query, value)

    with ExitStack() as hooks:
        for child in {child for site in sites for child in site.module.children()}:
            hooks.enter_context(child.register_forward_hook(note_call))
        Pass(lambda module: layer, positions).decode(model, tokens)
    if all(latents):
        for site, latent in zip(sites, latents, strict=True):
            site.latent = latent


def _mask_pattern(module: nn.Module, mask: object, keywords: dict[str, Any]) -> MaskPattern:
    if isinstance(mask, RecordedMask):
        return mask.pattern()
    if mask is not None:
        raise UnsupportedError(_OWN_MASK)
    # Transformers' own attention functions take a layer for causal unless it says otherwise.
    causal = stated_causality(module, keywords) is not False
    return MaskPattern(causal, window=keywords.get("sliding_window"))


def own_value(query: Tensor, value: Tensor) -> Tensor:
    """Attention in which a token sees only itself, or in cross attention the encoder's one token."""
    batch, heads, tokens, _ = query.shape
    kv_heads = value.shape[1]
    grouped = value[:, :, None].expand(batch, kv_heads, heads // kv_heads, tokens, -1)
    return grouped.flatten(1, 2).transpose(1, 2).contiguous()


def _check_packing(run: _Run, tokens: Tensor, positions: Tensor) -> str | None:
    """Checks that tokens meet only in attention, and gives the first operation that waits for the device, if any.

    The last token is made the same as the first, position included, so without attention nothing may tell them apart.
    That exposes recurrent and convolutional layers, layers that attend on their own, and ignored `position_ids`.
    """
    first_one_again = positions % 3
    packed_tokens = tokens[first_one_again]
    watch = SyncWatch()
    with torch.inference_mode(False), watch:
        results = _without_attention(run, packed_tokens, first_one_again)
    if not any(_differ(result[0], result[-1]) for result in results):
        return watch.found

    # If the last token does not depend on those in the middle, then its place in the batch has told it apart.
    with_other_middle = _without_attention(run, tokens[torch.zeros_like(positions)], first_one_again)
    if any(_differ(old[-1], new[-1]) for old, new in zip(results, with_other_middle, strict=True)):
        raise UnsupportedError("it mixes tokens outside the attention interface")
    raise UnsupportedError("it ignores position_ids")


def _without_attention(run: _Run, tokens: Tensor, positions: Tensor) -> list[Tensor]:
    """Every layer's queries, keys and values and then the result, each by token, when a token sees only itself."""
    by_token: list[Tensor] = []

    def layer(current: Pass, query: Tensor, key: Tensor, value: Tensor, mask: object, **keywords: object) -> Tensor:
        by_token.extend(tensor[0].transpose(0, 1) for tensor in (query, key, value))
        return own_value(query, value)

    result = run(Pass(lambda module: layer, positions), tokens)
    return [*by_token, result]


def _differ(a: Tensor, b: Tensor) -> bool:
    """Whether two results differ by more than rounding."""
    tolerance = max(1e-4, 4 * torch.finfo(a.dtype).eps)
    return bool((a - b).abs().max() > tolerance * a.abs().max())
