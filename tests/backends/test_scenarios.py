"""The conformance scenarios on every backend, and the checks that span several runs."""

import math
from functools import partial

import pytest
import torch

import attnmux
from attnmux import UnsupportedError
from attnmux.testing import (
    TOLERANCES,
    ConformanceError,
    reference_attention,
    relative_error,
    run_scenario,
    scenarios,
)
from attnmux.testing.variants import needs_rare_kernel
from tests.helpers import HOPPER, has_spans_in_contexts

SMALL, FULL, TINY = (scenarios(size) for size in ("small", "full", "tiny"))
GPU_BACKENDS = ["FLASHINFER", "STAR", "TRITON", "AUTO"]
EVERYWHERE = [(name, "cpu") for name in ("VANILLA", "STAR", "AUTO")]
EVERYWHERE += [pytest.param(name, "cuda", marks=pytest.mark.gpu) for name in GPU_BACKENDS]
EVERYWHERE += [pytest.param("HOPPER", "cuda", marks=HOPPER.marks)]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def each(listed):
    return pytest.mark.parametrize("scenario", listed, ids=lambda scenario: scenario.name)


def refuses(backend, layer, scenario, device):
    """Every refusal that is expected. Any other fails its test."""
    position = layer.position and layer.position.type
    if backend == "FLASHINFER":
        two_sided = layer.window and layer.mask != "causal"
        return (
            scenario.dtype == torch.float32
            or (layer.head_dim not in (64, 128, 256) and not layer.mla)
            or layer.cache_dtype(scenario.dtype) == torch.int8
            or position == "relative"
            or layer.batch_invariant
            or layer.v_head_dim
            or scenario.graph_tokens
            or layer.sparse
            or layer.key_indices
            or (layer.mla and (layer.mla.kv_lora_rank != 512 or layer.window or layer.mask == "custom"))
            or (position == "alibi" and (layer.soft_cap or two_sided))
        )
    if backend == "HOPPER":
        return (
            scenario.dtype == torch.float32
            or layer.cache_shape[1:] not in [(64, 64), (128, 128), (192, 128), (256, 256)]
            or layer.cache_dtype(scenario.dtype) == torch.int8
            or position in ("alibi", "relative")
            or layer.key_indices
            or layer.sparse
            or layer.mla  # Each scenario of MLA has the generation phase.
        )
    if backend == "VANILLA":
        return device == "cuda" and scenario.graph_batch
    return backend == "STAR" and has_spans_in_contexts(scenario)


def conforms(backend, scenario, device):
    if any(refuses(backend, layer, scenario, device) for layer in scenario.attention_layers.values()):
        with pytest.raises(UnsupportedError):
            run_scenario(backend, scenario, device)
    else:
        run_scenario(backend, scenario, device)
    if device == "cuda" and torch.cuda.memory_reserved() > 2**31:
        torch.cuda.empty_cache()  # other workers share the GPU


@each(SMALL)
@pytest.mark.parametrize("backend", ["VANILLA", "STAR", "AUTO"])
def test_on_the_cpu(backend, scenario):
    conforms(backend, scenario, "cpu")


@each(TINY)
@pytest.mark.parametrize("backend", ["TRITON", "VANILLA"])
def test_tiny(backend, scenario):
    conforms(backend, scenario, "cuda" if torch.cuda.is_available() else "cpu")


@each(TINY[:2])
def test_star_over_triton(scenario):
    run_scenario(partial(attnmux.StarAttention, inner_backend="TRITON"), scenario)


# The backend varies fastest, so that one worker tends to get all the users of a compiled kernel.
@pytest.mark.gpu
@pytest.mark.parametrize("backend", [HOPPER, *GPU_BACKENDS])
@each(FULL)
def test_on_the_gpu(backend, scenario):
    conforms(backend, scenario, "cuda")


