"""PEFT's adapters. Those that change layers sit inside the Transformers model, so the wrapper can be left out."""

import copy
import json
from typing import Any

from torch import nn

from attnmux.errors import UnsupportedError

# These attributes of an adapted layer decide what it computes, and change without any change of a tensor.
_SWITCHES = ("active_adapters", "disable_adapters", "merged_adapters", "scaling")
# With these fields of its configuration, an adapter acts on what the wrapper finds out about each whole input.
_NEEDS_WRAPPER = {
    "is_prompt_learning": "puts virtual tokens before each prompt",
    "is_adaption_prompt": "adds attention over a prompt of its own",
    "alora_invocation_tokens": "acts only after its invocation tokens",
    "xlora_depth": "is mixed by a pass of its own over the whole input",
    "n_tasks": "is mixed by each input's task",
}


def unwrap(model: Any) -> Any:
    """The Transformers model inside a PEFT wrapper. Anything else is returned as it is.

    Raises:
        UnsupportedError: An adapter works only through the wrapper.
    """
    check_adapters(model)
    if hasattr(model, "peft_config") and hasattr(model, "get_base_model"):
        return model.get_base_model()
    return model


def check_adapters(model: Any) -> None:
    """Raises `UnsupportedError` if one of the model's adapters works only through PEFT's wrapper."""
    configs = getattr(model, "peft_config", None)
    if not isinstance(configs, dict):
        return
    for name, config in configs.items():
        for field, reason in _NEEDS_WRAPPER.items():
            if getattr(config, field, None):
                raise UnsupportedError(f"PagedModel cannot run {type(model).__name__}: its adapter {name!r} {reason}")


class AdapterSwitches:
    """Which adapters of a model were switched on at one moment, and how strongly."""

    def __init__(self, model: nn.Module) -> None:
        self._switches: list[tuple[nn.Module, str]] = []
        for module in model.modules():
            # A whole model has a method of this name, and an adapted layer has a flag.
            if isinstance(getattr(module, "disable_adapters", None), bool):
                self._switches += [(module, name) for name in _SWITCHES if hasattr(module, name)]
        self._old_values = [copy.copy(value) for value in self._read()]

    def have_changed(self) -> bool:
        """Whether an adapter has since been selected, disabled, merged or scaled."""
        return self._read() != self._old_values

    def describe(self) -> str:
        """The switches as text, which is the same in every process. It is empty for a model without adapters."""
        return "".join(json.dumps(value, default=str, sort_keys=True) for value in self._old_values)

    def _read(self) -> list[object]:
        return [getattr(module, name) for module, name in self._switches]
