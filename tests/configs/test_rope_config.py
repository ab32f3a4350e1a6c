"""Model configurations as they are shipped and saved, and each kind of RoPE against Transformers' own."""

import codecs
import copy
import importlib
import json
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers

import attnmux
from attnmux import InvalidInputError, MLAParams, PositionalEmbeddingParams, RopeParams, UnsupportedError
from attnmux.configs.families import WELL_KNOWN, is_well_known
from attnmux.configs.model import attention_shapes
from attnmux.configs.reader import read_config
from attnmux.testing import TOLERANCES, relative_error
from attnmux.testing.positions import rotate

CONFIGS = Path(__file__).parents[1] / "data" / "configs"
BOUND = TOLERANCES[torch.float32] + 1e-3  # Transformers computes its angles in float32


def shipped(name, **changes):
    return json.loads((CONFIGS / f"{name}.json").read_text()) | changes


def scaled(name, **fields):
    return shipped(name, rope_scaling=shipped(name)["rope_scaling"] | fields)


def as_object(fields):
    return transformers.AutoConfig.for_model(**copy.deepcopy(fields))


LONG = {"max_position_embeddings": 1000}
SCALED_GEMMA = {
    "full_attention": {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.3, "factor": 8.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}
# Transformers 5 gives PhiMoE its short factors at any length, so the two lists are equal here.
TWO_MSCALES = scaled(
    "phi-3",
    long_factor=shipped("phi-3")["rope_scaling"]["short_factor"],
    short_mscale=1.1,
    long_mscale=1.4,
    original_max_position_embeddings=4096,
) | {"model_type": "phimoe"}
CASES = {  # a configuration, Transformers' rotary module, and how many tokens the row has
    "llama3": (shipped("llama-3.1"), "Llama", 3000),
    "plain": (shipped("llama-3.1", rope_scaling=None, head_dim=64), "Llama", 300),
    "linear": (shipped("llama-3.1", rope_scaling={"type": "linear", "factor": 3.0}), "Llama", 300),
    "dynamic-within": (shipped("llama-3.1", rope_scaling={"type": "dynamic", "factor": 2.0}, **LONG), "Llama", 1000),
    "dynamic-beyond": (shipped("llama-3.1", rope_scaling={"type": "dynamic", "factor": 2.0}, **LONG), "Llama", 1001),
    "yarn": (shipped("qwen2.5-yarn"), "Qwen2", 3000),
    "yarn-own-factor": (scaled("qwen2.5-yarn", attention_factor=1.3, beta_fast=16), "Qwen2", 3000),
    "yarn-untruncated": (scaled("qwen2.5-yarn", truncate=False), "Qwen2", 3000),
    "mrope": (shipped("qwen2-vl"), "Qwen2VL", 300),
    "longrope-short": (shipped("phi-3"), "Phi3", 4096),
    "longrope-long": (shipped("phi-3"), "Phi3", 4097),
    "partial": (shipped("gpt-neox"), "GPTNeoX", 300),
    "neighbours": (shipped("gpt-j"), None, 300),
    "deepseek": (shipped("deepseek-v3"), "DeepseekV3", 3000),
    "deepseek-unequal-mscales": (scaled("deepseek-v3", mscale=0.707), "DeepseekV3", 300),
    "llama3-without-blending": (scaled("llama-3.1", high_freq_factor=1.0), "Llama", 3000),
    "mrope-interleaved": (shipped("qwen3-vl"), "Qwen3VLText", 300),
    "mrope-interleaved-by-default": (shipped("qwen3-vl", rope_scaling=None), "Qwen3VLText", 300),
    "mrope-interleaved-past-the-head": (shipped("qwen3-vl", head_dim=32), "Qwen3VLText", 300),
    "mrope-interleaved-in-part": (shipped("qwen3.5"), "Qwen3_5Text", 300),
    "proportional": (shipped("gemma-4"), "Gemma4Text", 300),
    "proportional-scaled": (shipped("gemma-4", rope_parameters=SCALED_GEMMA), "Gemma4Text", 300),
    "two-mscales-short": (TWO_MSCALES, "Phimoe", 4096),
    "two-mscales-long": (TWO_MSCALES, "Phimoe", 4097),
}


def rotated_by_transformers(fields, prefix, keys, positions):
    """`keys` is `[tokens, 1, rotated values]`."""
    family = fields["model_type"].removesuffix("_text")
    module = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    if family == "gptj":
        sin, cos = module.create_sinusoidal_positions(len(keys), keys.shape[2])[positions][None].chunk(2, -1)
        return module.apply_rotary_pos_emb(keys[None], sin, cos)[0]
    embedding = getattr(module, f"{prefix}RotaryEmbedding")(as_object(fields).get_text_config())
    if family == "gemma4":
        return module.apply_rotary_pos_emb(keys[None], *embedding(keys, positions[None], "full_attention"), 2)[0]
    cos, sin = embedding(keys, positions.unsqueeze(-2))
    assert cos.shape[-1] == keys.shape[2]
    x = keys.transpose(0, 1)[None]
    if family == "deepseek_v3":  # it returns the even values, then the odd ones
        halves = module.apply_rotary_pos_emb_interleave(x, x, cos, sin)[1]
        return halves[0].transpose(0, 1).unflatten(2, (2, -1)).transpose(2, 3).flatten(2)
    return module.apply_rotary_pos_emb(x, x, cos, sin)[1][0].transpose(0, 1)


def rotated_by_a_layer(position, keys, positions, length):
    """Appends the keys so that the row ends with `length` tokens, and reads them back from the cache."""
    tokens, _, size = keys.shape
    cache = attnmux.KVCacheManager(
        attnmux.KvCacheConfig(max_tokens=length),
        attnmux.CacheType.SELF,
        num_layers=1,
        num_kv_heads=1,
        head_dim=size,
        tokens_per_block=length,
        dtype=torch.float32,
        device="cpu",
    )
    cache.extend(0, length - tokens)
    layer = attnmux.create_attention("VANILLA", layer_idx=0, num_heads=1, head_dim=size, pos_embd_params=position)
    metadata = layer.Metadata(max_num_requests=1, max_num_tokens=tokens, kv_cache_manager=cache)
    with metadata.step(request_ids=[0], seq_lens=[tokens], position_ids=positions if positions.ndim == 2 else None):
        layer.forward(keys, keys, keys, metadata)
    return cache.get_buffers(0)[0, 0, -tokens:]


@pytest.mark.parametrize("case", CASES)
def test_a_layer_and_the_oracle_rotate_as_transformers_does(case):
    fields, prefix, length = CASES[case]
    rope = RopeParams.from_config(fields, "full_attention")
    assert RopeParams.from_config(as_object(fields), "full_attention") == rope
    is_neox = fields["model_type"] not in ("gptj", "deepseek_v3")
    kind = "mrope" if rope.mrope_section else "rope_gpt_neox" if is_neox else "rope_gptj"

    torch.manual_seed(0)
    size = rope.dim if "kv_lora_rank" in fields else attention_shapes(fields).layers[-1].head_dim
    keys = torch.randn(length, 1, size)
    positions = torch.randint(length, (3, length)) if rope.mrope_section else torch.arange(length)
    turned = rotated_by_transformers(fields, prefix, keys[..., : rope.dim], positions)
    expected = torch.cat([turned, keys[..., rope.dim :]], 2)

    assert relative_error(rotate(keys, rope, is_neox, positions.expand(3, -1), [length] * length), expected) < BOUND
    cached = rotated_by_a_layer(PositionalEmbeddingParams(kind, rope), keys[-40:], positions[..., -40:], length)
    assert relative_error(cached, expected[-40:]) < BOUND


def test_rope_that_differs_by_layer_needs_the_layer_type():
    for source in (shipped("gemma-3"), as_object(shipped("gemma-3"))):
        full, sliding = (RopeParams.from_config(source, f"{kind}_attention") for kind in ("full", "sliding"))
        assert (full.dim, full.theta, full.scale_type, full.scale) == (128, 1e6, "linear", 8)
        assert (sliding.dim, sliding.theta, sliding.scale_type) == (128, 1e4, "none")
        for layer_type in (None, "local"):
            with pytest.raises(InvalidInputError, match=r"layer_type must be one of .*sliding_attention"):
                RopeParams.from_config(source, layer_type)


def test_olmo_3_scales_only_its_full_layers():
    yarn = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 8192}
    fields = shipped("llama-3.1", model_type="olmo3", rope_scaling=yarn)
    for kind, scaling in ("full_attention", "yarn"), ("sliding_attention", "none"):
        assert RopeParams.from_config(fields, kind) == RopeParams.from_config(as_object(fields), kind)
        assert RopeParams.from_config(fields, kind).scale_type == scaling


