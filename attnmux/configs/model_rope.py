"""Finding the rotary embedding that a model applies. The result is right, or there is an error.

The configuration's fields give the embedding. Unless its family is well known, they are then checked against what the
model does in Transformers. For a family that Transformers lacks, they are believed if they leave no room for doubt.
"""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from attnmux.configs.families import WITHOUT_ROPE, family_of, is_well_known, read_with_defaults
from attnmux.configs.frequencies import axis_of_pair, frequencies
from attnmux.configs.layer_fields import ListedLayer, fields_of_layer, layer_types_of, list_layers, stated_type_of
from attnmux.configs.observed import POSITIONS, Failure, Observation, ObservedLayer, observe, transformers_has
from attnmux.configs.reader import Fields, load_config
from attnmux.configs.rope_fields import (
    check_neox_names,
    check_one_section,
    check_top_level,
    rope_keywords,
    rope_section,
    sections_by_layer_type,
)
from attnmux.errors import InvalidInputError, UnsupportedError

if TYPE_CHECKING:
    from attnmux.configs.rope import RopeParams

_Rope = TypeVar("_Rope", bound="RopeParams")

# Each of these says that a model has layers of several kinds, of which some may have no RoPE.
_LAYER_PATTERNS = (
    *("sliding_window_pattern", "hybrid_override_pattern", "hybrid_layer_pattern", "attn_layer_period"),
    *("attention_chunk_size", "global_attn_every_n_layers"),
)
_RECURRENT_TYPES = ("linear_attention", "mamba", "conv")


def model_rope(
    build: Callable[..., _Rope], source: Any, layer_type: str | None, layer_idx: int | None, optional: bool
) -> _Rope | None:
    """Does the work of `RopeParams.from_config`. `build` makes the result from its keywords."""
    config = load_config(source)
    fields = read_with_defaults(config)
    family = family_of(fields)
    if layer_idx is not None:
        layer_type = _agreed_type(stated_type_of(fields, layer_idx), layer_type, layer_idx)
    if family in WITHOUT_ROPE or fields.get("alibi") or layer_type in _RECURRENT_TYPES:
        _no_rope(fields, optional)
        return None

    check_one_section(fields)
    check_neox_names(fields, config)
    is_unfamiliar = bool(family) and not is_well_known(fields)
    can_ask = is_unfamiliar and transformers_has(fields["model_type"])
    outcome = observe(config, three_axes=False) if can_ask else None
    observation = outcome if isinstance(outcome, Observation) else None
    if observation is not None and layer_idx in _recurrent_layers(observation):
        _no_rope(fields, optional)
        return None

    layers = [] if observation is None else _chosen_layers(fields, observation, layer_type, layer_idx)
    if layers and layer_idx is not None:
        layer_type = layers[0].layer_type or layer_type
    rotates_nothing = observation is not None and not any(layer.rotates for layer in layers)
    if rotates_nothing and optional:
        return None

    rope = build(**_common_keywords(fields, layer_type, layer_idx))
    if rope.short_mscale is not None and family != "phimoe" and (can_ask or is_well_known(fields)):
        raise UnsupportedError(f"the configuration has short_mscale and long_mscale, which {family} models ignore")
    if rotates_nothing:
        _no_rope(fields, optional)
    if observation is not None:
        check_top_level(fields, accounted_for=observation.declared_fields)
        _check_all_rotate(layers)
        _check_angles(rope, layers, config)
        return rope
    if isinstance(outcome, Failure):
        raise UnsupportedError(
            f"this {fields['model_type']} model could not be run without weights to check its RoPE ({outcome.cause}); "
            "to have its fields read as they stand, leave out model_type"
        )
    check_top_level(fields, accounted_for=())
    if is_unfamiliar:
        _check_layers_are_alike(fields)
    return rope


