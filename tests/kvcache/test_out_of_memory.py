"""Each allocation of a call fails in turn. The requests stay as they were, and the call can be repeated."""

import itertools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import attnmux
from tests.helpers import BACKENDS, Bench, assert_close

WINDOWS = [64, None]  # two layer groups, so that a call can fail between them


class FailingAllocation(TorchDispatchMode):
    def __init__(self, successes):
        super().__init__()
        self.left = successes

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        upload = operator is torch.ops.aten.lift_fresh.default  # from NumPy, which on a CPU copies nothing
        if upload or any(result.alias_info is None for result in operator._schema.returns):  # no view, nor in place
            self.left -= 1
            if self.left == -1:
                raise torch.OutOfMemoryError
        return operator(*args, **kwargs or {})


class Engine(Bench):
    """Requests 0 and 1 share their pages, 2 is as long, and 3 is swapped out."""

    def __init__(self, backend):
        super().__init__(backend, 256, page=4, layers=2, max_attention_window=WINDOWS)
        self.layers = [self.layer, attnmux.create_attention(backend, 1, self.heads, self.size, self.kv_heads)]
        for lens in [9, 9, 5], [1, 1, 1]:
            self.step([0, 2, 3], lens)
        self.cache.fork(0, 1)
        self.history[1] = self.history[0]
        self.cache.swap_out(3)

    def run(self, ids, lens, inputs):
        with self.metadata.step(ids, lens):
            pairs = zip(self.layers, WINDOWS, strict=True)
            return [layer(*inputs, self.metadata, attention_window_size=window) for layer, window in pairs]

    def step(self, ids, lens):
        inputs = self.draw(sum(lens))
        expected = self.expect(ids, lens, *inputs)
        for out in self.run(ids, lens, inputs):
            assert_close(out, expected)


CALLS = {
    "decode": lambda engine, inputs: engine.run([0], [1], [x[:1] for x in inputs]),
    "mixed": lambda engine, inputs: engine.run([4, 0], [39, 1], inputs),
    "keep_path": lambda engine, _: engine.cache.keep_path(0, 5, [0, 2, 3]),
    "reorder": lambda engine, _: engine.cache.reorder([[0, 2]], cache_indirection=[[[0, 1] * 5, [1, 0] * 5]]),
    "swap_out": lambda engine, _: engine.cache.swap_out(0),
    "swap_in": lambda engine, _: engine.cache.swap_in(3),
}


@pytest.mark.parametrize("afterwards", ["repeat", "go on"])
@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_failed_allocation_changes_nothing(backend, call, afterwards):
    for successes in itertools.count():
        engine = Engine(backend)
        inputs = engine.draw(40)
        try:
            with FailingAllocation(successes):
                CALLS[call](engine, inputs)
            break
        except torch.OutOfMemoryError:
            engine.cache.check_integrity()
        assert [engine.cache.num_tokens(i) for i in range(4)] == [10, 10, 10, 6] and 4 not in engine.cache
        if afterwards == "go on":
            engine.cache.swap_in(3)
            for ids in [1], [0, 1, 2, 3]:
                engine.step(ids, [1] * len(ids))
        elif call in ("decode", "mixed"):
            engine.step(*(([0], [1]) if call == "decode" else ([4, 0], [39, 1])))
        else:
            CALLS[call](engine, inputs)
            engine.step([1], [1])
    assert successes > 0