def test_a_second_theta_for_unknown_layers_is_refused():
    with pytest.raises(UnsupportedError, match="would ignore: compress_rope_theta"):
        RopeParams.from_config(shipped("llama-3.1", compress_rope_theta=1.6e5))


@pytest.mark.parametrize("fields", [{"model_type": "jetmoe"}, {"model_type": "zamba2", "use_mem_rope": True}])
def test_a_head_size_under_another_name(fields):
    config = as_object(fields)
    assert RopeParams.from_config(config).dim == attention_shapes(config).layers[0].head_dim == config.head_dim


@pytest.mark.parametrize("family", WELL_KNOWN)
def test_what_a_file_omits_is_the_familys_default(family):
    """A nested text_config omits all that it can. No default head size is 768 / 8, so a missed one shows."""
    fields = {"model_type": family, "hidden_size": 768, "num_attention_heads": 8, "max_position_embeddings": 32768}
    if family == "gemma3":
        fields["model_type"] = "gemma3_text"
    if family == "phi3":
        fields["rope_scaling"] = shipped("phi-3")["rope_scaling"]
    if family == "olmo3":
        fields["rope_theta"] = 5e5  # It is refused without one.
    expected = RopeParams.from_config(as_object(fields), "full_attention")
    assert RopeParams.from_config(fields, "full_attention") == expected


