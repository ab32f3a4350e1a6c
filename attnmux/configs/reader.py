"""Reads a model's configuration, in the forms that people ship and save it, into plain and typed fields."""

import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from attnmux.errors import InvalidInputError

_MAX_FILE_BYTES = 2**26
_SECTIONS = ("thinker_config", "text_config", "llm_config", "language_config")
_ALIASES = {
    "n_embd": "hidden_size",
    "d_model": "hidden_size",
    "n_head": "num_attention_heads",
    "n_heads": "num_attention_heads",
    "num_kv_heads": "num_key_value_heads",
    "n_layer": "num_hidden_layers",
    "n_positions": "max_position_embeddings",
    "rotary_emb_base": "rope_theta",
    "global_rope_theta": "rope_theta",
    "local_rope_theta": "rope_local_base_freq",
    "rotary_pct": "partial_rotary_factor",
    "rope_pct": "partial_rotary_factor",
    "torch_dtype": "dtype",
    "type": "rope_type",
}
_TYPES: dict[str, type] = {
    name: kind
    for kind, names in {
        int: """hidden_size head_dim num_attention_heads num_key_value_heads num_hidden_layers rotary_dim
            max_position_embeddings original_max_position_embeddings mrope_section sliding_window max_window_layers
            attention_head_dim kv_channels q_lora_rank kv_lora_rank qk_rope_head_dim qk_nope_head_dim v_head_dim""",
        float: """rope_theta rope_local_base_freq partial_rotary_factor factor attention_factor mscale mscale_all_dim
            beta_fast beta_slow low_freq_factor high_freq_factor short_factor long_factor attn_logit_softcapping""",
        bool: "truncate mrope_interleaved use_sliding_window multi_query new_decoder_architecture alibi",
    }.items()
    for name in names.split()
}


def read_config(source: Any) -> dict[str, Any]:
    """The language model's fields from a config.json, its folder, a dict or an object.

    A nested `text_config` is flattened, null fields are dropped, older names become today's, and the numbers that
    attention needs are numbers even if the file quotes them.
    """
    fields = _clean(_load(Path(source)) if isinstance(source, str | os.PathLike) else _as_dict(source))
    for name in _SECTIONS:
        if name in fields:
            fields |= read_config(_as_dict(fields.pop(name), name))
    return fields


def _load(path: Path) -> Any:
    try:
        path = path / "config.json" if path.is_dir() else path
        with path.open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        raise InvalidInputError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
    if len(data) > _MAX_FILE_BYTES:
        raise InvalidInputError(f"{path} has more than {_MAX_FILE_BYTES >> 20} MiB, so it is no config.json")
    # Every field that matters here is ASCII, so a stray byte of some other encoding does no harm.
    text = data.decode(json.detect_encoding(data), errors="replace")
    if not text.strip():
        raise InvalidInputError(f"{path} is empty")
    try:
        return _as_dict(json.loads(text, object_pairs_hook=_without_conflicts), str(path))
    except InvalidInputError:
        raise
    except (ValueError, RecursionError) as error:
        raise InvalidInputError(f"{path} is not valid JSON: {error}") from None


def _without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    for name, value in pairs:
        if value is not result[name] and value != result[name]:
            raise InvalidInputError(f"the configuration gives {name} twice: {value!r:.40} and {result[name]!r:.40}")
    return result


def _as_dict(source: Any, name: str = "the configuration") -> Mapping[str, Any]:
    if isinstance(source, Mapping):
        return source
    if hasattr(source, "to_dict"):
        return _as_dict(source.to_dict(), name)
    known = [*_TYPES, *_ALIASES, *_SECTIONS, "model_type", "dtype", "rope_type", "rope_scaling", "rope_parameters"]
    known += ["layer_types", "sliding_window_pattern"]
    if fields := {field: getattr(source, field) for field in known if hasattr(source, field)}:
        return fields
    raise InvalidInputError(f"{name} must be an object with named fields, got {source!r:.80}")


def _clean(fields: Mapping[str, Any]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for name, value in sorted(fields.items(), key=lambda item: item[0] not in _ALIASES):  # today's names win
        if value is None or (isinstance(value, str) and not value.strip()):
            continue
        canonical = _ALIASES.get(name, name)
        if canonical in ("rope_scaling", "rope_parameters"):
            value = _clean(_as_dict(value, name))
            value |= {kind: _clean(each) for kind, each in value.items() if isinstance(each, Mapping)}
        elif canonical in _TYPES:
            convert = _TYPES[canonical]
            is_list = isinstance(value, list | tuple)
            value = [_typed(name, each, convert) for each in value] if is_list else _typed(name, value, convert)
        elif canonical in ("model_type", "rope_type", "dtype"):
            value = str(value).strip().lower().removeprefix("torch.")
        result[canonical] = value
    return result


def _typed(name: str, value: Any, kind: type) -> Any:
    text = str(value).strip().lower()
    if kind is bool:
        if text in ("true", "1", "false", "0"):
            return text in ("true", "1")
    else:
        try:
            number = float(text)
        except ValueError:
            number = math.nan
        if math.isfinite(number) and (kind is float or number.is_integer()):
            return kind(number)
    expected = {bool: "true or false", int: "a whole number", float: "a number"}[kind]
    raise InvalidInputError(f"{name} in the configuration must be {expected}, got {value!r:.80}")
