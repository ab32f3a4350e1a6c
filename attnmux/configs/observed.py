"""Asking Transformers which rotation each layer of a model applies, by running a copy of it that has no weights.

A configuration does not tell: some families have a `rope_theta` and rotate nothing, or rotate only in some layers. In
the copy, every weight is one number and every projection gives ones. A layer's keys are then alike for all tokens until
it rotates them, and a pair of equal values turns into `cos - sin` and `cos + sin`.
"""

import copy
import json
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from attnmux.configs.reader import TEXT_SECTIONS, as_mapping

# Three tokens' positions along time, height and width. Text has the first of these for all three.
POSITIONS = np.array([[0, 1, 500], [0, 2, 300], [0, 3, 100]])

_IMPLEMENTATION = "attnmux_observer"
_MAX_LAYERS = 1024
_TOLERANCE = 5e-4  # Transformers computes its angles in float32.
_MATRIX_PRODUCTS = (torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.bmm, torch.mm)


@dataclass(frozen=True)
class ObservedLayer:
    """What one attention layer did to its keys.

    Attributes:
        index: The layer's index in the model.
        layer_type: Its entry in the configuration's `layer_types`, or None.
        ratios: `[tokens, head size]`: each value of a token's key, over that value at position 0.
    """

    index: int
    layer_type: str | None
    ratios: NDArray[np.float64]

    @property
    def rotates(self) -> bool:
        """Whether the keys depend on the position."""
        return not np.allclose(self.ratios, 1, rtol=0, atol=_TOLERANCE)

    def turns_by(self, angles: NDArray[np.float64]) -> bool:
        """Whether the layer turned pairs of values by these `[tokens, pairs]` angles, wherever in a head they lie."""
        tokens, head_size = self.ratios.shape
        num_unrotated = head_size - 2 * angles.shape[1]
        if num_unrotated < 0:
            return False
        parts = [np.cos(angles) - np.sin(angles), np.cos(angles) + np.sin(angles), np.ones((tokens, num_unrotated))]
        expected = np.concatenate(parts, axis=1)
        return np.allclose(np.sort(self.ratios), np.sort(expected), rtol=0, atol=_TOLERANCE)


@dataclass(frozen=True)
class Observation:
    """What the model did.

    Attributes:
        layers: Its attention layers.
        layer_types: The types of all its layers, as Transformers fills them in. It is empty if they have none.
        declared_fields: The names that its configuration class declares. What they do has been observed.
    """

    layers: tuple[ObservedLayer, ...]
    layer_types: tuple[str, ...]
    declared_fields: frozenset[str]


@dataclass(frozen=True)
class Failure:
    """Why the model could not be observed, in a few words for an error message."""

    cause: str


def transformers_has(model_type: str) -> bool:
    """Whether Transformers is installed and has a model of this type."""
    try:
        from transformers import CONFIG_MAPPING
    except ImportError:
        return False
    return model_type in CONFIG_MAPPING