@pytest.mark.parametrize("name", ["rope_scaling", "rope_parameters"])
def test_a_default_scaling_yields_to_the_files_own(name):
    fields = {"model_type": "gpt_oss", name: {"rope_type": "linear", "factor": 2.0}}
    assert RopeParams.from_config(fields) == RopeParams(64, 1.5e5, "linear", 2.0)


@pytest.mark.parametrize("family", ["smollm3", "ernie4_5", "roberta"])
def test_an_omitted_theta_is_not_guessed(family):
    with pytest.raises(InvalidInputError, match="has no rope_theta"):
        RopeParams.from_config({"model_type": family, "hidden_size": 4096, "num_attention_heads": 32})


@pytest.mark.parametrize("fields", [{"mscale": 0.707}, {"mscale_all_dim": 1}, {"mscale": 0.707, "mscale_all_dim": 0}])
def test_a_lone_mscale_is_ambiguous(fields):
    with pytest.raises(UnsupportedError, match="only one of mscale and mscale_all_dim"):
        RopeParams.from_config(scaled("qwen2.5-yarn", **fields))


def quoted(value):
    if isinstance(value, dict):
        return {name: quoted(each) for name, each in value.items()}
    return [quoted(each) for each in value] if isinstance(value, list) else value if value is None else str(value)


SAVED = {
    "bom": lambda fields: codecs.BOM_UTF8 + json.dumps(fields).encode(),
    "utf-16": lambda fields: json.dumps(fields).encode("utf-16"),
    "accents": lambda fields: json.dumps(fields | {"_name_or_path": "modèle"}, ensure_ascii=False).encode(),
    "crlf": lambda fields: json.dumps(fields, indent=2).replace("\n", "\r\n").encode(),
    "quoted-numbers": lambda fields: json.dumps(quoted(fields)).encode(),
    "nulls": lambda fields: json.dumps(dict.fromkeys(["head_dim", "rope_parameters", "text_config"]) | fields).encode(),
    "nested": lambda fields: json.dumps({"model_type": "llava", "hidden_size": 8, "text_config": fields}).encode(),
}


