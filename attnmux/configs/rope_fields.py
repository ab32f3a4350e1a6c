"""From a configuration's fields to the keywords of `RopeParams`. Whatever would have to be ignored is refused."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from attnmux.configs.families import DEFAULT_MROPE_SECTIONS, WELL_KNOWN, family_of, head_dim_of, read_with_defaults
from attnmux.configs.reader import Fields, positive_number
from attnmux.errors import InvalidInputError, UnsupportedError

# The key is a configuration's rope_type, and the value is the `RotaryScalingType`.
_SCALINGS = {
    "default": "none",
    "mrope": "none",
    "proportional": "none",
    "su": "longrope",
    "linear": "linear",
    "dynamic": "dynamic",
    "llama3": "llama3",
    "yarn": "yarn",
    "longrope": "longrope",
}
# These fields have the same names in a configuration and in `RopeParams`.
_SCALING_FIELDS = {
    "llama3": ("low_freq_factor", "high_freq_factor"),
    "yarn": ("mscale", "mscale_all_dim", "beta_fast", "beta_slow", "truncate", "attention_factor"),
    "longrope": ("short_factor", "long_factor", "attention_factor", "short_mscale", "long_mscale"),
}
_ANY_SCALING_FIELDS = {name for names in _SCALING_FIELDS.values() for name in names}
_SECTION_FIELDS = _ANY_SCALING_FIELDS | {
    *("rope_type", "rope_theta", "factor", "partial_rotary_factor", "mrope_section", "mrope_interleaved"),
    *("max_position_embeddings", "original_max_position_embeddings", "finetuned"),
}

# A top-level field whose name has one of these words says something about the rotation.
_ROPE_WORDS = {"rope", "mrope", "longrope", "nope", "rotary", "yarn", "ntk"}
_READ_AT_TOP_LEVEL = {
    *("rope_theta", "rope_scaling", "rope_parameters", "rope_local_base_freq", "mrope_interleaved"),
    *("partial_rotary_factor", "rotary_dim", "qk_rope_head_dim", "qk_nope_head_dim"),
}
# With these values, a field only confirms that the model has ordinary RoPE.
_HARMLESS_VALUES = {
    "rotary": ("true",),
    "use_rope": ("true",),
    "use_mrope": ("false",),
    "rotary_scaling_factor": ("1", "1.0"),
    "position_embedding_type": ("rope", "rotary", "rope_gpt_neox", "rope_gptj"),
    "position_embeddings_type": ("rope", "rotary"),
}
# Fields with these endings choose which values pair up, and that is no part of `RopeParams`.
_PAIRING_SUFFIXES = ("_interleave", "_interleaved", "_traditional")
_NEOX_NAMES = {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"}


def rope_section(fields: Fields, layer_type: str | None) -> Fields:
    """The fields that describe the RoPE of one type of layer, or that of all layers if `layer_type` is None."""
    sections = sections_by_layer_type(fields)
    if not sections:
        # A second theta is for some kind of layer that we cannot tell. In the section, it is refused as unknown.
        other_thetas = {name: value for name, value in fields.items() if str(name).endswith("_rope_theta")}
        return _whole_section(fields) | other_thetas
    if layer_type in sections:
        return sections[layer_type]
    first = next(iter(sections.values()))
    if layer_type is None and all(section == first for section in sections.values()):
        return first
    raise InvalidInputError(
        f"this model's RoPE differs by layer: layer_type must be one of {', '.join(sections)}, got {layer_type!r}"
    )


def sections_by_layer_type(fields: Fields) -> dict[str, Fields]:
    """Each type of layer's own RoPE fields. It is empty if the configuration has one RoPE for all layers."""
    section = _whole_section(fields)
    sections = {name: value for name, value in section.items() if isinstance(value, dict)}
    if sections:
        loose = sorted(section.keys() - sections.keys() - {"rope_type"})
        if loose:
            raise InvalidInputError(f"the configuration's RoPE is per layer type, but {', '.join(loose)} is in none")
        return sections
    if "rope_local_base_freq" in fields:
        return {"full_attention": section, "sliding_attention": {"rope_theta": fields["rope_local_base_freq"]}}
    if "swa_rope_theta" in fields and not section:  # With a scaling, it would be unclear which layers have that.
        return {"full_attention": {}, "sliding_attention": {"rope_theta": fields["swa_rope_theta"]}}
    if fields.get("model_type") == "olmo3":  # Its sliding layers are not scaled.
        unscaled = {name: value for name, value in section.items() if name == "rope_theta"}
        return {"full_attention": section, "sliding_attention": unscaled}
    return {}