@pytest.mark.gpu
@each(SMALL[::6])
def test_vanilla_on_the_gpu(scenario):
    conforms("VANILLA", scenario, "cuda")


def test_names_are_distinct_and_kernels_few():
    for listed in (SMALL, FULL, TINY):
        assert len({scenario.name for scenario in listed}) == len(listed)
        for scenario in listed:
            assert not any(needs_rare_kernel(layer, scenario.dtype) for layer in scenario.attention_layers.values())


def faulty(fault):
    class Faulty(attnmux.VanillaAttention):
        def forward(self, q, k, v, metadata, **options):
            out, lse = super().forward(q, k, v, metadata, **options)
            fault(q=q, out=out, lse=lse, pool=metadata.kv_cache_manager.get_buffers(0))
            return out, lse

    return Faulty


@pytest.mark.parametrize(
    ("fault", "complaint"),
    [
        (lambda out, **_: out[-1].mul_(1.0001), "output is off"),
        (lambda out, **_: out[0, 0].fill_(math.nan), "output is off by inf"),
        (lambda lse, **_: lse.div_(math.log(2)), "log-sum-exp is off"),
        (lambda q, **_: q.neg_(), "changed its argument q"),
        (lambda pool, **_: pool.nan_to_num_(), "outside the new tokens' slots"),
        (lambda pool, **_: pool.mul_(1 + 2e-7), "does not hold the new keys"),
    ],
)
def test_the_runner_notices_a_fault(fault, complaint):
    with pytest.raises(ConformanceError, match=complaint):
        run_scenario(faulty(fault), TINY[0], "cpu")


