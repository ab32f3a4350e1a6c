"""Tokens of a bidirectional span see each other, and everything else stays causal."""

import random

import numpy as np
import pytest
import torch

import attnmux
from attnmux import InvalidInputError, PlanParams, PositionalEmbeddingParams, UnsupportedError
from attnmux.forward.rules import visible_groups
from tests.helpers import BACKENDS, Bench, assert_close, make_cache, make_metadata

CACHED = [0, 37, 90, 20]
LENS = [150, 70, 1, 30]
SPANS = [[(0, 9), (9, 20), (33, 140)], [(40, 41), (50, 107)], [], []]


def dense_mask(cached, new, spans, window=None, chunk=None):
    """Gemma 3's mask, as Transformers composes it."""
    t = torch.arange(cached, cached + new)[:, None]
    s = torch.arange(cached + new)
    mask = s <= t
    for start, end in spans:
        mask = mask | ((start <= t) & (t < end) & (start <= s) & (s < end))
    if window:
        mask = mask & (s > t - window)
    if chunk:
        mask = mask & (s // chunk == t // chunk)
    return mask


def expect(bench, cached, lens, spans, qkv, **rules):
    rows = zip(cached, lens, spans, *(x.split(lens) for x in qkv), strict=True)
    results = []
    for request, (before, new, own_spans, *tensors) in enumerate(rows):
        mask = dense_mask(before, new, own_spans, **rules).to(bench.device)
        results.append(bench.expect([request], [new], *tensors, mask=mask))
    return torch.cat(results)


def filled(backend, cached, **layer):
    bench = Bench(backend, layer=layer)
    qkv = bench.draw(sum(cached))
    ids = list(range(len(cached)))
    with bench.metadata.step(ids, cached):
        bench.layer(*qkv, bench.metadata)
    for request, k, v in zip(ids, qkv[1].split(cached), qkv[2].split(cached), strict=True):
        bench.history[request] = k, v
    return bench


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("window", "chunk"), [(None, None), (120, None), (24, None), (24, 48)])
def test_spans_in_a_mixed_batch(backend, window, chunk):
    bench = filled(backend, CACHED, attention_chunk_size=chunk)
    qkv = bench.draw(sum(LENS))
    with bench.metadata.step([0, 1, 2, 3], LENS, bidirectional_spans=SPANS):
        out = bench.layer(*qkv, bench.metadata, attention_window_size=window)
        causal = bench.layer(*qkv, bench.metadata, attention_window_size=window, use_bidirectional_spans=False)
    history = dict(bench.history)
    assert_close(out, expect(bench, CACHED, LENS, SPANS, qkv, window=window, chunk=chunk))
    bench.history = history
    assert_close(causal, expect(bench, CACHED, LENS, [[]] * 4, qkv, window=window, chunk=chunk))


def test_the_segments_cover_each_visible_pair_once():
    draw = random.Random(0)
    for _ in range(150):
        cached = [draw.randrange(6) for _ in range(3)]
        lens = [draw.randrange(14) for _ in range(3)]
        spans = []
        for before, new in zip(cached, lens, strict=True):
            bounds = sorted(draw.choices(range(before, before + new + 1), k=draw.choice([0, 2, 4])))
            spans.append([(start, end) for start, end in zip(bounds[::2], bounds[1::2], strict=True) if start < end])
        rules = {"window": draw.choice([None, 1, 3, 8]), "chunk": draw.choice([None, None, 5])}
        cache = make_cache()
        for request, before in enumerate(cached):
            if before:
                cache.extend(request, before)
        metadata = make_metadata(cache)
        with metadata.step([0, 1, 2], lens, bidirectional_spans=spans):
            rows = metadata.core.latest_step().rows
        params = PlanParams(
            backend=attnmux.VanillaAttention, num_heads=1, num_kv_heads=1, head_dim=8, v_head_dim=8, scale=1, **rules
        )
        first_row = draw.randrange(2)
        counts = np.zeros((sum(lens[first_row:]), 20), int)
        for group in visible_groups(rows, first_row, 3, params):
            for _, q_start, q_len, k_start, k_len, offset in zip(*group.segments, strict=True):
                distance = np.arange(q_len)[:, None] + offset - np.arange(k_len)
                visible = ((distance >= 0) | (not group.causal)) & (abs(distance) < (group.window or 99))
                counts[q_start : q_start + q_len, k_start : k_start + k_len] += visible
        masks = [dense_mask(*row, **rules) for row in zip(cached, lens, spans, strict=True)][first_row:]
        expected = torch.cat([torch.nn.functional.pad(mask, (0, 20 - mask.shape[1])) for mask in masks])
        assert counts.tolist() == expected.int().tolist()


def test_a_bias_counts_true_distances_within_a_span():
    metadata = make_metadata()
    layer = attnmux.VanillaAttention(0, 2, 8, pos_embd_params=PositionalEmbeddingParams("alibi"))
    q, k, v = torch.randn(3, 12, 2, 8)
    with metadata.step(None, [12], bidirectional_spans=[[(2, 9)]]):
        out = layer(q, k, v, metadata)
    with metadata.step(None, [12]):
        dense = layer(q, k, v, metadata, attention_mask="custom", attention_mask_data=[dense_mask(0, 12, [(2, 9)])])
    assert_close(out, dense)


@pytest.mark.parametrize("rule", ["custom mask", "sink_token_length", "Star context"])
def test_rules_that_conflict_with_spans_are_refused(rule):
    metadata = make_metadata(mapping=attnmux.Mapping(cp_config={"block_size": 4}))
    layer = attnmux.VanillaAttention(0, 2, 8, sink_token_length=2)
    options = {}
    if rule == "custom mask":
        options = {"attention_mask": "custom", "attention_mask_data": [torch.ones(12, 12, dtype=torch.bool)]}
    elif rule == "sink_token_length":
        options = {"attention_window_size": 5}
    else:
        layer = attnmux.StarAttention(0, 2, 8)
    qkv = torch.randn(3, 12, 2, 8)
    with metadata.step(None, [12], num_contexts=1):
        causal = layer(*qkv, metadata, **options)
    with metadata.step(None, [12], num_contexts=1, bidirectional_spans=[[(2, 9)]]):
        with pytest.raises(UnsupportedError, match=rule):
            layer(*qkv, metadata, **options)
        assert_close(layer(*qkv, metadata, use_bidirectional_spans=False, **options), causal)


@pytest.mark.parametrize("span", [(2, 9), (7, 14)])
def test_a_span_that_a_chunk_cuts_is_refused(span):
    bench = filled("VANILLA", [5])
    with pytest.raises(InvalidInputError, match="span"), bench.metadata.step([0], [6], bidirectional_spans=[[span]]):
        bench.layer(*bench.draw(6), bench.metadata)
    assert bench.cache.num_tokens(0) == 5
