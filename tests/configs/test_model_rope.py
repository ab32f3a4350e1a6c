"""`RopeParams.from_config` where the fields alone would mislead: it must be right, or raise."""

import copy
import sys
from types import SimpleNamespace

import pytest
import torch
import transformers

from attnmux import InvalidInputError, RopeParams, UnsupportedError
from attnmux.configs import families
from attnmux.configs.families import WELL_KNOWN

SIZES = {"hidden_size": 256, "num_attention_heads": 4, "num_key_value_heads": 4, "num_hidden_layers": 4}
LAYER_TYPES = ["sliding_attention"] * 3 + ["full_attention"]


def fields(family, **others):
    return {"model_type": family, **SIZES, "rope_theta": 5e4, **others}


def forms(config):
    return config, transformers.AutoConfig.for_model(**config)


@pytest.mark.parametrize(
    "config",
    [
        fields("nemotron_h"),
        fields("gpt2"),
        fields("falcon", alibi=True),
        fields("roberta"),
        fields("granitemoehybrid", layer_types=["attention"] * 4, position_embedding_type="nope"),
    ],
    ids=lambda config: config["model_type"],
)
def test_a_model_that_has_a_theta_and_rotates_nothing(config):
    assert RopeParams.from_config(config, optional=True) is None
    with pytest.raises(InvalidInputError, match="no rotary embedding"):
        RopeParams.from_config(config)


@pytest.mark.parametrize("family", ["exaone4", "cohere2"])
def test_a_model_that_rotates_only_in_its_sliding_layers(family):
    for config in forms(fields(family, sliding_window=16, layer_types=LAYER_TYPES)):
        sliding = RopeParams.from_config(config, "sliding_attention")
        assert (sliding.dim, sliding.theta) == (64, 5e4)
        assert [RopeParams.from_config(config, layer_idx=i, optional=True) for i in range(4)] == [sliding] * 3 + [None]
        assert RopeParams.from_config(config, "full_attention", optional=True) is None
        with pytest.raises(InvalidInputError, match="no rotary embedding"):
            RopeParams.from_config(config, "full_attention")
        for layer_type in (None, "local"):
            with pytest.raises(InvalidInputError, match=r"layers \[3\] have none"):
                RopeParams.from_config(config, layer_type, optional=True)


def test_exaone_4_without_a_window_rotates_in_its_full_layers():
    config = fields("exaone4", sliding_window=None, layer_types=["full_attention"] * 4)
    assert RopeParams.from_config(config, "full_attention") == RopeParams(64, 5e4)


def test_layers_of_one_type_that_differ_are_told_apart_by_their_index():
    config = fields("smollm3", no_rope_layers=[1, 0, 1, 1])
    ropes = [RopeParams.from_config(config, layer_idx=i, optional=True) for i in range(4)]
    assert ropes == [RopeParams(64, 5e4), None, RopeParams(64, 5e4), RopeParams(64, 5e4)]
    with pytest.raises(InvalidInputError, match=r"layers \[1\] have none"):
        RopeParams.from_config(config, "full_attention")
    for layer_idx in (4, -1, 2**70, 1.5):
        with pytest.raises(InvalidInputError, match="layer_idx must be"):
            RopeParams.from_config(config, layer_idx=layer_idx)


def test_llama_4_scout_has_equal_frequency_factors():
    scaling = {"rope_type": "llama3", "factor": 16.0, "original_max_position_embeddings": 8192}
    scaling |= {"low_freq_factor": 1.0, "high_freq_factor": 1.0}
    config = {"model_type": "llama4", "text_config": fields("llama4_text", head_dim=64, rope_scaling=scaling)}
    rope = RopeParams.from_config(config, layer_idx=0)
    assert rope == RopeParams(64, 5e4, "llama3", 16.0, original_max_positions=8192, high_freq_factor=1.0)
    assert RopeParams.from_config(config, layer_idx=3, optional=True) is None


def test_a_layers_index_gives_its_type_in_a_well_known_family():
    config = fields("gemma3_text", layer_types=LAYER_TYPES)
    assert [RopeParams.from_config(config, layer_idx=i).theta for i in range(4)] == [1e4, 1e4, 1e4, 5e4]


def test_gemma_3s_first_files_give_a_layers_type_by_a_period():
    for config in forms(fields("gemma3_text", sliding_window_pattern=2)):
        assert [RopeParams.from_config(config, layer_idx=i).theta for i in range(4)] == [1e4, 5e4, 1e4, 5e4]
    with pytest.raises(InvalidInputError, match="sliding_window_pattern must be"):
        RopeParams.from_config(fields("gemma3_text", sliding_window_pattern=0), layer_idx=0)