class StarBatch:
    """Two contexts, two queries and two generations, with their histories in the cache."""

    CACHED, NEW = (0, 0, 318, 356, 256, 258), (356, 400, 4, 10, 1, 1)

    def __init__(self, backend, device, kv_heads):
        torch.manual_seed(0)
        heads = 32 if device == "cuda" else 4
        kv_heads = [count and count * heads // 32 for count in kv_heads]
        config = {"cp_type": "star_attention", "block_size": 128, "cp_anchor_size": 64}
        mapping = attnmux.Mapping(cp_config=config if backend == "STAR" else None)
        self.cache = attnmux.KVCacheManager(
            attnmux.KvCacheConfig(max_tokens=4096),
            attnmux.CacheType.SELF,
            num_layers=len(kv_heads),
            num_kv_heads=kv_heads,
            head_dim=64,
            tokens_per_block=64,
            dtype=torch.float16,
            device=device,
        )
        self.cache.add_dummy_requests(
            range(6), [cached + new for cached, new in zip(self.CACHED, self.NEW, strict=True)]
        )
        self.layers = []
        for index, count in enumerate(kv_heads):
            if count:
                self.cache.get_buffers(index).normal_()
                layer = attnmux.create_attention(backend, index, heads, 64, count)
                qkv = torch.randn(sum(self.NEW), (heads + 2 * count) * 64, dtype=torch.float16, device=device)
                self.layers.append((layer, qkv.split(self.NEW)))
        self.metadata = layer.Metadata(
            max_num_requests=6, max_num_tokens=1024, kv_cache_manager=self.cache, mapping=mapping
        )

    def prepare(self, rows):
        self.metadata.request_ids, self.metadata.seq_lens = rows, [self.NEW[row] for row in rows]
        self.metadata.num_contexts = sum(row < 2 for row in rows)
        self.metadata.num_queries = sum(row in (2, 3) for row in rows)
        self.metadata.kv_cache_params = attnmux.KVCacheParams(True, [self.CACHED[row] for row in rows])
        self.metadata.prepare()

    def forward(self, rows):
        """Each row's output, with the layers side by side."""
        outs = [
            layer.forward(torch.cat([qkv[row] for row in rows]), None, None, self.metadata)
            for layer, qkv in self.layers
        ]
        return dict(zip(rows, torch.cat(outs, 1).split([self.NEW[row] for row in rows]), strict=True))


@pytest.mark.parametrize(("backend", "device"), EVERYWHERE)
def test_a_row_gives_the_same_in_any_batch(backend, device):
    batch = StarBatch(backend, device, [8, 16])
    batch.prepare(list(range(6)))
    together = batch.forward(list(range(6)))
    for rows in ([0], [1, 3], [3, 2, 5], [1, 0, 4], [5, 4], [2]):
        batch.prepare(rows)
        for row, out in batch.forward(rows).items():
            assert relative_error(out, together[row]) < TOLERANCES[torch.float16]


@pytest.mark.parametrize(("kv_heads", "keys"), [([8, 8], 1), ([8, 16], 2), ([8, None, 16, 8], 2)])
@pytest.mark.parametrize(("backend", "device"), EVERYWHERE)
def test_each_key_is_planned_once_per_prepare(backend, device, kv_heads, keys):
    batch, rows = StarBatch(backend, device, kv_heads), list(range(6))
    batch.prepare(rows)
    batch.forward(rows)
    assert list(batch.metadata.plan_counts.values()) == [1] * keys
    batch.metadata.prepare()
    assert list(batch.metadata.plan_counts.values()) == [2] * keys
    batch.forward(rows)
    assert list(batch.metadata.plan_counts.values()) == [2] * keys


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("heads", [3, 128])
@pytest.mark.parametrize("layout", ["flat", "heads", "strided"])
def test_merging_parts_gives_the_whole(device, dtype, heads, layout):
    torch.manual_seed(0)
    q, (k, v) = torch.randn(5, heads, 128, device=device), torch.randn(2, 40, 1, 128, device=device)
    parts = [
        reference_attention(q, *kv, causal=False) for kv in zip(k.split([3, 30, 7]), v.split([3, 30, 7]), strict=True)
    ]
    outs, lses = [out.to(dtype) for out, _ in parts], [lse.float() for _, lse in parts]
    if layout == "flat":
        outs = [out.flatten(1) for out in outs]
    elif layout == "strided":
        outs, lses = torch.stack(outs, 2).unbind(2), torch.stack(lses, 2).unbind(2)
    out, lse = attnmux.merge_states(outs, lses)
    expected, expected_lse = reference_attention(q, k, v, causal=False)
    assert (out.dtype, out.shape, lse.dtype) == (dtype, outs[0].shape, torch.float32)
    assert relative_error(out, expected) < TOLERANCES[dtype]
    assert relative_error(lse, expected_lse) < TOLERANCES[torch.float32]


@pytest.mark.parametrize("device", DEVICES)
def test_merging_empty_and_distant_states(device):
    lses = torch.tensor([[-math.inf, -math.inf, 200, -300, 0], [-math.inf, 1, 0, -100, math.log(3)]], device=device)
    outs = torch.tensor([[0, math.nan, 1, 1, 1], [0, 5, 5, 5, 5]], dtype=torch.float16, device=device)
    out, lse = attnmux.merge_states(list(outs[..., None, None].repeat(1, 1, 1, 64)), list(lses[..., None]))
    assert out.tolist() == [[[value] * 64] for value in (0, 5, 1, 5, 4)]
    assert lse.flatten().tolist() == pytest.approx([-math.inf, 1, 200, -100, math.log(4)])


@pytest.mark.parametrize("change", [{"decode_tokens": 112}, {"prefill_threshold": 0.96}, {"recent_tokens": 17}])
def test_the_runner_notices_another_choice_of_pages(change):
    """Close choices are not compared, and that must leave enough of them."""

    def build(sparse, **options):
        return attnmux.VanillaAttention(sparse=sparse.model_copy(update=change), **options)

    [scenario] = [each for each in SMALL if each.name == "sparse"]
    with pytest.raises(ConformanceError, match="output is off"):
        run_scenario(build, scenario, "cpu")
