"""Deciding whether a model can run on pages, and holding its patches for as long as some `PagedModel` uses it."""

from contextlib import AbstractContextManager
from inspect import signature
from itertools import repeat
from typing import Any, NamedTuple, NoReturn

import torch
from torch import nn
from transformers import PreTrainedModel

from attnmux.errors import InvalidInputError, UnsupportedError
from attnmux.integrations.transformers import private
from attnmux.integrations.transformers.adapters import check_adapters
from attnmux.integrations.transformers.indexers import OTHER_INDEXER, attach_indexers
from attnmux.integrations.transformers.latent import catch_latent, is_still_linear
from attnmux.integrations.transformers.media_probe import mark_causal_sites
from attnmux.integrations.transformers.patches import IMPLEMENTATION, Patches
from attnmux.integrations.transformers.probe import probe, recording_masks, takes_audio
from attnmux.integrations.transformers.recurrent import attach_mixers
from attnmux.integrations.transformers.sites import Site
from attnmux.integrations.transformers.weights import BufferName, WeightWatch, updated_buffers

_ATTENTION_LAYER_TYPES = {"full_attention", "sliding_attention", "chunked_attention", "attention"}
_HYBRID_LAYER_TYPES = {"linear_attention", "conv", "mamba", "hybrid", "hybrid_sliding", "mlp", "moe"}
_INDEXED_LAYER_TYPES = {"indexed_attention", "deepseek_sparse_attention"}
_ATTRIBUTE = "_attnmux_attachment"
_NO_INTERFACE = "its layers do not call Transformers' attention interface"


class _Frame(NamedTuple):
    """What the caches and the checks of token ids were made for. New weights must fit it."""

    devices: set[torch.device]
    dtype: torch.dtype
    embedding_shape: torch.Size

    @classmethod
    def of(cls, model: Any) -> "_Frame":
        embedding = model.get_input_embeddings().weight
        return cls({parameter.device for parameter in model.parameters()}, embedding.dtype, embedding.shape)


class _Child(NamedTuple):
    """A module in its place. One that an adapter has wrapped is still in the model, but has another parent."""

    parent: nn.Module
    module: nn.Module


class Attachment:
    """A patched model. All its `PagedModel`s share one, which they get from `acquire`.

    Attributes:
        sites: The model's calls of its attention function.
        mixers: Its recurrent modules.
        weights: The watch on its parameters and buffers.
        has_text_decoder: Whether it is a multimodal model, whose passes may edit the inputs of its language model.
        rope_follows_length: Whether its rotary frequencies depend on a request's length.
        weight_moves: How often `check_unchanged` has found a weight replaced. Graphs from before that are stale.
    """

    def __init__(self, model: Any) -> None:
        self._model = model
        self._patches = Patches(model)
        self._users = 0
        self.has_text_decoder = self._patches.text_decoder is not None
        try:
            self._attach()
        except BaseException as error:
            self._patches.undo()
            if not isinstance(error, Exception) or isinstance(error, torch.OutOfMemoryError):
                raise
            reason = error if isinstance(error, UnsupportedError) else f"it fails on a packed batch with {error!r}"
            raise UnsupportedError(f"PagedModel cannot run {type(model).__name__}: {reason}") from error
        self.rope_follows_length = bool(self._patches.length_dependent_ropes)
        self.weight_moves = self.weights.count_moves()
        self._frame = _Frame.of(model)
        self._essential_modules = self._list_essential_modules()
        self._module_attributes = [vars(module) for module in model.modules()]

    def __reduce__(self) -> NoReturn:
        raise InvalidInputError("an attached model cannot be copied or pickled: detach() its PagedModel first")

    @classmethod
    def acquire(cls, model: object) -> "Attachment":
        """Gives the model's attachment, which the first user makes. Each call must be matched by a `release`.

        Raises:
            InvalidInputError: `model` is not one of Transformers.
            UnsupportedError: It cannot run on pages. It is left as it was.
            BackendUnavailableError: This version of Transformers lacks a private name that the patches need.
        """
        if not isinstance(model, PreTrainedModel):
            raise InvalidInputError(f"model must be a Transformers PreTrainedModel, got {type(model).__name__}")
        private.check()
        attachment: Attachment = getattr(model, _ATTRIBUTE, None) or cls(model)
        attachment.add_user()
        return attachment

    def add_user(self) -> None:
        """Counts one more `PagedModel`."""
        self._users += 1

    def release(self) -> None:
        """Counts one fewer, and restores the model after the last."""
        self._users -= 1
        if not self._users:
            self.weights.close()
            self._patches.undo()

    def recording_masks(self) -> AbstractContextManager[None]:
        """Within the block the model builds its masks, and each reaches its layers as a `RecordedMask`."""
        return recording_masks(self._patches)

    def check_unchanged(self) -> None:
        """Refuses changes that would bypass the cache or not fit it, and would give no error of their own.

        New values for the weights are welcome, also at new addresses. This runs before every step.

        Raises:
            InvalidInputError: The model has changed in such a way.
            UnsupportedError: It has gained an adapter that works only through PEFT's wrapper.
        """
        changed = []
        # Reading the flag from each module's dict takes half as long as reading the attribute.
        if any(map(dict.get, self._module_attributes, repeat("training"))):
            changed.append("training mode")
        if private.attention_implementation(self._model.config) != IMPLEMENTATION:
            changed.append("attn_implementation")
        weight_moves = self.weights.count_moves()
        if weight_moves != self.weight_moves:
            check_adapters(self._model)
            self._adopt_new_modules()
            changed += self._misfits()
        if changed:
            raise InvalidInputError(
                f"the model's {' and '.join(changed)} changed while it was attached: detach() first"
            )
        self.weight_moves = weight_moves

    def _attach(self) -> None:
        model = self._model
        _check_frame(model)
        self._patches.apply()
        self.mixers = attach_mixers(model, self._patches)
        has_indexers = attach_indexers(model, self._patches)
        _check_layer_types(model, self._patches.text_decoder, bool(self.mixers), has_indexers)
        with updated_buffers(model) as own_state:
            self.sites = probe(model, self._patches)
        if not self.sites.decoder and not self.mixers:
            raise UnsupportedError(_NO_INTERFACE)
        if has_indexers and not self.sites.is_indexed:
            raise UnsupportedError("its layers do not hand their indexer's choice to the attention function")
        _check_sites(model, self.sites.decoder)
        if self.has_text_decoder:
            with self.recording_masks():
                mark_causal_sites(model, self.sites.decoder)
        for site in self.sites.decoder:
            if site.latent is not None:
                self._patches.hook(site.latent.expander, catch_latent)
        self._patches.replace(model, _ATTRIBUTE, self)
        # These modules replace their frequencies only for long requests, which the probe has not shown them.
        for module in self._patches.length_dependent_ropes:
            own_state.update(BufferName(module, name) for name, _ in module.named_buffers(recurse=False))
        self.weights = WeightWatch(model, ignored=own_state)

    def _list_essential_modules(self) -> set[_Child]:
        """The modules that were patched or inspected. A replacement or a wrapper would be neither."""
        modules = set(self._patches.redirected_modules)
        modules |= {site.module for site in self.sites.decoder + self.sites.encoder}
        return {child for child in _children(self._model) if child.module in modules}

    def _adopt_new_modules(self) -> None:
        """A module starts in training mode, in which the dropout of a new adapter would make the logits random."""
        known = set(map(id, self._module_attributes))
        for module in self._model.modules():
            if id(vars(module)) not in known:
                module.training = False
        self._module_attributes = [vars(module) for module in self._model.modules()]

    def _misfits(self) -> list[str]:
        """What is wrong with a model in which tensors or modules were replaced."""
        misfits = []
        if _Frame.of(self._model) != self._frame:
            misfits.append("device, dtype or vocabulary")
        lost = self._essential_modules - _children(self._model)
        misfits += sorted({f"{type(child.module).__name__} module" for child in lost})
        if misfits:
            return misfits
        for site in self.sites.decoder:
            if site.latent is not None and not is_still_linear(site.latent, site.dtype, self._model.device):
                return ["expansion of its latent"]
        return []


