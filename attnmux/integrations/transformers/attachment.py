"""Deciding whether a model can run on pages, and holding its patches for as long as some `PagedModel` uses it."""

from functools import partial
from typing import Any, NoReturn

import torch
from torch import nn
from transformers import PreTrainedModel

from attnmux.errors import InvalidInputError, UnsupportedError
from attnmux.integrations.transformers.latent import latent_forward
from attnmux.integrations.transformers.patches import Patches
from attnmux.integrations.transformers.probe import Layout, probe

_ENCODER_DECODERS = ("bart", "t5", "whisper")
_ATTENTION_LAYER_TYPES = {"full_attention", "sliding_attention", "chunked_attention", "attention"}
_ATTRIBUTE = "_attnmux_attachment"


class Attachment:
    def __init__(self, model: Any) -> None:
        self._model, self._patches = model, Patches(model)
        self._users = 0
        self.is_latent = model.config.model_type == "deepseek_v3"
        try:
            _check_config(model)
            self._patches.apply()
            self.layout = probe(model, self._patches)
            _check_layout(model, self.layout, self.is_latent)
            if self.is_latent:
                for site in self.layout.decoder:
                    self._patches.replace(site.module, "forward", partial(latent_forward, site.module))
            self._patches.replace(model, _ATTRIBUTE, self)
        except BaseException as error:
            self._patches.undo()
            if not isinstance(error, Exception) or isinstance(error, torch.OutOfMemoryError):
                raise
            reason = error if isinstance(error, UnsupportedError) else f"it fails on a packed batch with {error!r}"
            raise UnsupportedError(f"PagedModel cannot run {type(model).__name__}: {reason}") from error
        self.rope_follows_length = self._patches.rope_follows_length
        self._modules = list(model.modules())
        self._state = self._read_state()

    def __reduce__(self) -> NoReturn:
        raise InvalidInputError("an attached model cannot be copied or pickled: detach() its PagedModel first")

    @classmethod
    def acquire(cls, model: Any) -> "Attachment":
        if not isinstance(model, PreTrainedModel):
            raise InvalidInputError(f"model must be a Transformers PreTrainedModel, got {type(model).__name__}")
        attachment: Attachment = getattr(model, _ATTRIBUTE, None) or cls(model)
        attachment._users += 1
        return attachment

    def release(self) -> None:
        self._users -= 1
        if not self._users:
            self._patches.undo()

    def check_unchanged(self) -> None:
        """Each of these would bypass the cache, or leave a graph with the old weights, and give no error."""
        if changed := [name for name, value in self._read_state().items() if value != self._state[name]]:
            raise InvalidInputError(
                f"the model's {' and '.join(changed)} changed while it was attached: detach() first"
            )

    def _read_state(self) -> dict[str, Any]:
        model = self._model
        return {
            "training mode": [module.training for module in self._modules],
            "attn_implementation": model.config._attn_implementation,
            "head": model.get_output_embeddings(),
            "weights' address": model.get_input_embeddings().weight.data_ptr(),
        }


def _check_config(model: Any) -> None:
    """Refuses what a probe of four tokens would miss, or would report less clearly."""
    config = model.config.get_text_config(decoder=True)
    if not model._can_set_attn_implementation():
        raise UnsupportedError("its layers do not call Transformers' attention interface")
    if model.get_output_embeddings() is None:
        raise UnsupportedError("it has no language-model head; load it with AutoModelForCausalLM or a Seq2Seq class")
    if model.config.is_encoder_decoder and model.config.model_type not in _ENCODER_DECODERS:
        raise UnsupportedError(f"the supported encoder-decoders are {', '.join(_ENCODER_DECODERS)}")
    if others := set(getattr(config, "layer_types", None) or ()) - _ATTENTION_LAYER_TYPES:
        raise UnsupportedError(f"it has layers of type {', '.join(sorted(others))}")
    if getattr(model, "_is_stateful", False):
        raise UnsupportedError("it keeps recurrent state besides keys and values")
    if getattr(config, "attn_temperature_tuning", False):
        raise UnsupportedError("attn_temperature_tuning scales queries by their place in the batch")
    if len(devices := {str(parameter.device) for parameter in model.parameters()}) > 1:
        raise UnsupportedError(f"its weights are spread over {', '.join(sorted(devices))}")


def _check_layout(model: Any, layout: Layout, is_latent: bool) -> None:
    sites = layout.decoder
    if not model.config.is_encoder_decoder and not all(site.visibility.causal for site in sites):
        raise UnsupportedError("its attention is not causal, so its keys cannot be cached")
    if len({(site.head_dim, site.dtype) for site in sites}) > 1:
        raise UnsupportedError("its layers differ in head size or dtype")
    if not is_latent and sites[0].value_dim != sites[0].head_dim:
        raise UnsupportedError(f"its values have size {sites[0].value_dim} and its keys {sites[0].head_dim}")
    if is_latent and any(type(site.module.kv_b_proj) is not nn.Linear for site in sites):
        raise UnsupportedError("kv_b_proj is quantised or adapted, so it cannot be folded into the queries")
