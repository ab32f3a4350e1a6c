"""The adapters against the installed FlashInfer, without a GPU.

FlashInfer's own Python runs for real, on CPU tensors, and its C++ bindings name the arguments that the adapters pass.
Only CUDA's runtime and the compiled modules are stand-ins; those record their calls.
"""

import contextlib
import functools
import inspect
import re
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch

import attnmux
from attnmux import FlashInferAttention, MLAParams, PositionalEmbeddingParams, QuantConfig
from attnmux.backends.flashinfer import routes
from attnmux.backends.flashinfer.variants import variants_of
from attnmux.routing.card import Card
from tests.helpers import make_cache, make_metadata

DEEPSEEK = MLAParams(1536, 512, 64, 128, 128)
CALLS = {
    "plain": ({}, {}),
    "window": ({}, {"attention_window_size": 200}),
    "cap": ({"logits_soft_cap": 30.0}, {}),
    "alibi": ({"pos_embd_params": PositionalEmbeddingParams("alibi")}, {}),
    "fp8": ({"quant_config": QuantConfig("FP8", 0.5, 0.25)}, {}),
}


class OnCpu(FlashInferAttention):
    @classmethod
    def missing(cls):
        return []

    @classmethod
    def limits(cls, params):
        return super().limits(replace(params, device_type="cuda"))


class Module:
    """Stands in for a compiled module."""

    def __init__(self, spec, calls):
        self.spec, self.calls = spec, calls

    def __getattr__(self, function):
        def record(*args):
            self.calls.append(SimpleNamespace(spec=self.spec, function=function, args=args))
            return [0]

        return record


@pytest.fixture
def library(monkeypatch, tmp_path):
    if not torch.cuda.is_available():
        monkeypatch.setenv("FLASHINFER_CUDA_ARCH_LIST", "9.0a")
    flashinfer = pytest.importorskip("flashinfer", reason="FlashInfer is not installed")
    from attnmux.backends.flashinfer import kernels, private

    calls, announced, empty = [], set(), torch.empty
    monkeypatch.setattr(flashinfer.jit.env, "FLASHINFER_GEN_SRC_DIR", tmp_path)
    monkeypatch.setattr(flashinfer.jit.core.JitSpec, "build_and_load", lambda spec: Module(spec, calls))
    # Fresh caches, so that no stand-in outlives this test.
    for name in ["get_batch_prefill_module", "get_batch_mla_module"]:
        monkeypatch.setattr(private, name, functools.cache(getattr(private, name).__wrapped__))
    monkeypatch.setattr(flashinfer.prefill, "get_batch_prefill_module", private.get_batch_prefill_module)
    monkeypatch.setattr(torch, "empty", lambda *args, pin_memory=False, **kwargs: empty(*args, **kwargs))
    monkeypatch.setattr(torch.cuda, "device", lambda device: contextlib.nullcontext())
    monkeypatch.setattr(torch.cuda, "Event", MagicMock())
    monkeypatch.setattr(torch.cuda, "current_stream", MagicMock())
    monkeypatch.setattr(flashinfer.prefill, "get_compute_capability", lambda device: (9, 0))
    monkeypatch.setattr(kernels, "pack_masks", MagicMock(return_value=torch.zeros(64, dtype=torch.uint8)))
    monkeypatch.setattr(private, "announce_compilation", lambda *args, **kw: announced.add((*args, *kw.values())))
    return SimpleNamespace(calls=calls, announced=announced, private=private, kernels=kernels, root=flashinfer)


def step(layer, metadata, ids, lens, **options):
    qkv = torch.zeros(sum(lens), (layer.num_heads + 2 * layer.num_kv_heads) * layer.head_dim, dtype=torch.bfloat16)
    with metadata.step(ids, lens):
        layer(qkv, None, None, metadata, return_lse=True, **options)


def build(**options):
    dtype = torch.float8_e4m3fn if "quant_config" in options else torch.bfloat16
    cache = make_cache(8192, page=16, size=128, dtype=dtype)
    return OnCpu(0, 8, 128, 2, **options), make_metadata(cache)