def _children(model: nn.Module) -> set[_Child]:
    return {_Child(parent, module) for parent in model.modules() for module in parent.children()}


def _check_frame(model: Any) -> None:
    """Refuses a model on which no pass could even start."""
    if model.get_output_embeddings() is None:
        raise UnsupportedError("it has no language-model head; load it with AutoModelForCausalLM or a Seq2Seq class")
    if not hasattr(model.get_input_embeddings(), "weight"):
        raise UnsupportedError("it embeds several codebooks at each position, and not one token")
    if "shared_kv_states" in signature(model.forward).parameters:
        raise UnsupportedError("it is a draft head, which runs on another model's states and keys")
    devices = {str(parameter.device) for parameter in model.parameters()}
    if len(devices) > 1:
        raise UnsupportedError(f"its weights are spread over {', '.join(sorted(devices))}")
    if model.config.is_encoder_decoder:
        _check_encoder_decoder(model)


def _check_encoder_decoder(model: Any) -> None:
    config = model.config
    if not hasattr(config, "d_model"):
        raise UnsupportedError("it is an encoder-decoder whose halves do not share one d_model")
    if takes_audio(model):
        has_known_input = hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions")
    else:
        has_known_input = model.main_input_name == "input_ids"
    if not has_known_input:
        raise UnsupportedError("its encoder takes neither token ids nor mel features of a fixed length")
    if hasattr(config, "expert_capacity"):
        raise UnsupportedError("its experts drop tokens according to what else is in the batch")


def _check_layer_types(model: Any, text_decoder: nn.Module | None, has_mixers: bool, has_indexers: bool) -> None:
    """Refuses what a probe of four tokens would miss, or would report less clearly."""
    config = model.config.get_text_config(decoder=True)
    layer_types = set(getattr(config, "layer_types", None) or ())
    if not has_mixers:
        if private.is_stateful(model) or layer_types & _HYBRID_LAYER_TYPES:
            raise UnsupportedError("its recurrent layers keep their state outside Transformers' cache")
        language_model = text_decoder if isinstance(text_decoder, PreTrainedModel) else model
        if not private.uses_attention_interface(language_model):
            raise UnsupportedError(_NO_INTERFACE)
    unknown = layer_types - _ATTENTION_LAYER_TYPES - _HYBRID_LAYER_TYPES
    if has_indexers:
        unknown -= _INDEXED_LAYER_TYPES
    if any("indexed" in name or "sparse" in name for name in unknown):
        raise UnsupportedError(OTHER_INDEXER)
    if unknown:
        raise UnsupportedError(f"it has layers of type {', '.join(sorted(unknown))}")


def _check_sites(model: Any, sites: list[Site]) -> None:
    """Refuses a decoder whose keys and values one cache cannot hold."""
    if not model.config.is_encoder_decoder and not all(site.mask.causal for site in sites):
        raise UnsupportedError("its attention is not causal, so its keys cannot be cached")
    if len({site.dtype for site in sites}) > 1:
        raise UnsupportedError("its layers differ in dtype")
    if model.config.is_encoder_decoder and any(site.kv_source is not None for site in sites):
        raise UnsupportedError("it is an encoder-decoder whose layers share their keys and values")