def rope_keywords(fields: Fields, section: Fields) -> Fields:
    """Gives the keywords of `RopeParams` for one of a configuration's RoPE sections."""
    scaling = _scaling(fields, section)
    merged = fields | section
    if "rope_theta" in merged and merged["rope_theta"] is None:
        raise InvalidInputError("the configuration's rope_theta is null, which may mean a default or no RoPE at all")
    keywords = {
        "dim": _rotated_dim(fields, merged),
        "theta": positive_number(merged, "rope_theta"),
        "scale_type": scaling,
        "max_positions": fields.get("max_position_embeddings"),
    }
    if section.get("rope_type") == "proportional":
        keywords |= _proportional_keywords(fields, section)
    keywords |= _mrope_keywords(fields, section, keywords["dim"] // 2)
    if scaling in _SCALING_FIELDS:
        keywords |= {name: section.get(name) for name in _SCALING_FIELDS[scaling]}
        # Phi-3 keeps the original length at the top level, and Transformers lets that one win.
        keywords["original_max_positions"] = positive_number(
            section | fields, "original_max_position_embeddings", keywords["max_positions"]
        )
    if scaling == "yarn":
        _check_mscales(section)
        keywords["scale"] = _yarn_scale(fields, section, keywords["original_max_positions"])
    elif scaling == "longrope":
        if "short_mscale" in section or "long_mscale" in section:
            keywords["attention_factor"] = None  # The two replace it.
        else:
            keywords["attention_factor"] = _longrope_attention_factor(section, keywords["original_max_positions"])
    elif scaling != "none":
        keywords["scale"] = positive_number(section, "factor")
    return {name: value for name, value in keywords.items() if value is not None}


def check_top_level(fields: Fields, accounted_for: Collection[str]) -> None:
    """Refuses top-level fields that seem to change the rotation, unless they were read or are `accounted_for`."""
    sliding_theta = sections_by_layer_type(fields).get("sliding_attention", {}).get("rope_theta")
    unread = []
    for name, value in fields.items():
        if name in _READ_AT_TOP_LEVEL or name in accounted_for or str(name).endswith(_PAIRING_SUFFIXES):
            continue
        if name == "swa_rope_theta" and value == sliding_theta:
            continue
        if name in _HARMLESS_VALUES:
            if str(value).strip().lower() not in _HARMLESS_VALUES[name]:
                unread.append(name)
        elif _ROPE_WORDS.intersection(str(name).lower().split("_")):
            unread.append(name)
    if unread:
        raise UnsupportedError(f"the configuration has fields that attnmux would ignore: {', '.join(sorted(unread))}")


def check_one_section(fields: Fields) -> None:
    """Refuses a `rope_scaling` beside `rope_parameters`, if the model then loses a field of the latter."""
    scaling = fields.get("rope_scaling")
    if not scaling or not family_of(fields):
        return
    lost = []
    for name, value in fields.get("rope_parameters", {}).items():
        if name != "rope_type" and name not in scaling and not isinstance(value, dict) and value != fields.get(name):
            lost.append(name)
    if lost:
        raise UnsupportedError(
            f"the configuration has a rope_scaling, for which Transformers drops rope_parameters with its "
            f"{', '.join(lost)}; move the scaling into rope_parameters"
        )


def check_neox_names(fields: Fields, config: Mapping[str, Any]) -> None:
    """Refuses a GPT-NeoX whose RoPE depends on which of a field's two names is read. Transformers 5 reads the older."""
    if family_of(fields) != "gpt_neox":
        return
    as_in_transformers = read_with_defaults({name: value for name, value in config.items() if name not in _NEOX_NAMES})
    section = _whole_section(fields)
    for name, older_name in _NEOX_NAMES.items():
        if name not in section and fields[name] != as_in_transformers[name]:
            raise UnsupportedError(
                f"the configuration has {name}={fields[name]}, which gpt_neox models ignore for "
                f"{older_name}={as_in_transformers[name]}; give {older_name} the value that you mean"
            )


def _whole_section(fields: Fields) -> Fields:
    """The section under its new name and under its old one, which wins as it does in Transformers."""
    return {**fields.get("rope_parameters", {}), **fields.get("rope_scaling", {})}


def _scaling(fields: Fields, section: Fields) -> str:
    """The section's kind of scaling, once its fields have been checked against that."""
    rope_type = section.get("rope_type", "default")
    if rope_type not in _SCALINGS:
        raise InvalidInputError(f"unknown kind of RoPE {rope_type!r}; the known ones are {', '.join(_SCALINGS)}")
    unknown = sorted(section.keys() - _SECTION_FIELDS)
    if unknown:
        raise UnsupportedError(f"the configuration's RoPE has fields that attnmux would ignore: {', '.join(unknown)}")
    if "rope_type" not in section and section.get("factor", 1) != 1:
        raise InvalidInputError(f"the configuration's RoPE has factor={section['factor']} but no rope_type")
    if rope_type == "mrope" and "mrope_section" not in section:
        raise InvalidInputError("the configuration's RoPE is mrope but has no mrope_section")
    # Transformers fills a missing type in as "default", so that name says no more than none does.
    without_use = sorted(section.keys() & _ANY_SCALING_FIELDS)
    if _SCALINGS[rope_type] == "none" and without_use:
        raise InvalidInputError(f"the configuration's RoPE has {', '.join(without_use)} but no rope_type that uses it")
    scaling = _SCALINGS[rope_type]
    if rope_type == "yarn" and "long_factor" in section:  # This is how early Phi-3 files spell it.
        scaling = "longrope"
    if section.keys() & {"short_mscale", "long_mscale"} and scaling != "longrope":
        raise UnsupportedError(f"the configuration's RoPE has short_mscale or long_mscale, and is {rope_type}")
    return scaling


def _proportional_keywords(fields: Fields, section: Fields) -> Fields:
    """Here the frequencies and the pairs are those of the whole head, and only the first pairs turn."""
    dim = head_dim_of(fields)
    share = positive_number(fields | section, "partial_rotary_factor", 1)
    keywords: Fields = {"dim": dim, "rotated_pairs": int(share * dim // 2)}
    factor = positive_number(section, "factor", 1)
    if factor != 1:
        keywords |= {"scale_type": "linear", "scale": factor}
    return keywords


def _mrope_keywords(fields: Fields, section: Fields, num_pairs: int) -> Fields:
    counts = section.get("mrope_section", DEFAULT_MROPE_SECTIONS.get(family_of(fields)))
    if counts is None or not section.get("mrope_interleaved", fields.get("mrope_interleaved")):
        return {"mrope_section": counts}
    if family_of(fields) in WELL_KNOWN:
        raise UnsupportedError(f"the configuration has mrope_interleaved, which {family_of(fields)} models ignore")
    if not isinstance(counts, list) or len(counts) != 3:
        raise InvalidInputError(f"mrope_section in the configuration must be three numbers, got {counts!r:.80}")
    # Height and width take their turns for as long as there are pairs, and time has the rest, whatever its count says.
    height = min(counts[1], (num_pairs + 1) // 3)
    width = min(counts[2], num_pairs // 3)
    return {"mrope_section": (num_pairs - height - width, height, width), "mrope_interleaved": True}


def _rotated_dim(fields: Fields, merged: Fields) -> int:
    for name in ("qk_rope_head_dim", "rotary_dim"):
        if merged.get(name):
            return int(positive_number(merged, name))
    return int(head_dim_of(fields) * positive_number(merged, "partial_rotary_factor", 1))


def _check_mscales(section: Fields) -> None:
    if "attention_factor" in section:
        return
    has_both = section.get("mscale") and section.get("mscale_all_dim")
    has_defaults = section.get("mscale", 1) == 1 and section.get("mscale_all_dim", 0) == 0
    if not has_both and not has_defaults:
        raise UnsupportedError(
            "the configuration's YaRN has only one of mscale and mscale_all_dim, which Transformers ignores and "
            "DeepSeek's own code applies; give both, or attention_factor"
        )


def _yarn_scale(fields: Fields, section: Fields, original_length: int) -> float:
    if "factor" in section:
        return float(positive_number(section, "factor"))
    return float(positive_number(fields, "max_position_embeddings") / original_length)


def _longrope_attention_factor(section: Fields, original_length: int) -> float | None:
    """None leaves it to the ratio of the two lengths."""
    if "attention_factor" in section:
        return float(positive_number(section, "attention_factor"))
    if "factor" not in section or original_length <= 1:
        return None
    factor = max(positive_number(section, "factor"), 1)
    return math.sqrt(1 + math.log(factor) / math.log(original_length))