@pytest.mark.parametrize("form", SAVED)
@pytest.mark.parametrize("name", sorted(path.stem for path in CONFIGS.iterdir()))
def test_files_as_people_save_them(tmp_path, name, form):
    (tmp_path / "config.json").write_bytes(SAVED[form](shipped(name)))
    expected = RopeParams.from_config(shipped(name), "full_attention")
    for source in (tmp_path, str(tmp_path / "config.json")):
        assert attention_shapes(source) == attention_shapes(shipped(name))
        if form == "quoted-numbers" and not is_well_known(shipped(name)):  # Transformers cannot load it to check it.
            with pytest.raises(UnsupportedError, match="could not be run"):
                RopeParams.from_config(source, "full_attention")
        else:
            assert RopeParams.from_config(source, "full_attention") == expected


def test_a_plain_object_is_read_and_a_dict_left_alone():
    fields = shipped("phi-3")
    assert RopeParams.from_config(SimpleNamespace(**fields)) == RopeParams.from_config(fields)
    assert fields == shipped("phi-3")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "cannot read .*config.json"),
        (b" \n", "is empty"),
        (b'{"head_dim": 64,}', "not valid JSON.*line 1"),
        ('{"_name_or_path": "modèle"}'.encode("cp1252"), "not valid JSON.*utf-8.*position 22"),
        (b"[1, 2]", "must be an object"),
        (b'{"head_dim": 64, "head_dim": 80}', "head_dim twice"),
        (b'{"rope_theta": NaN}', "rope_theta .* must be a number"),
        (b'{"head_dim": "64.5"}', "head_dim .* must be a whole number"),
        (b'{"rope_scaling": "yarn"}', "rope_scaling must be an object"),
    ],
)
def test_a_broken_file_names_its_cause(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "config.json").write_bytes(content)
    with pytest.raises(InvalidInputError, match=cause):
        read_config(tmp_path)


@pytest.mark.parametrize(
    ("fields", "error", "cause"),
    [
        (scaled("llama-3.1", rope_type="spiral"), InvalidInputError, "spiral"),
        (scaled("llama-3.1", factor=None), InvalidInputError, "no factor"),
        (scaled("llama-3.1", rope_type=None), InvalidInputError, "no rope_type"),
        (scaled("qwen2-vl", mrope_interleaved=True), UnsupportedError, "mrope_interleaved"),
        (scaled("phi-3", short_mscale=1.1, long_mscale=1.2), UnsupportedError, "which phi3 models ignore"),
        (scaled("llama-3.1", short_mscale=1.1, long_mscale=1.2), UnsupportedError, "long_mscale, and is llama3"),
        (scaled("qwen3-vl", mrope_interleaved=False), UnsupportedError, "rotates otherwise"),
        (shipped("llama-3.1", swa_rope_theta=1e4), UnsupportedError, "would ignore: swa_rope_theta"),
        (shipped("llama-3.1", per_layer_config={"1": {"head_dim": 64}}), InvalidInputError, "as its heads do"),
        (shipped("llama-3.1", per_layer_config={"first": {}}), InvalidInputError, "must be layers' indices"),
        (scaled("qwen2.5-yarn", alpha=1000), UnsupportedError, "alpha"),
        (scaled("phi-3", long_factor=[1.0]), InvalidInputError, "long_factor has 1"),
        (shipped("gpt-neox", num_attention_heads=0), InvalidInputError, "num_attention_heads"),
        (shipped("gpt-neox", hidden_size=None), InvalidInputError, "no hidden_size"),
        (shipped("gpt-j", model_type="gpt2"), InvalidInputError, "no rotary embedding"),
        (7, InvalidInputError, "got 7"),
    ],
)
def test_rope_that_cannot_be_read_names_its_cause(fields, error, cause):
    with pytest.raises(error, match=cause):
        RopeParams.from_config(fields)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        (shipped("llama-3.1"), (32, 8, 128, torch.bfloat16, (None,), None)),
        (shipped("qwen2.5-yarn"), (28, 4, 128, torch.bfloat16, (None,), None)),
        (
            shipped("qwen2.5-yarn", use_sliding_window=True, max_window_layers=20),
            (28, 4, 128, torch.bfloat16, (None, 131072), None),
        ),
        (shipped("phi-3"), (32, 32, 96, torch.bfloat16, (262144,), None)),
        (shipped("gpt-j"), (16, 16, 256, None, (None,), None)),
        (shipped("gemma-3"), (32, 16, 128, torch.bfloat16, (None, 1024), None)),
        (shipped("deepseek-v3"), (128, 128, 192, torch.bfloat16, (None,), None)),
        (transformers.Gemma2Config().to_dict(), (8, 4, 256, None, (None, 4096), 50.0)),
        (transformers.GPTBigCodeConfig().to_dict(), (12, 1, 64, None, (None,), None)),
    ],
)
def test_attention_shapes(fields, expected):
    heads, kv_heads, head_dim, dtype, windows, soft_cap = expected
    for shapes in (attention_shapes(fields), attention_shapes(as_object(fields))):
        assert {layer[:3] for layer in shapes.layers} == {(heads, kv_heads, head_dim)}
        assert {layer.window for layer in shapes.layers} == set(windows)
        assert (shapes.dtype, shapes.logits_soft_cap) == (dtype, soft_cap)


