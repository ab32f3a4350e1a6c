"""Deciding whether a model can run on pages, and holding its patches for as long as some `PagedModel` uses it."""

from functools import partial
from itertools import repeat
from typing import Any, NamedTuple, NoReturn

import torch
from torch import nn
from transformers import PreTrainedModel

from attnmux.errors import InvalidInputError, UnsupportedError
from attnmux.integrations.transformers import private
from attnmux.integrations.transformers.latent import latent_forward
from attnmux.integrations.transformers.patches import IMPLEMENTATION, Patches
from attnmux.integrations.transformers.probe import Site, probe
from attnmux.integrations.transformers.weights import BufferName, WeightWatch, updated_buffers

_ENCODER_DECODERS = ("bart", "t5", "whisper")
_ATTENTION_LAYER_TYPES = {"full_attention", "sliding_attention", "chunked_attention", "attention"}
_ATTRIBUTE = "_attnmux_attachment"


class _Frame(NamedTuple):
    """What the caches and the checks of token ids were made for. New weights must fit it."""

    devices: set[torch.device]
    dtype: torch.dtype
    embedding_shape: torch.Size

    @classmethod
    def of(cls, model: Any) -> "_Frame":
        embedding = model.get_input_embeddings().weight
        return cls({parameter.device for parameter in model.parameters()}, embedding.dtype, embedding.shape)


class Attachment:
    """A patched model. All its `PagedModel`s share one, which they get from `acquire`.

    Attributes:
        sites: The model's calls of its attention function.
        weights: The watch on its parameters and buffers.
        is_latent: Whether it has multi-head latent attention (MLA).
        rope_follows_length: Whether its rotary frequencies depend on a request's length.
        weight_moves: How often `check_unchanged` has found a weight replaced. Graphs from before that are stale.
    """

    def __init__(self, model: Any) -> None:
        self._model = model
        self._patches = Patches(model)
        self._users = 0
        self.is_latent: bool = model.config.model_type == "deepseek_v3"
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

    def check_unchanged(self) -> None:
        """Refuses changes that would bypass the cache or not fit it, and would give no error of their own.

        New values for the weights are welcome, also at new addresses. This runs before every step.

        Raises:
            InvalidInputError: The model has changed in such a way.
        """
        changed = []
        # Reading the flag from each module's dict takes half as long as reading the attribute.
        if any(map(dict.get, self._module_attributes, repeat("training"))):
            changed.append("training mode")
        if private.attention_implementation(self._model.config) != IMPLEMENTATION:
            changed.append("attn_implementation")
        weight_moves = self.weights.count_moves()
        if weight_moves != self.weight_moves:
            changed += self._misfits()
        if changed:
            raise InvalidInputError(
                f"the model's {' and '.join(changed)} changed while it was attached: detach() first"
            )
        self.weight_moves = weight_moves

    def _attach(self) -> None:
        model = self._model
        _check_config(model)
        self._patches.apply()
        with updated_buffers(model) as own_state:
            self.sites = probe(model, self._patches)
        _check_sites(model, self.sites.decoder, self.is_latent)
        if self.is_latent:
            for site in self.sites.decoder:
                self._patches.replace_forward(site.module, partial(latent_forward, site.module))
        self._patches.replace(model, _ATTRIBUTE, self)
        # These modules replace their frequencies only for long requests, which the probe has not shown them.
        for module in self._patches.length_dependent_ropes:
            own_state.update(BufferName(module, name) for name, _ in module.named_buffers(recurse=False))
        self.weights = WeightWatch(model, ignored=own_state)

    def _list_essential_modules(self) -> set[nn.Module]:
        """The modules that were patched or inspected. A replacement would be neither."""
        modules = set(self._patches.redirected_modules)
        for site in self.sites.decoder + self.sites.encoder:
            modules.add(site.module)
            if self.is_latent:
                modules.add(site.module.kv_b_proj)
        return modules

    def _misfits(self) -> list[str]:
        """What is wrong with a model in which tensors or modules were replaced."""
        misfits = []
        if _Frame.of(self._model) != self._frame:
            misfits.append("device, dtype or vocabulary")
        lost = self._essential_modules.difference(self._model.modules())
        return misfits + sorted({f"{type(module).__name__} module" for module in lost})


def _check_config(model: Any) -> None:
    """Refuses what a probe of four tokens would miss, or would report less clearly."""
    config = model.config.get_text_config(decoder=True)
    if not private.uses_attention_interface(model):
        raise UnsupportedError("its layers do not call Transformers' attention interface")
    if model.get_output_embeddings() is None:
        raise UnsupportedError("it has no language-model head; load it with AutoModelForCausalLM or a Seq2Seq class")
    if model.config.is_encoder_decoder and model.config.model_type not in _ENCODER_DECODERS:
        raise UnsupportedError(f"the supported encoder-decoders are {', '.join(_ENCODER_DECODERS)}")
    other_layer_types = set(getattr(config, "layer_types", None) or ()) - _ATTENTION_LAYER_TYPES
    if other_layer_types:
        raise UnsupportedError(f"it has layers of type {', '.join(sorted(other_layer_types))}")
    if private.is_stateful(model):
        raise UnsupportedError("it keeps recurrent state besides keys and values")
    if getattr(config, "attn_temperature_tuning", False):
        raise UnsupportedError("attn_temperature_tuning scales queries by their place in the batch")
    devices = {str(parameter.device) for parameter in model.parameters()}
    if len(devices) > 1:
        raise UnsupportedError(f"its weights are spread over {', '.join(sorted(devices))}")


def _check_sites(model: Any, sites: list[Site], is_latent: bool) -> None:
    """Refuses a decoder whose keys and values one cache cannot hold."""
    if not model.config.is_encoder_decoder and not all(site.mask.causal for site in sites):
        raise UnsupportedError("its attention is not causal, so its keys cannot be cached")
    if len({(site.head_dim, site.dtype) for site in sites}) > 1:
        raise UnsupportedError("its layers differ in head size or dtype")
    if not is_latent and sites[0].value_dim != sites[0].head_dim:
        raise UnsupportedError(f"its values have size {sites[0].value_dim} and its keys {sites[0].head_dim}")
    if is_latent and any(type(site.module.kv_b_proj) is not nn.Linear for site in sites):
        raise UnsupportedError("kv_b_proj is quantised or adapted, so it cannot be folded into the queries")
