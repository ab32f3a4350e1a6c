"""Version 1 of the file format stays as docs/saving.md describes it.

`state-v1-features.safetensors` holds the requests that `SOURCES` computes. Never write it again: if they come to be
described otherwise, then the files that users have kept are no longer accepted, or no longer reused.
"""

import hashlib
import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open

import attnmux
from attnmux.kvcache.description import StateDescription
from tests.helpers import make_cache, make_metadata
from tests.pages import ROOT

FEATURES = Path(__file__).parent.parent / "data" / "state-v1-features.safetensors"
PROMPT = list(range(100, 116))
MEDIA = {"namespace": ("adapter", 3), "contents": [(3, 6, b"cat")], "bidirectional_spans": [(2, 7)]}
STAR = attnmux.Mapping(world_size=3, cp_size=3, rank=2, cp_config={"block_size": 4, "cp_anchor_size": 3})
EXACT = attnmux.Mapping(world_size=2, cp_size=2, rank=1, cp_config={"cp_type": "exact", "block_size": 3})


def hybrid_cache(page):
    windows = {"max_attention_window": [None, None, 9], "sink_token_length": 1}
    config = attnmux.KvCacheConfig(max_tokens=64, enable_block_reuse=True, max_rewind_tokens=1, **windows)
    return attnmux.KVCacheManager(
        config,
        num_layers=3,
        num_kv_heads=[2, None, 2],
        head_dim=8,
        tokens_per_block=page,
        dtype=torch.int8,
        device="cpu",
        index_head_dim=[4, None, None],
        state_shapes=[None, {"total": ((2,), torch.float32)}],
    )


def run_hybrid(cache, count, spans=None):
    """Request 0 gains so many tokens, and its recurrent state counts them."""
    scales = attnmux.QuantConfig("INT8", k_scale=(0.5, 0.25), v_scale=0.125)
    # These factors make the text of the parameters long enough to be cut short.
    factors = {"scale_type": "llama3", "scale": 8 / 3, "low_freq_factor": 1 / 3, "high_freq_factor": 10 / 3}
    rope = attnmux.RopeParams(dim=8, theta=5000, original_max_positions=64, **factors)
    long_text = attnmux.PositionalEmbeddingParams("rope_gpt_neox", rope)
    short_text = attnmux.PositionalEmbeddingParams("rope_gptj", attnmux.RopeParams(dim=4))
    first = attnmux.VanillaAttention(0, 2, 8, quant_config=scales, pos_embd_params=long_text, logits_soft_cap=30)
    last = attnmux.VanillaAttention(2, 2, 8, quant_config=scales, pos_embd_params=short_text)
    qkv = torch.arange(count * 48.0).view(count, 48) % 7
    totals = cache.get_state_buffers(1)["total"]
    cache.get_index_buffers(0).zero_()
    metadata = make_metadata(cache)
    with metadata.step([0], [count], bidirectional_spans=spans):
        first(qkv, None, None, metadata, attention_sinks=torch.zeros(2))
        last(qkv, None, None, metadata, attention_window_size=9, use_bidirectional_spans=False)
        totals[metadata.state_slots.write] = totals[metadata.state_slots.read] + count


def hybrid():
    cache = hybrid_cache(page=2)
    cache.admit(0, PROMPT, **MEDIA)
    run_hybrid(cache, 15, [MEDIA["bidirectional_spans"]])
    run_hybrid(cache, 1)
    return cache


def share(mapping, steps):
    """A rank's share of a request whose keys are their positions."""
    cache = make_cache(page=2, kv_heads=1, size=1, mapping=mapping)
    metadata = make_metadata(cache)
    for count, options in steps:
        with metadata.step([0], [count], **options):
            (slots,) = metadata.core.latest_step().slots
            cache.get_kv_buffers(0)[0].view(-1)[slots[slots >= 0]] = metadata.positions[slots >= 0].float()
    return cache


def latent():
    cache = make_cache(kv_heads=1, dtype=torch.float8_e4m3fn, cache_type=attnmux.CacheType.SELFKONLY)
    cache.extend(0, 3)
    return cache


STAR_CONTEXT = (5, {"num_contexts": 1, "prompt_lens": [14]})
SOURCES = {
    "hybrid": hybrid,
    "star context": lambda: share(STAR, [STAR_CONTEXT]),
    "star query": lambda: share(STAR, [STAR_CONTEXT, (2, {"num_contexts": 0})]),
    "exact": lambda: share(EXACT, [(11, {})]),
    "latent": latent,
}


@pytest.mark.parametrize("name", SOURCES)
def test_a_request_is_still_described_as_it_was(name):
    cache = SOURCES[name]()
    with attnmux.open_states(FEATURES) as saved:
        assert saved.states[name].description == cache.export(0).description
        cache.load("loaded", saved.states[name])
    assert cache.num_tokens("loaded") == cache.num_tokens(0)


def test_an_old_request_is_reused_and_goes_on():
    cache = hybrid_cache(page=1)
    with attnmux.open_states(FEATURES) as saved:
        cache.load(0, saved.states["hybrid"])
    assert cache.match_prefix([*PROMPT, 0], **MEDIA) == 16
    run_hybrid(cache, 4)
    assert cache.export(0).read("state.1.total", 0, 1).tolist() == [[20, 20]]


@pytest.mark.parametrize(
    ("name", "positions"),
    [("star context", [0, 1, 2, 12, 13]), ("star query", [12, 13, 14, 15]), ("exact", [3, 4, 5, 9, 10])],
)
def test_a_rank_stores_the_positions_that_the_manual_says(name, positions):
    with safe_open(FEATURES, "pt") as file:
        assert file.get_tensor(f"{name}/keys.0").flatten().tolist() == positions


def test_the_digests_are_those_that_the_manual_says():
    with safe_open(FEATURES, "pt") as file:
        prompt = json.loads(file.metadata()["manifest"])["states"]["hybrid"]["prompt"]
    content = b"content 3 6 " + hashlib.sha256(b"b'cat'").digest()
    span = b"span 2 7 " + np.array(PROMPT[2:7], "<i8").tobytes() + content
    assert prompt["root"] == hashlib.sha256(b"('adapter',3)").hexdigest()
    assert prompt["marks"] == [
        {"position": 3, "digest": hashlib.sha256(content).hexdigest()},
        {"position": 2, "digest": hashlib.sha256(span).hexdigest()},
    ]


def test_the_manual_names_every_field():
    schema = StateDescription.model_json_schema()
    fields = {name for model in [schema, *schema["$defs"].values()] for name in model.get("properties", ())}
    page = (ROOT / "docs" / "saving.md").read_text(encoding="utf-8")
    assert fields - set(re.findall(r'[`"](\w+)[`"]', page)) == set()
