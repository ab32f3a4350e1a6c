"""A short run of the fuzzer. Longer ones: python -m attnmux.testing.fuzz --cases 2000"""

import pytest
import torch

import attnmux
from attnmux.kvcache.states import StateTable
from attnmux.private_torch import delay_gpu
from attnmux.testing import (
    Fill,
    Fork,
    Free,
    Layer,
    Reorder,
    Rewind,
    Row,
    Scenario,
    Step,
    Swap,
    fuzz,
    random_scenario,
    run_scenario,
)
from attnmux.testing.variants import needs_rare_kernel
from tests.helpers import has_spans_in_contexts

RECURRENT_SEEDS = [seed for seed in range(150) if random_scenario(seed, "tiny").recurrent]


@pytest.mark.parametrize("backend", ["VANILLA", "STAR"])
def test_random_scenarios(backend):
    for seed in range(40):
        [(_, outcome)] = fuzz.fuzz([seed], [backend], device="cpu")
        may_refuse = backend == "STAR" and has_spans_in_contexts(random_scenario(seed))
        assert outcome == "passed" or (outcome == "refused" and may_refuse), seed


def test_random_scenarios_on_triton():
    assert fuzz.fuzz(range(4), ["TRITON"], "tiny") == {("TRITON", "passed"): 4}


def test_random_scenarios_with_recurrent_state():
    assert fuzz.fuzz(RECURRENT_SEEDS, ["VANILLA"], "tiny", "cpu") == {("VANILLA", "passed"): len(RECURRENT_SEEDS)}


def test_a_rewind_that_leaves_the_state_as_it_was_is_found(monkeypatch, capsys):
    monkeypatch.setattr(StateTable, "rewound", lambda table, record, count: table.histories[record].copy())
    assert fuzz.fuzz(RECURRENT_SEEDS, ["VANILLA"], "tiny", "cpu")["VANILLA", "failed"]
    assert "recurrent state is not its request's" in capsys.readouterr().out


def test_a_seed_names_one_scenario_and_the_draws_vary():
    drawn = [random_scenario(seed, "few") for seed in range(300)]
    assert drawn[7] == random_scenario(7, "few")
    assert {type(event) for case in drawn for event in case.events} == {Fill, Fork, Free, Reorder, Rewind, Step, Swap}
    assert not any(needs_rare_kernel(layer, case.dtype) for case in drawn for layer in case.attention_layers.values())


def test_the_command_reports_a_failure_with_its_reproduction(monkeypatch, capsys):
    class Negated(attnmux.VanillaAttention):
        def forward(self, q, *args, **options):
            return super().forward(-q, *args, **options)

    arguments = ["--seed", "3", "--cases", "1", "--backends", "VANILLA", "--space", "few", "--device", "cpu"]
    assert fuzz.main(arguments) == 0
    assert capsys.readouterr().out == "VANILLA: 1 passed, 0 refused, 0 failed\n"
    monkeypatch.setattr(fuzz, "get_attention_backend", lambda name: Negated)
    assert fuzz.main(arguments) == 1
    assert f"FAILED python -m attnmux.testing.fuzz {' '.join(arguments)}\n" in capsys.readouterr().out


@pytest.mark.gpu
def test_a_refusal_in_a_graphs_warm_up_leaves_no_work_on_its_stream():
    finished = torch.cuda.Event()

    class RefusesLate(attnmux.TritonAttention):
        def forward(self, *args, **options):
            delay_gpu(10**9)
            finished.record()
            raise attnmux.UnsupportedError("not after all")

    with pytest.raises(attnmux.UnsupportedError, match="not after all"):
        run_scenario(RefusesLate, Scenario("refused", (Layer(),), (Step((Row(0),)),), graph_batch=2))
    torch.cuda.current_stream().synchronize()
    assert finished.query()
