"""Multi-head latent attention of any sizes, and results that do not depend on the other rows."""

import pytest
import torch

import attnmux
from attnmux import CacheType, InvalidInputError, MLAParams, tree_mask
from attnmux.testing import reference_attention
from tests.helpers import assert_close, make_cache, make_metadata

HEADS = 3
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.mark.parametrize("backend", ["VANILLA", "TRITON"])
@pytest.mark.parametrize(("rank", "rope", "nope", "value"), [(16, 8, 16, 16), (20, 0, 12, 7), (13, 6, 5, 9)])
def test_any_sizes_with_a_window_and_a_tree(backend, rank, rope, nope, value):
    if backend not in attnmux.available_backends():
        pytest.skip("needs Triton")
    mla = MLAParams(None, rank, rope, nope, value)
    context = attnmux.create_attention(backend, 0, HEADS, nope + rope, HEADS, mla_params=mla)
    generation = attnmux.create_attention(backend, 0, HEADS, rank + rope, 1, mla_params=mla)
    cache = make_cache(kv_heads=1, size=rank + rope, cache_type=CacheType.SELFKONLY, device=DEVICE)
    metadata = make_metadata(cache)
    with torch.device(DEVICE):
        latents = torch.randn(15, 1, rank + rope)
        q, k = torch.randn(2, 11, HEADS, nope + rope)
        v = torch.randn(11, HEADS, value)
        absorbed_q = torch.randn(4, HEADS, rank + rope)
        mask = torch.cat([torch.ones(4, 11, dtype=torch.bool), tree_mask([-1, 0, 0, 2]).to(DEVICE)], 1)

    with metadata.step([0], [11]):
        out = context(q, k, v, metadata, latent_cache=latents[:11], attention_window_size=7)
    k[..., nope:] = latents[:11, :, rank:]
    assert_close(out, reference_attention(q, k, v, window=7)[0])

    options = {"attention_mask": "custom", "attention_mask_data": [mask], "attention_window_size": 7}
    with metadata.step([0], [4]):
        out = generation(absorbed_q, None, None, metadata, latent_cache=latents[11:], **options)
    rules = {"mask": mask, "window": 7, "scale": (nope + rope) ** -0.5}
    assert_close(out, reference_attention(absorbed_q, latents, latents[..., :rank], **rules)[0])


def test_layers_of_one_head_size_are_told_apart_or_refused():
    mla = MLAParams(None, 16, 8, 16, 12)
    assert attnmux.VanillaAttention(0, 1, 24, mla_params=mla, v_head_dim=12).latent == "context"
    assert attnmux.VanillaAttention(0, 1, 24, mla_params=mla, v_head_dim=16).latent == "generation"
    with pytest.raises(InvalidInputError, match="num_kv_heads or v_head_dim"):
        attnmux.VanillaAttention(0, 4, 24, mla_params=mla)


@pytest.mark.parametrize("rules", [{}, {"attention_window_size": 9}])
@pytest.mark.parametrize("new", [1, 5])
def test_vanilla_gives_a_row_the_same_bits_in_any_batch(new, rules):
    mla = MLAParams(None, 24, 8, 16, 16)
    layer = attnmux.VanillaAttention(0, HEADS, 32, mla_params=mla, sink_token_length=2, batch_invariant=True)
    cache = make_cache(4096, kv_heads=1, size=32, cache_type=CacheType.SELFKONLY)
    metadata = make_metadata(cache)
    cache.get_buffers(0).normal_()
    for request, length in enumerate([70, 99, 60, 1, 300]):
        cache.extend(request, length)
    own = torch.randn(new, HEADS + 1, 32)
    results = []
    for ids, lens in [([0], [new]), ([0, 1, 2], [new] * 3), ([0, 3, 4, 1], [new, 40, 1, new])]:
        tokens = torch.cat([own, torch.randn(sum(lens) - new, HEADS + 1, 32)])
        with metadata.step(ids, lens):
            results.append(layer(tokens[:, 1:], None, None, metadata, latent_cache=tokens[:, :1], **rules)[:new])
        cache.rewind(0, new)
    assert all(torch.equal(result, results[0]) for result in results)
