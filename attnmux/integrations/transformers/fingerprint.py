"""What a saved request records of the model that computed it, so that no other model goes on from its keys.

Files hold these values, so the way in which they are computed must never change.
"""

import hashlib
import json
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from attnmux.arrays import Ints
from attnmux.integrations.transformers.adapters import AdapterSwitches
from attnmux.integrations.transformers.weights import WeightWatch
from attnmux.saving import StateFileError

# These fields of a configuration say where it came from or what a call returns, and have no effect on any key.
_IGNORED_FIELDS = {
    *("transformers_version", "architectures", "model_type", "dtype", "torch_dtype", "use_cache", "return_dict"),
    *("id2label", "label2id", "problem_type", "bos_token_id", "eos_token_id", "pad_token_id", "initializer_range"),
}
# A sum of so many products of 16 and 24 bits fits 64 bits.
_WORDS_PER_SUM = 2**22


class Fingerprint:
    """A model's settings and a digest of its weights. The digest is computed when it is needed, once for each change.

    Args:
        model: The model.
        weights: The watch on its weights.
        layer_options: The options of its attnmux layers.
    """

    def __init__(self, model: Any, weights: WeightWatch, layer_options: dict[str, Any]) -> None:
        self._model = model
        self._weights = weights
        self._layer_options = layer_options
        self._digests: dict[int, str] = {}  # The latest one, by the count of changes that it was made at.

    def notes(self) -> dict[str, Any]:
        """The fingerprint as JSON."""
        return {"settings": self._settings(), "weights": self._digest()}

    def check(self, notes: dict[str, Any]) -> None:
        """Compares a saved request's notes with this model. A setting that either side lacks is passed over.

        Raises:
            StateFileError: They have no fingerprint, or that of another model.
        """
        saved = notes.get("settings")
        if not isinstance(saved, dict) or "weights" not in notes:
            raise StateFileError("the state has no model's fingerprint, so no PagedModel saved it")
        for name, value in self._settings().items():
            if saved.get(name, value) != value:
                raise StateFileError(
                    f"the state was computed with {name}={saved[name]:.80}, and here it is {value:.80}"
                )
        if notes["weights"] != self._digest():
            raise StateFileError("the state was computed with other weights, or with other adapters switched on")

    def _settings(self) -> dict[str, str]:
        settings = dict(_flatten(json.loads(self._model.config.to_json_string(use_diff=False)), prefix="config."))
        settings["dtype"] = str(self._model.dtype)
        for name in ("quant_config", "sparse"):
            settings[name] = json.dumps(self._layer_options.get(name), default=_given_fields, sort_keys=True)
        return settings

    def _digest(self) -> str:
        changes = self._weights.count_changes()
        if changes not in self._digests:
            self._digests = {changes: digest_weights(self._model)}
        return self._digests[changes]


def digest_weights(model: Any) -> str:
    """A SHA-256 of each tensor's name, shape and weighted sums. The model's own device makes the sums."""
    digest = hashlib.sha256(AdapterSwitches(model).describe().encode())
    factors = torch.from_numpy(_factors()).to(model.device)
    for name, tensor in sorted(model.state_dict().items()):
        if isinstance(tensor, Tensor):
            digest.update(f"{name} {list(tensor.shape)} {_weighted_sums(tensor, factors)}\n".encode())
    return digest.hexdigest()


def _weighted_sums(tensor: Tensor, factors: Tensor) -> list[int]:
    """Each 16-bit word has its own factor, so a sum changes with any one word, and with the words' order."""
    if not tensor.numel():
        return []
    words = tensor.detach().to_dense().reshape(-1).view(torch.uint8)
    if tensor.element_size() > 1:
        words = words.view(torch.int16)
    parts = words.tensor_split(list(range(_WORDS_PER_SUM, len(words), _WORDS_PER_SUM)))
    return torch.stack([(part.to(factors.device) * factors[: len(part)]).sum() for part in parts]).tolist()


@cache
def _factors() -> Ints:
    """Odd numbers of 24 bits that look random, and are the same everywhere."""
    stream = np.frombuffer(hashlib.shake_128(b"attnmux weights").digest(4 * _WORDS_PER_SUM), "<u4")
    factors: Ints = (stream >> 8 | 1).astype(np.int64)
    return factors


def _flatten(fields: dict[str, Any], prefix: str) -> Iterator[tuple[str, str]]:
    """The settings of a configuration and of those within it, each as JSON."""
    for name, value in fields.items():
        if name in _IGNORED_FIELDS or name.startswith(("_", "output_attentions", "output_hidden", "output_router")):
            continue
        if isinstance(value, dict) and "model_type" in value:
            yield from _flatten(value, f"{prefix}{name}.")
        else:
            yield prefix + name, json.dumps(value, sort_keys=True)


def _given_fields(options: Any) -> dict[str, Any]:
    """Leaves the defaults out, so that a field which a later release adds changes no fingerprint."""
    fields: dict[str, Any] = options.model_dump(mode="json", exclude_defaults=True)
    return fields
