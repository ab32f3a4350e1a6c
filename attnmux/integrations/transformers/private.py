"""Every use of Transformers' private names. Whoever needs one calls `check` first."""

from functools import cache

import transformers
from transformers import PreTrainedConfig, PreTrainedModel

from attnmux.errors import BackendUnavailableError

_MODEL_ATTRIBUTES = ("_can_set_attn_implementation", "_supports_sdpa")


@cache
def check() -> None:
    """Makes sure that the installed Transformers still has these names. A lost one could otherwise go unnoticed.

    Raises:
        BackendUnavailableError: One is gone, or no longer works.
    """
    missing = [f"PreTrainedModel.{name}" for name in _MODEL_ATTRIBUTES if not hasattr(PreTrainedModel, name)]
    config = PreTrainedConfig()
    set_attention_implementation(config, "attnmux")
    if getattr(config, "_attn_implementation", None) != "attnmux":
        missing.append("PreTrainedConfig._attn_implementation_internal")
    if missing:
        raise BackendUnavailableError(
            f"Transformers {transformers.__version__} lacks {', '.join(missing)}, which attnmux relies on: "
            "upgrade attnmux, or install an earlier Transformers"
        )


def attention_implementation(config: PreTrainedConfig) -> str | None:
    """The name under which the layers that have this configuration look up their attention function."""
    name: str | None = config._attn_implementation
    return name


def set_attention_implementation(config: PreTrainedConfig, name: str) -> None:
    """Sets it for this configuration alone. The public setter also reaches sub-configurations, which may be shared."""
    config._attn_implementation_internal = name


def uses_attention_interface(model: PreTrainedModel) -> bool:
    """Whether the model's layers look up their attention function, as far as Transformers can tell."""
    return model._can_set_attn_implementation()


def is_stateful(model: PreTrainedModel) -> bool:
    """Whether the model declares recurrent state. Not every version has this flag; the probe finds the state too."""
    return bool(getattr(model, "_is_stateful", False))


def supports_sdpa(model_class: type[PreTrainedModel]) -> bool:
    """Whether Transformers tests the model with torch's scaled dot-product attention (SDPA)."""
    return model_class._supports_sdpa
