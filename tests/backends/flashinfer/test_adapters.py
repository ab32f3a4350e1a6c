"""The numbers that the adapters hand to FlashInfer's kernels, judged without a GPU.

The oracle stands in for the compiled modules, by their documented contract. That catches a wrong window, scale or page
length in CI; only the `gpu` tests say anything about the kernels themselves.
"""

import math

import pytest
import torch

from attnmux import QuantConfig
from attnmux.testing import Fill, Layer, Row, Scenario, Step, reference_attention, run_scenario
from tests.backends.flashinfer.test_api import Module, OnCpu, bound, library  # noqa: F401
from tests.backends.test_sparse_kernels import compare_indexed_mla


class Computing(Module):
    def __getattr__(self, function):
        record = super().__getattr__(function)

        def call(*args):
            record(*args)
            named = {name: value for name, (_, value) in bound(self.calls[-1]).items()}
            return [len(self.calls) - 1] if function == "plan" else self.run(**named)

        return call

    def run(self, plan_info_vec, q, qo_indptr, o, maybe_lse, mask_mode_code, window_left, sm_scale, **rest):
        planned = {name: value for name, (_, value) in bound(self.calls[plan_info_vec[0]]).items()}
        assert torch.equal(planned["qo_indptr"], qo_indptr)
        if "fixed_split_size" in planned:
            lengths = torch.tensor([len(keys_of(row, **rest)[0]) for row in range(len(qo_indptr) - 1)])
            pieces = (-(-lengths // planned["page_size"])).clamp(min=1)
            assert planned["kv_indptr"].diff().tolist() == pieces.tolist(), "a stale schedule"
        for row in range(len(qo_indptr) - 1):
            queries, window = slice(*qo_indptr[row : row + 2]), window_left + 1 or None
            rules = {"scale": sm_scale, "causal": mask_mode_code == 1, "window": window}
            o[queries], lse = reference_attention(q[queries], *keys_of(row, **rest), **rules)
            if maybe_lse is not None:
                maybe_lse[queries] = lse / math.log(2)


def keys_of(row, **given):
    if "kv_indptr" in given:
        return [given[name][slice(*given["kv_indptr"][row : row + 2])] for name in "kv"]
    pages = given["paged_kv_indices"][slice(*given["paged_kv_indptr"][row : row + 2])]
    length = max(len(pages) - 1, 0) * given["paged_k_cache"].shape[1] + given["paged_kv_last_page_len"][row]
    return [given[f"paged_{name}_cache"].float()[pages].flatten(0, 1)[:length] for name in "kv"]


LAYERS = {
    "plain": Layer(),
    "window": Layer(window=21),
    "fp8": Layer(quant=QuantConfig("FP8", 0.25, 0.5)),
}


@pytest.mark.parametrize("graph_batch", [None, 3])
@pytest.mark.parametrize("name", LAYERS)
def test_the_kernels_are_asked_for_the_oracles_result(library, monkeypatch, name, graph_batch):  # noqa: F811
    monkeypatch.setattr(library.root.jit.core.JitSpec, "build_and_load", lambda spec: Computing(spec, library.calls))
    decode = Step((Row(0), Row(1)))  # in which row 1 gains a page, and with it a piece
    events = Fill(0, 700), Step((Row(1, 126, "context"), Row(0, 30, "query"))), *[decode] * 4
    run_scenario(OnCpu, Scenario(name, (LAYERS[name],), events, graph_batch=graph_batch, repeat=False), "cpu")


class LatentModule(Module):
    """Plans pieces of 64 keys into arrays of 64 entries, and runs whatever the schedule says by then."""

    ARRAYS = ("q_indptr", "kv_indptr", "kv_len", "kv_start", "kv_end", "work_indptr")

    def plan(self, workspace, schedule, staging, qo_indptr, kv_indptr, kv_len, *rest):
        from attnmux.backends.flashinfer.private import _latent_plan_fields

        items = [
            (int(qo_indptr[row]), int(kv_indptr[row]), length, start, min(start + 64, length))
            for row, length in enumerate(kv_len.tolist())
            for start in range(0, max(length, 1), 64)
        ]
        arrays = schedule.view(torch.int32)[: 6 * 64].view(6, 64)
        arrays[:5, : len(items)] = torch.tensor(items).T
        arrays[5, :2] = torch.tensor([0, len(items)])
        info = {f"{name}_offset": 4 * 64 * index for index, name in enumerate(self.ARRAYS)} | {"num_blks_y": 1}
        return [info.get(name, 0) for name in _latent_plan_fields()]

    def run(self, workspace, schedule, info, q, q_pe, latents, rotary, slots, out, lse, *rest):
        arrays = schedule.view(torch.int32)[: 6 * 64].view(6, 64)
        keys = [[] for _ in q]
        for query, first, length, start, end in arrays[:5, : arrays[5, 1]].T.tolist():
            assert start % 64 == 0 and (start < end <= length or start == end == 0)
            keys[query] += slots[first + start : first + end].tolist()
        entries = torch.cat([latents, rotary], 2)
        for query, own in enumerate(keys):
            whole = torch.cat([q, q_pe], 2)[query, None]
            result = reference_attention(whole, entries[own], latents[own], scale=rest[3], causal=False)
            out[query], lse[query] = result[0].view_as(out[query]), result[1][0] / math.log(2)


@pytest.mark.skipif(torch.cuda.is_available(), reason="Triton's interpreter is off where there is a GPU")
@pytest.mark.parametrize("count", [10, 700])
def test_the_mla_schedule_is_fitted_to_the_visible_indices(library, monkeypatch, count):  # noqa: F811
    monkeypatch.setattr(library.private, "latent_module", lambda name, params: LatentModule(None, []))
    compare_indexed_mla(OnCpu, 2, count, [300, 0, 90], [1, 3, 2])