def block(group):
    return {"attention": {"n_heads_in_group": group, "no_op": group is None}}


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        (shipped("gemma-4"), [(16, 8, 256, 256, 1024), (16, 2, 512, 512, None)]),
        (as_object(shipped("gemma-4")), [(16, 8, 256, 256, 1024), (16, 2, 512, 512, None)]),
        (shipped("gemma-4", attention_k_eq_v=False), [(16, 8, 256, 256, 1024), (16, 8, 512, 512, None)]),
        (shipped("mimo-v2"), [(64, 4, 192, 128, None), (64, 8, 192, 128, 128)]),
        (shipped("mimo-v2", swa_num_key_value_heads=None), [(64, 4, 192, 128, None), (64, 8, 192, 128, 128)]),
        (
            shipped("llama-3.1", num_hidden_layers=3, block_configs=[block(8), block(None), block(32)]),
            [(32, 4, 128, 128, None), (32, 1, 128, 128, None)],
        ),
    ],
)
def test_heads_that_differ_by_layer(fields, expected):
    assert list(attention_shapes(fields).layers) == expected


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("gemma-4", [RopeParams(256, 1e4), RopeParams(512, 1e6, rotated_pairs=64)]),
        ("mimo-v2", [RopeParams(64, 5e6), RopeParams(64, 1e4)]),
    ],
)
@pytest.mark.parametrize("has_transformers", [True, False])
def test_each_layer_gets_the_rope_of_its_own_heads(name, expected, has_transformers, monkeypatch):
    if not has_transformers:
        monkeypatch.setitem(sys.modules, "transformers", None)
    ropes = [RopeParams.from_config(shipped(name), layer_idx=index) for index in range(2)]
    assert [rope.model_copy(update={"max_positions": None}) for rope in ropes] == expected


def test_a_recurrent_layer_is_not_given_the_others_rope():
    for choice in ({"layer_type": "linear_attention"}, {"layer_idx": 0}):
        with pytest.raises(InvalidInputError, match="no rotary embedding in these layers"):
            RopeParams.from_config(shipped("qwen3.5"), **choice)


def test_mla_sizes():
    assert MLAParams(**attention_shapes(shipped("deepseek-v3")).mla) == MLAParams(1536, 512, 64, 128, 128)
    assert attention_shapes(shipped("llama-3.1")).mla is None