def test_an_index_and_a_type_must_agree():
    config = fields("gemma3_text", layer_types=LAYER_TYPES)
    assert RopeParams.from_config(config, "full_attention", layer_idx=3).theta == 5e4
    with pytest.raises(InvalidInputError, match="layer 0 is of type 'sliding_attention'"):
        RopeParams.from_config(config, "full_attention", layer_idx=0)


def test_a_recurrent_layer_has_no_rope():
    config = fields("lfm2", layer_types=["conv", "full_attention"] * 2)
    ropes = [RopeParams.from_config(config, layer_idx=i, optional=True) for i in range(4)]
    assert ropes == [None, RopeParams(64, 5e4)] * 2
    with pytest.raises(InvalidInputError, match="no rotary embedding"):
        RopeParams.from_config(config, "conv")


@pytest.mark.parametrize(
    "config",
    [fields("lfm2", full_attn_idxs=[1, 3]), fields("qwen3_next", full_attention_interval=2, head_dim=64)],
    ids=lambda config: config["model_type"],
)
def test_a_layer_that_only_the_model_shows_to_be_recurrent_has_no_rope(config):
    ropes = [RopeParams.from_config(config, layer_idx=index, optional=True) for index in range(4)]
    assert [rope and rope.theta for rope in ropes] == [None, 5e4, None, 5e4]
    with pytest.raises(InvalidInputError, match="no rotary embedding"):
        RopeParams.from_config(config, layer_idx=0)


def test_a_layer_past_those_that_the_model_has_by_default_is_refused():
    config = fields("lfm2")
    del config["num_hidden_layers"]
    with pytest.raises(InvalidInputError, match="none of the model's attention layers"):
        RopeParams.from_config(config, layer_idx=99, optional=True)


@pytest.mark.parametrize("older", [{}, {"rotary_emb_base": 2e4, "rotary_pct": 1.0}])
@pytest.mark.parametrize("name", ["rope_theta", "partial_rotary_factor"])
def test_gpt_neox_is_refused_a_name_that_its_model_ignores(older, name):
    config = {"model_type": "gpt_neox", **SIZES, **older}
    applied = transformers.AutoConfig.for_model(**config, **{name: 0.5}).rope_parameters
    with pytest.raises(UnsupportedError, match=f"{name}=0.5, which gpt_neox models ignore"):
        RopeParams.from_config(config | {name: 0.5})
    rope = RopeParams.from_config(config | {name: applied[name]})
    assert (rope.theta, rope.dim) == (applied["rope_theta"], 64 * applied["partial_rotary_factor"])


@pytest.mark.filterwarnings("ignore:`rope_scaling` is deprecated")
@pytest.mark.parametrize(
    "outer", [{"head_dim": 32}, {"rope_theta": 1e6}, {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}]
)
def test_a_language_model_takes_nothing_from_the_fields_around_it(outer):
    text_config = {"model_type": "llama", **SIZES, "max_position_embeddings": 2048}
    for config in forms({"model_type": "llava", **outer, "text_config": text_config}):
        assert RopeParams.from_config(config) == RopeParams(64, 1e4, max_positions=2048)


def test_a_scaling_that_costs_the_model_its_theta_is_refused():
    scaling = {"rope_type": "linear", "factor": 4.0}
    config = {"model_type": "llama", **SIZES, "rope_parameters": {"rope_theta": 5e4}, "rope_scaling": scaling}
    assert transformers.AutoConfig.for_model(**copy.deepcopy(config)).rope_parameters["rope_theta"] == 1e4
    with pytest.raises(UnsupportedError, match="drops rope_parameters with its rope_theta"):
        RopeParams.from_config(config)
    assert RopeParams.from_config(config | {"rope_theta": 5e4}) == RopeParams(64, 5e4, "linear", 4.0)


def test_a_default_that_the_file_omits_is_not_missed():
    with pytest.raises(UnsupportedError, match="rotates otherwise"):
        RopeParams.from_config(fields("ernie4_5"))  # Its heads have size 128, whatever its width.


def test_a_field_that_a_well_known_family_ignores():
    assert RopeParams.from_config(fields("phi3", partial_rotary_factor=0.5)).dim == 32
    with pytest.raises(UnsupportedError, match="rotates otherwise"):
        RopeParams.from_config(fields("mistral", partial_rotary_factor=0.5))