def bound(call):
    """A recorded call's arguments, by the names in the C++ binding that its module compiles."""
    (source,) = [Path(path).read_text() for path in call.spec.sources if "binding" in Path(path).name]
    function = re.search(rf"EXPORT_TYPED_FUNC\({call.function},\s*(\w+)\)", source)[1]
    declared = re.search(rf"\b{function}\((.*?)\);", source, re.DOTALL)[1]
    if "ADDITIONAL_FUNC_PARAMS" in declared:
        config = next(Path(call.spec.sources[0]).parent.glob("*config.inc")).read_text()
        more = re.findall(r"#define ADDITIONAL_FUNC_PARAMS(.*)", config)  # any earlier one is the profiler's
        declared = declared.replace("ADDITIONAL_FUNC_PARAMS", more[-1])
    parameters = [parameter.split("=")[0].rsplit(None, 1) for parameter in declared.split(",")]
    assert len(call.args) == len(parameters), f"{function} takes {parameters}"
    return {name: (" ".join(kind.split()), value) for (kind, name), value in zip(parameters, call.args, strict=True)}


def loaded_and_announced(library):
    loaded = {call.spec.name for call in library.calls}
    assert loaded == {library.private.jit_spec(*each).name for each in library.announced}
    return loaded


@pytest.mark.parametrize("name", CALLS)
def test_the_kernels_load_the_modules_that_we_name(library, name):
    options, keywords = CALLS[name]
    layer, metadata = build(**options)
    for ids, lens in [([0], [2048]), ([0], [2048]), ([1], [20]), ([2], [150]), ([0, 1], [1, 1]), ([0, 1], [4, 4])]:
        step(layer, metadata, ids, lens, **keywords)
    (params,) = metadata.plan_counts
    warmed = {library.private.jit_spec(*variant).name for variant in variants_of(params, hopper=True)}
    assert loaded_and_announced(library) <= warmed
    kernels = {(kernel, window) for kernel, _, window in library.announced}
    assert ("fa2", False) in kernels
    assert ("fa3", name == "window") in kernels or name == "alibi"
    assert {"plan", "paged_run", "ragged_run"} == {call.function for call in library.calls}


def test_a_kept_schedule_runs_on_the_new_page_lists(library):
    layer, metadata = build()
    metadata.kv_cache_manager.add_dummy_requests([0, 1], [15, 40])
    for _ in range(2):  # the second step crosses into a new page, and keeps the first one's schedule
        step(layer, metadata, [0, 1], [1, 1])
    assert [call.function for call in library.calls] == ["plan", "paged_run", "paged_run"]
    arguments = bound(library.calls[-1])
    assert arguments["paged_kv_indptr"][1].tolist() == [0, 2, 5]
    assert arguments["paged_kv_last_page_len"][1].tolist() == [1, 10]


