"""The serving benchmark is fair: its peers' block manager gives each row the keys that attnmux's cache gives it."""

import pytest
import torch

from attnmux.testing import TOLERANCES, reference_attention, relative_error
from benchmarks.serving import trace
from benchmarks.serving.engine import Engine, Model
from benchmarks.serving.ours import Attnmux
from benchmarks.serving.paging import Pages

MODEL = Model(layers=1, heads=1, kv_heads=1, head_dim=16, dtype=torch.float32, device=torch.device("cpu"))


class OracleOnPages(Engine):
    """The peers' block manager, with the oracle for a kernel. It attends only for each row's last token."""

    def __init__(self, max_tokens):
        self.pages = Pages(MODEL, max_tokens)
        self.q, self.k, self.v = MODEL.projections().unflatten(1, (3, 1, -1)).unbind(1)

    def admit(self, arrival):
        self.pages.admit(arrival)

    def fork(self, parent, child):
        self.pages.fork(parent, child)

    def free(self, request_id):
        self.pages.free(request_id)

    def run(self, step):
        batch = self.pages.extend(step)
        pools = self.pages.pools[0]
        for pool, new in zip(pools, (self.k, self.v), strict=True):
            pool.flatten(0, 1)[batch.slots] = new[: len(batch.slots)]
        outputs = []
        for row, total, end in zip(batch.table_rows, batch.totals, batch.new.cumsum(), strict=True):
            k, v = pools[:, self.pages.table[row, : total // trace.PAGE_SIZE + 1]].flatten(1, 2)[:, :total]
            outputs.append(reference_attention(self.q[end - 1 : end], k, v)[0])
        return torch.cat(outputs)


def test_both_block_managers_give_the_same_results(monkeypatch):
    monkeypatch.setattr(trace, "_MAX_NEW_TOKENS", 6)
    monkeypatch.setattr(trace, "_SYSTEM_PROMPT_LENGTHS", (32, 64))
    steps = trace.make_trace(6, kinds={"chat": 0.6, "samples": 0.4})
    assert any(step.forks for step in steps)
    assert any(arrival.cached for step in steps for arrival in step.arrivals)
    ours = Attnmux(MODEL, trace.tokens_held(steps))
    theirs = OracleOnPages(trace.tokens_held(steps))
    for step in steps:
        last_tokens = torch.tensor(step.lens).cumsum(0) - 1
        assert relative_error(ours.serve(step)[last_tokens], theirs.serve(step)) < TOLERANCES[torch.float32]


@pytest.mark.parametrize("seed", range(3))
def test_a_trace_keeps_to_its_limits_and_finishes_every_request(seed):
    steps = trace.make_trace(96, seed)
    assert max(sum(step.lens) for step in steps) == trace.MAX_STEP_TOKENS
    assert max(len(step.ids) for step in steps) <= trace.MAX_ROWS
    started = {arrival.id for step in steps for arrival in step.arrivals}
    started |= {fork.child for step in steps for fork in step.forks}
    assert sorted(request for step in steps for request in step.finished) == sorted(started)
