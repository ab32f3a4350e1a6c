"""Scenarios in which a query reads only some of its keys."""

from collections.abc import Iterator
from dataclasses import replace

from attnmux.configs.sparse import SparseParams
from attnmux.testing.parts import decode, deepseek, fills, prefill, rotary
from attnmux.testing.spec import Fork, Layer, Rewind, Row, Scenario, Step, Swap


def sparse_scenarios(full: bool) -> Iterator[Scenario]:
    """Each has a prompt, a chunk and decode steps, of which the last run under a graph."""
    long_row = 5000 if full else 300
    mixed = Step((Row(0, 30), Row(1), Row(2)))
    events = (prefill([70, 9]), *fills([long_row], first=2), mixed, decode(3), decode(2))
    base = Scenario("", (), events, graph_batch=3, repeat=False)

    by_key = Layer(key_indices=200)
    by_page = Layer(key_indices=40, key_block=16, indices_by_head=True)
    yield replace(base, name="key-indices", layers=(by_key, by_page, replace(by_page, key_indices=3)))
    yield replace(base, name="key-indices-mla", layers=(replace(deepseek(16 if full else 2), key_indices=200),))

    sparse = SparseParams(decode_tokens=96, prefill_threshold=0.97, recent_tokens=1, dense_prompt_tokens=8)
    layers = (Layer(8, 2, sparse=sparse, position=rotary(128)), Layer(8, 2, sparse=sparse))
    prompts = Step((Row(0, 400, "context"), Row(1, 47, "context")))
    mixed = Step((Row(0, 90, "context"), Row(1), Row(2)))
    events = (prompts, *fills([long_row], first=2), mixed, Fork(0, 3), Rewind(3, 40), Swap(0), *[decode(4)] * 3)
    base = replace(base, layers=layers, events=events, graph_batch=4, star=(160, 40))
    yield replace(base, name="sparse")
    yield replace(base, name="sparse-any-batch", layers=layers[1:], graph_tokens=128, run_ahead=True)