@pytest.mark.parametrize(("cached", "function"), [(0, "ragged_run"), (30, "paged_run")])
def test_run_reads_the_mask_that_we_pack(library, cached, function):
    layer, metadata = build()
    metadata.kv_cache_manager.extend(0, cached)
    mask = torch.ones(10, cached + 10, dtype=torch.bool)
    step(layer, metadata, [0], [10], attention_mask="custom", attention_mask_data=[mask])
    assert library.calls[-1].function == function
    arguments = bound(library.calls[-1])
    assert arguments["maybe_custom_mask"][1] is library.kernels.pack_masks.return_value
    assert arguments["maybe_mask_indptr"][1].tolist() == [0, -(-mask.numel() // 8)]
    assert arguments["mask_mode_code"][1] == library.root.utils.MaskMode.CUSTOM.value


def values(call):
    return {name: value for name, (_, value) in bound(call).items()}


def repeat_through_a_wrapper(library, params, plan, run):
    """Has FlashInfer's own wrapper plan and run the same segments, and returns the calls that it made."""
    planned, given = values(plan), values(run)
    kernel = "fa2" if "fixed_split_size" in planned else "fa3"
    options = {name: planned[name] for name in ("num_qo_heads", "num_kv_heads", "head_dim_qk", "causal", "window_left")}
    options |= {"pos_encoding_mode": "ALIBI" if params.bias else "NONE", "logits_soft_cap": params.soft_cap}
    options |= {"sm_scale": given["sm_scale"], "q_data_type": params.dtype}
    outputs = {"out": given["o"], "lse": given["maybe_lse"], "return_lse": True, "enable_pdl": given["enable_pdl"]}
    workspace = torch.zeros(256, dtype=torch.uint8)
    if run.function == "paged_run":
        k, v = given["paged_k_cache"], given["paged_v_cache"]
        pages = [given[f"paged_kv_{name}"] for name in ("indptr", "indices", "last_page_len")]
        wrapper = library.root.BatchPrefillWithPagedKVCacheWrapper(workspace, "NHD", backend=kernel)
        wrapper.plan(given["qo_indptr"], *pages, page_size=k.shape[1], kv_data_type=k.dtype, **options)
        wrapper.run(given["q"], (k, v), **outputs)
    else:
        wrapper = library.root.BatchPrefillWithRaggedKVCacheWrapper(workspace, "NHD", backend=kernel)
        wrapper.plan(given["qo_indptr"], given["kv_indptr"], **options)
        wrapper.run(given["q"], given["k"], given["v"], **outputs)
    return library.calls[-2:]


@pytest.mark.parametrize("name", CALLS)
def test_the_modules_get_what_flashinfers_own_wrappers_would_give_them(library, name):
    options, keywords = CALLS[name]
    layer, metadata = build(**options)
    compared = set()
    for ids, lens in [([0], [2048]), ([0], [2048]), ([1], [20]), ([0, 1], [1, 1])]:
        step(layer, metadata, ids, lens, **keywords)
        run = library.calls[-1]
        plan = next(call for call in reversed(library.calls) if call.function == "plan")
        (params,) = metadata.plan_counts
        for ours, theirs in zip((plan, run), repeat_through_a_wrapper(library, params, plan, run), strict=True):
            assert ours.spec.name == theirs.spec.name
            got, expected = values(ours), values(theirs)
            different = [name for name in got if "workspace" in name]
            if "fixed_split_size" in got:  # fa2's planner is given pieces in place of pages
                different += ["kv_indptr", "kv_len_arr", "page_size", "fixed_split_size"]
            if not params.bias:
                different.append("maybe_alibi_slopes")
            got, expected = ({name: each[name] for name in each if name not in different} for each in (got, expected))
            torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)
        compared.add(run.function)
    assert compared == {"paged_run", "ragged_run"}


def test_a_graph_plans_the_same_launch_for_any_lengths(library):
    layer, metadata = build()
    metadata.kv_cache_manager.add_dummy_requests([0, 1, 2], [15, 40, 7000])
    graph = metadata.create_cuda_graph_metadata(3, 1)
    for ids in [0], [2, 0, 1]:
        qkv = torch.zeros(6, 12 * 128, dtype=torch.bfloat16)
        with graph.step(ids, [2] * len(ids)):
            layer(qkv, None, None, graph)
    short, long = (values(call) for call in library.calls if call.function == "plan")
    assert short["kv_indptr"][-1] == 3 < long["kv_indptr"][-1] <= 3 + 264 // 2
    fixed = {"enable_cuda_graph": True, "uniform_q_len": 2, "fixed_split_size": -1, "num_colocated_ctas": -6}
    for planned in short, long:
        assert {name: planned[name] for name in fixed} == fixed
    assert all(short[name] is long[name] for name in ("float_workspace_buffer", "int_workspace_buffer"))


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"head_dim": 512, "v_head_dim": 512}, "head sizes"),
        ({"v_head_dim": 64}, "separate value size"),
        ({"graph": True, "any_batch": True}, "graphs of any batch"),
        ({"latent": "generation", "head_dim": 320, "v_head_dim": 256}, "576/512"),
    ],
)
def test_shapes_that_it_cannot_run_are_refused_with_the_reason(changes, reason):
    params = replace(OnCpu(0, 8, 128)._forward_path.static_params, **changes)
    (given,) = FlashInferAttention.unsupported(params)
    assert reason in given