def with_transformers_defaults(config: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """Fills in what a configuration omits. It gives None if Transformers is not installed, or cannot read it."""
    try:
        return as_mapping(_transformers_config(copy.deepcopy(dict(config))))
    except Exception:  # Its configuration classes can fail in any way.
        return None


def observe(config: Mapping[str, Any], three_axes: bool) -> Observation | Failure:
    """Runs the language model that a configuration describes. It takes about a second, and is remembered.

    Args:
        config: The configuration as it was written.
        three_axes: Whether to give the model all of `POSITIONS`, as multimodal RoPE takes them.

    Returns:
        What it did, or why Transformers cannot run it in this way.
    """
    # The language model alone is built sooner, but Transformers can build some only as a part of the whole.
    for name in TEXT_SECTIONS:
        section = as_mapping(config.get(name) or {}, name)
        if "model_type" in section:
            outcome = observe(section, three_axes)
            if isinstance(outcome, Observation):
                return outcome
    try:
        text = json.dumps(config, default=str)
    except (TypeError, ValueError) as error:
        return Failure(str(error))
    return _observe(text, three_axes)


@lru_cache(maxsize=16)
def _observe(text: str, three_axes: bool) -> Observation | Failure:
    try:
        # Building a model draws random numbers, which must not disturb the caller's.
        with torch.random.fork_rng(devices=[]), torch.device("cpu"), torch.no_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return _run(_weightless_model(json.loads(text)), three_axes)
    except Exception as error:  # A model can fail on such weights in any way.
        return Failure(f"{type(error).__name__}: {' '.join(str(error).split()):.200}")


def _transformers_config(fields: dict[str, Any]) -> Any:
    """Builds Transformers' object from fields that it may change."""
    import transformers

    config_class: Any = transformers.CONFIG_MAPPING[fields.pop("model_type")]
    if not hasattr(config_class, "vocab_size") and not set(TEXT_SECTIONS) & config_class.sub_configs.keys():
        raise LookupError("it is no language model")  # Some vision models would fetch a backbone.
    for name in ("auto_map", "quantization_config"):
        fields.pop(name, None)
    return config_class(**fields)


def _weightless_model(fields: dict[str, Any]) -> Any:
    import transformers

    transformers.AttentionInterface.register(_IMPLEMENTATION, _record_keys)
    config = _transformers_config(fields)
    text_config = config.get_text_config()
    if text_config.num_hidden_layers > _MAX_LAYERS:
        raise LookupError("it has too many layers to run")
    for name in ("chunk_size", "mamba_chunk_size"):
        if hasattr(text_config, name):
            setattr(text_config, name, POSITIONS.shape[1])  # Mamba pads its input to a chunk, at a quadratic cost.
    is_whole_model = type(text_config) not in transformers.MODEL_MAPPING
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(
            config if is_whole_model else text_config,
            attn_implementation=_IMPLEMENTATION,
            experts_implementation="eager",
            dtype=torch.float32,
        )
    if is_whole_model:
        model = model.get_decoder()
    _fill_in(model)
    return model.eval()


def _fill_in(model: Any) -> None:
    """Gives a model on the meta device its real buffers, which hold the frequencies, and weights that take no room."""
    for module in model.modules():
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, torch.zeros_like(buffer, device="cpu"))
    model.initialize_weights()
    one = torch.ones((), dtype=torch.float32)
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            setattr(module, name, nn.Parameter(one.expand(parameter.shape), requires_grad=False))


def _run(model: Any, three_axes: bool) -> Observation | Failure:
    keys_by_layer: dict[int, Tensor] = {}
    for module in model.modules():
        vars(module)["attnmux_keys"] = keys_by_layer
    positions = torch.from_numpy(POSITIONS[:, None] if three_axes else POSITIONS[:1])
    tokens = torch.ones(1, POSITIONS.shape[1], dtype=torch.int64)
    with _ProjectionsGiveOnes():
        model(input_ids=tokens, position_ids=positions, use_cache=False)

    layer_types = tuple(getattr(model.config, "layer_types", None) or ())
    layers = []
    for index, keys in keys_by_layer.items():
        ratios = (keys / keys[0]).double().numpy()
        if not np.isfinite(ratios).all():
            return Failure(f"the keys of layer {index} vanish on such weights")
        layers.append(ObservedLayer(index, layer_types[index] if layer_types else None, ratios))
    if not layers:
        return Failure("no layer calls Transformers' attention interface")
    return Observation(tuple(layers), layer_types, frozenset(dir(type(model.config))))


def _record_keys(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *args: object, **kwargs: object
) -> tuple[Tensor, None]:
    """Stands in for attention, and notes the keys of the first head."""
    keys_by_layer = vars(module)["attnmux_keys"]
    index = getattr(module, "layer_idx", None)
    keys_by_layer.setdefault(len(keys_by_layer) if index is None else index, key[0, 0])
    batch, heads, tokens, _ = query.shape
    return query.new_ones(batch, tokens, heads, value.shape[3]), None


class _ProjectionsGiveOnes(TorchFunctionMode):
    """Skips every product with a weight matrix, which would take as long as in the real model."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is nn.functional.linear:
            x, weight = args[:2]
            return x.new_ones(*x.shape[:-1], weight.shape[0])
        if func in _MATRIX_PRODUCTS and args[1].ndim >= 2 and not any(args[1].stride()):
            x, weight = args[:2]
            return x.new_ones(torch.matmul(x.to("meta"), weight.to("meta")).shape)
        return func(*args, **(kwargs or {}))