def _common_keywords(fields: Fields, layer_type: str | None, layer_idx: int | None) -> Fields:
    """The keywords of `RopeParams` for the layers that the caller asks about, whose heads may differ in size."""
    layers = [ListedLayer(layer_idx, layer_type)]
    if layer_idx is None:
        listed = list_layers(fields)
        layers = [layer for layer in listed if layer.layer_type == layer_type]
        if not layers:
            layers = [layer._replace(layer_type=layer.layer_type or layer_type) for layer in listed]
    found = []
    for layer in layers:
        own = fields_of_layer(fields, layer)
        found.append(rope_keywords(own, rope_section(own, layer_type)))
    if any(keywords != found[0] for keywords in found):
        raise InvalidInputError("this model's RoPE differs by layer, as its heads do: pass a layer_type or a layer_idx")
    return found[0]


def _no_rope(fields: Fields, optional: bool) -> None:
    if not optional:
        raise InvalidInputError(
            f"this {fields.get('model_type', 'ALiBi')} model has no rotary embedding in these layers; "
            "pass optional=True to get None for them"
        )


def _agreed_type(stated: str | None, given: str | None, layer_idx: int) -> str | None:
    if stated and given and stated != given:
        raise InvalidInputError(f"layer {layer_idx} is of type {stated!r}, not {given!r}: give layer_idx alone")
    return stated or given


def _recurrent_layers(observation: Observation) -> list[int]:
    """A file may leave these to a field of its family's own, such as LFM2's `full_attn_idxs`."""
    return [index for index, layer_type in enumerate(observation.layer_types) if layer_type in _RECURRENT_TYPES]


def _chosen_layers(
    fields: Fields, observation: Observation, layer_type: str | None, layer_idx: int | None
) -> list[ObservedLayer]:
    """The layers that the caller asks about. If the model has no such type, the answer must hold for all."""
    if layer_idx is None:
        layers = [layer for layer in observation.layers if layer.layer_type == layer_type]
        seen_types = {layer.layer_type for layer in observation.layers}
        if not layers and layer_type in layer_types_of(fields) and seen_types <= set(layer_types_of(fields)):
            raise InvalidInputError(f"layer_type={layer_type!r} is that of none of the model's attention layers")
        return layers or list(observation.layers)
    layers = [layer for layer in observation.layers if layer.index == layer_idx]
    if not layers:
        raise InvalidInputError(f"layer_idx={layer_idx} is none of the model's attention layers")
    return layers


def _check_all_rotate(layers: list[ObservedLayer]) -> None:
    unrotated = [layer.index for layer in layers if not layer.rotates]
    if unrotated:
        raise InvalidInputError(
            f"this model's RoPE differs by layer, as layers {unrotated} have none: "
            "pass a layer_type or a layer_idx, and optional=True"
        )


def _check_angles(rope: "RopeParams", layers: list[ObservedLayer], config: Mapping[str, Any]) -> None:
    positions = np.broadcast_to(POSITIONS[0][:, None], (POSITIONS.shape[1], rope.dim // 2))
    if rope.mrope_section is not None:
        # Text alone does not show which axis each frequency follows.
        positions = POSITIONS[axis_of_pair(rope)].T
        observation = observe(config, three_axes=True)
        if isinstance(observation, Failure):
            raise UnsupportedError("the configuration has an mrope_section, but its model takes no three positions")
        indices = {layer.index for layer in layers}
        layers = [layer for layer in observation.layers if layer.index in indices]
    length = int(POSITIONS.max()) + 1
    if rope.scale_type == "dynamic" and length > (rope.max_positions or 0):
        return  # The model has stretched its frequencies for this length, so they cannot be compared.
    angles = positions * frequencies(rope, long=length > (rope.original_max_positions or 0))
    for layer in layers:
        if not layer.turns_by(angles):
            raise UnsupportedError(
                f"in Transformers, layer {layer.index} of this model rotates otherwise than attnmux reads its fields "
                f"(dim={rope.dim}, theta={rope.theta:g}, scale_type={rope.scale_type}); build RopeParams yourself"
            )


def _check_layers_are_alike(fields: Fields) -> None:
    """Refuses a model with several kinds of layer, unless it states the RoPE of each kind."""
    if sections_by_layer_type(fields):
        return
    if len(set(layer_types_of(fields))) > 1 or any(name in fields for name in _LAYER_PATTERNS):
        raise UnsupportedError(
            f"this {family_of(fields)} model has several kinds of layer, and no installed Transformers has it to show "
            "which of them rotate; if all do, leave out model_type"
        )
