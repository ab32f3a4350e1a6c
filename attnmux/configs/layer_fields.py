"""The fields of one layer, in the models whose heads differ from layer to layer. Each family has its own spelling."""

from typing import NamedTuple

from attnmux.arrays import as_int
from attnmux.configs.families import family_of
from attnmux.configs.reader import Fields, as_mapping, positive_number, read_config
from attnmux.errors import InvalidInputError

FULL = "full_attention"
SLIDING = "sliding_attention"

_MAX_LAYERS = 2**12
_SIZES = ("num_attention_heads", "num_key_value_heads", "head_dim", "v_head_dim")
_BY_INDEX = ("num_attention_heads_per_layer", "block_configs", "per_layer_config")


class ListedLayer(NamedTuple):
    """What a configuration tells a layer by. Either is None if it is not stated."""

    layer_idx: int | None
    layer_type: str | None


def layer_types_of(fields: Fields) -> list[str]:
    """Each layer's type. The list is empty if the configuration does not give them one by one."""
    if "layer_types" in fields:
        return [str(layer_type).strip().lower() for layer_type in _listed(fields, "layer_types")]
    if "hybrid_layer_pattern" in fields and "sliding_window" in fields:
        return [SLIDING if slides else FULL for slides in _listed(fields, "hybrid_layer_pattern")]
    return []


def stated_type_of(fields: Fields, layer_idx: int) -> str | None:
    """One layer's type, or None if the configuration does not tell it."""
    layer_types = layer_types_of(fields)
    num_layers = len(layer_types) or fields.get("num_hidden_layers")
    if isinstance(num_layers, int) and layer_idx >= num_layers:
        raise InvalidInputError(f"layer_idx must be below the model's {num_layers} layers, got {layer_idx}")
    if layer_types:
        return layer_types[layer_idx]
    if family_of(fields) == "gemma3":  # Its first files give only the period of the full layers.
        period = as_int(fields["sliding_window_pattern"], "sliding_window_pattern", 1)
        return SLIDING if (layer_idx + 1) % period else FULL
    return None


def list_layers(fields: Fields) -> list[ListedLayer]:
    """The model's layers. If the configuration does not tell them apart, one stands for all."""
    layer_types = layer_types_of(fields)
    if layer_types:
        return [ListedLayer(index, layer_type) for index, layer_type in enumerate(layer_types)]
    if not any(name in fields for name in _BY_INDEX):
        return [ListedLayer(None, None)]
    num_layers = positive_number(fields, "num_hidden_layers")
    if num_layers > _MAX_LAYERS:
        raise InvalidInputError(f"num_hidden_layers in the configuration must be up to {_MAX_LAYERS}, got {num_layers}")
    layers = []
    for index in range(num_layers):
        attention = _block_attention(fields, index)
        if not attention.get("no_op") and not attention.get("replace_with_linear"):
            layers.append(ListedLayer(index, None))
    if not layers:
        raise InvalidInputError("none of the configuration's block_configs has attention")
    return layers


def fields_of_layer(fields: Fields, layer: ListedLayer) -> Fields:
    """The model's fields, with what the configuration says of this layer and of its type in their place."""
    result = fields | _fields_of_type(fields, layer.layer_type)
    if layer.layer_idx is not None:
        result |= _fields_of_index(fields, layer.layer_idx)
    return result


def _fields_of_type(fields: Fields, layer_type: str | None) -> Fields:
    own: Fields = {}
    if layer_type == SLIDING:
        if family_of(fields) == "mimo_v2_flash":  # Transformers has this in its code, and not in the configuration.
            own["num_key_value_heads"] = 2 * positive_number(fields, "num_key_value_heads")
        own |= {name: fields[f"swa_{name}"] for name in _SIZES if f"swa_{name}" in fields}
    # These are Gemma 4's names, which Transformers turns into a per_layer_config.
    if layer_type == FULL and "per_layer_config" not in fields:
        if "global_head_dim" in fields:
            own["head_dim"] = fields["global_head_dim"]
        if "num_global_key_value_heads" in fields and fields.get("attention_k_eq_v", True):
            own["num_key_value_heads"] = fields["num_global_key_value_heads"]
    return own


def _fields_of_index(fields: Fields, layer_idx: int) -> Fields:
    own: Fields = {}
    if "num_attention_heads_per_layer" in fields:
        own["num_attention_heads"] = _entry(fields, "num_attention_heads_per_layer", layer_idx)
    attention = _block_attention(fields, layer_idx)
    if "n_heads_in_group" in attention:
        group = positive_number(attention, "n_heads_in_group")
        own["num_key_value_heads"] = positive_number(fields, "num_attention_heads") // group
    for key, overrides in as_mapping(fields.get("per_layer_config", {}), "per_layer_config").items():
        if not str(key).strip().isdecimal():
            raise InvalidInputError(f"the keys of per_layer_config must be layers' indices, got {key!r:.80}")
        if int(str(key)) == layer_idx:
            own |= read_config(as_mapping(overrides, "each of per_layer_config"))
    return own


def _block_attention(fields: Fields, layer_idx: int) -> Fields:
    """What Nemotron's searched architectures say of a block's attention, which some blocks lack."""
    if "block_configs" not in fields:
        return {}
    block = as_mapping(_entry(fields, "block_configs", layer_idx), "each of block_configs")
    return read_config(as_mapping(block.get("attention") or {}, "a block's attention"))


def _entry(fields: Fields, name: str, layer_idx: int) -> object:
    values = _listed(fields, name)
    if layer_idx >= len(values):
        raise InvalidInputError(
            f"{name} in the configuration has {len(values)} entries, and none for layer {layer_idx}"
        )
    return values[layer_idx]


def _listed(fields: Fields, name: str) -> list[object]:
    values = fields[name]
    if not isinstance(values, list | tuple):
        raise InvalidInputError(f"{name} in the configuration must be a list, got {values!r:.80}")
    return list(values)