def test_a_planner_with_other_parameters_is_noticed(library, monkeypatch):
    assert library.private.missing_names() == []
    known = library.private._planner_parameters
    monkeypatch.setattr(library.private, "_planner_parameters", lambda kernel: (*known(kernel)[1:], "novelty"))
    assert set(library.private.missing_names()) == {"float_workspace_buffer", "novelty"}


def test_mla_contexts_load_the_module_that_we_name(library):
    cache = make_cache(4096, page=16, kv_heads=1, size=576, dtype=torch.bfloat16, cache_type="selfkonly")
    layer, metadata = OnCpu(0, 4, 192, mla_params=DEEPSEEK), make_metadata(cache)
    for request, tokens in enumerate([10, 2048]):
        qkv, latent = (torch.zeros(tokens, width, dtype=torch.bfloat16) for width in (4 * 512, 576))
        with metadata.step([request], [tokens]):
            layer(qkv, None, None, metadata, latent_cache=latent)
    assert len(loaded_and_announced(library)) == 2


@pytest.mark.parametrize("hopper", [True, False])
def test_mla_arguments_match_the_binding(library, monkeypatch, hopper):
    from attnmux.backends.flashinfer import mla

    for module in (mla, routes):
        monkeypatch.setattr(module, "card_of", lambda device: Card(hopper=hopper))
    cache = make_cache(256, page=16, kv_heads=1, size=576, dtype=torch.bfloat16, cache_type=attnmux.CacheType.SELFKONLY)
    cache.add_dummy_requests([0, 1], [15, 40])
    layer, metadata = OnCpu(0, 8, 576, mla_params=DEEPSEEK, softmax_scale=0.25), make_metadata(cache)
    q, latent = (torch.zeros(4, width, dtype=torch.bfloat16) for width in (8 * 576, 576))
    with metadata.step([0, 1], [2, 2]):
        layer(q, None, None, metadata, latent_cache=latent, return_lse=True)
    loaded_and_announced(library)
    plan, run = map(bound, library.calls)
    kinds = {"TensorView": torch.Tensor, "Optional<TensorView>": torch.Tensor | None, "Array<int64_t>": list}
    kinds |= {"int64_t": int, "double": float, "bool": bool}
    for name, (kind, value) in (plan | run).items():
        assert isinstance(value, kinds[kind]) and isinstance(value, bool) == (kind == "bool"), name
    lengths = {"qo_indptr": [0, 2, 4], "kv_indptr": [0, 2, 5], "kv_len": [17, 42]}
    assert {name: plan[name][1].tolist() for name in lengths} == lengths
    assert [plan[name][1] for name in ("num_heads", "head_dim_o", "causal")] == [8, 512, True]
    shapes = {"q_nope": (4, 8, 512), "q_pe": (4, 8, 64), "ckv_cache": (16, 16, 512), "kpe_cache": (16, 16, 64)}
    shapes |= {"o": (4, 8, 512), "maybe_lse": (4, 8)}
    assert {name: run[name][1].shape for name in shapes} == shapes
    scalars = {"mask_mode_code": library.root.utils.MaskMode.CAUSAL.value, "num_heads": 8, "page_size": 16}
    scalars |= {"sm_scale": 0.25, "return_lse_base_on_e": False, "ckv_scale": 1.0, "kpe_scale": 1.0}
    assert {name: run[name][1] for name in scalars} == scalars
    assert all(plan[name][1] is run[name][1] for name in ("float_workspace_buffer", "int_workspace_buffer"))


def test_a_spec_has_what_warmup_uses(library):
    spec = library.private.jit_spec("fa2", OnCpu(0, 8, 128)._forward_path.static_params, False)
    assert isinstance(spec.is_compiled, bool)
    inspect.signature(spec.build).bind(need_lock=True)