@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "linear", "factor": 4.0},
        {"rope_type": "dynamic", "factor": 4.0},
        {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024},
        {"rope_type": "longrope", "short_factor": [1.5] * 32, "long_factor": [4.0] * 32, "factor": 2.0},
    ],
    ids=lambda scaling: scaling["rope_type"],
)
def test_scalings_pass_the_check_against_the_model(scaling):
    config = fields("olmoe", rope_scaling=scaling, max_position_embeddings=4096)
    state = torch.get_rng_state()
    assert RopeParams.from_config(config) == RopeParams.from_config(config | {"model_type": "llama"})
    assert torch.equal(torch.get_rng_state(), state)


# These three do not call Transformers' attention interface, so their keys cannot be seen.
@pytest.mark.parametrize("family", sorted(set(WELL_KNOWN) - {"codegen", "falcon", "gptj"}))
def test_the_well_known_families_would_pass_the_check(family, monkeypatch):
    sizes = {**SIZES, "hidden_size": 512, "num_hidden_layers": 2, "num_experts_per_tok": 2}
    config = transformers.AutoConfig.for_model(family, **({} if family.endswith("vl") or family == "gemma3" else sizes))
    expected = RopeParams.from_config(config, layer_idx=0)
    monkeypatch.setattr(families, "WELL_KNOWN", ())
    assert RopeParams.from_config(config, layer_idx=0) == expected


@pytest.mark.parametrize("family", ["llama", "olmoe", "nomic_custom", None])
@pytest.mark.parametrize(
    ("others", "error", "cause"),
    [
        ({"rotary_scaling_factor": 2}, UnsupportedError, "would ignore: rotary_scaling_factor"),
        ({"rope_ratio": 500}, UnsupportedError, "would ignore: rope_ratio"),
        ({"position_embedding_type": "nope"}, UnsupportedError, "would ignore: position_embedding_type"),
        ({"rope_scaling": {"long_factor": [2.0] * 32}}, InvalidInputError, "long_factor but no rope_type"),
        ({"rope_scaling": {"type": "default", "long_factor": [2.0] * 32}}, InvalidInputError, "long_factor but no"),
        ({"rope_theta": None}, InvalidInputError, "rope_theta is null"),
        ({"rope_parameters": {"rope_theta": None}}, InvalidInputError, "rope_theta is null"),
    ],
)
def test_a_field_that_is_not_understood_is_not_passed_over(family, others, error, cause):
    for config in (fields(family, **others), SimpleNamespace(**fields(family, **others))):
        with pytest.raises(error, match=cause):
            RopeParams.from_config(config)


def test_fields_that_say_nothing_about_the_frequencies_are_passed_over():
    harmless = {"rope_interleaved": False, "use_mrope": False, "position_embedding_type": "rope", "properties": 1}
    assert RopeParams.from_config(fields("llama", **harmless)) == RopeParams(64, 5e4)
    assert RopeParams.from_config(fields("llama", rope_theta=None, rope_parameters={"rope_theta": 7})).theta == 7


def test_a_null_section_is_not_taken_for_the_other_layers():
    config = fields(None, rope_parameters={"sliding_attention": {"rope_theta": 7}, "full_attention": None})
    assert RopeParams.from_config(config, "sliding_attention").theta == 7
    for layer_type in (None, "full_attention"):
        with pytest.raises(InvalidInputError, match=r"differs by layer|is null"):
            RopeParams.from_config(config, layer_type)


def test_a_model_that_transformers_has_and_cannot_run_is_refused():
    with pytest.raises(UnsupportedError, match=r"could not be run.*unheard_of"):
        RopeParams.from_config(fields("olmoe", hidden_act="unheard_of"))


def test_without_transformers_only_a_model_of_like_layers_is_believed(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert RopeParams.from_config(fields("olmoe")) == RopeParams(64, 5e4)
    assert RopeParams.from_config(fields("nemotron_h"), optional=True) is None
    for others in ({"layer_types": LAYER_TYPES}, {"sliding_window_pattern": "LLLG"}):
        with pytest.raises(UnsupportedError, match="several kinds of layer"):
            RopeParams.from_config(fields("exaone4", **others), "full_attention")
    with pytest.raises(UnsupportedError, match="several kinds of layer"):
        RopeParams.from_config(fields("llama4_text", attention_chunk_size=8192), layer_idx=3)
    with pytest.raises(UnsupportedError, match="no_rope_layers"):
        RopeParams.from_config(fields("smollm3", no_rope_layers=[1, 0, 1, 1]))
