"""Scenarios of what a server does: mixed steps in one graph, nested shared prefixes, and an engine's own tables."""

from collections.abc import Iterator
from dataclasses import replace

from attnmux.testing.parts import FP8, decode, deepseek, fills, nested_forks, prefill, rotary
from attnmux.testing.spec import Event, Fork, Free, Layer, Rewind, Row, Scenario, Step, Swap


def serving_scenarios(full: bool) -> Iterator[Scenario]:
    """Their layers are those of other scenarios, so that they add few kernels to compile."""
    yield from _mixed_steps(full)
    yield from _nested_prefixes(full)
    yield from _own_bookkeeping()


def _mixed_steps(full: bool) -> Iterator[Scenario]:
    """One graph takes prompts, chunks, drafts and decode rows. Steps fill its tokens or its rows, or overflow it."""
    events = (
        *fills([3, 5000 if full else 200, 64]),
        decode(3),
        Step((Row(3, 93, "context"), Row(0), Row(1), Row(2))),
        Step((Row(3, 40, "context"), Row(4, 17, "context"), Row(5, 1, "context"), Row(0, 4), Row(1, 4), Row(2))),
        Rewind(0, 2),
        Step((Row(6, 97, "context"),)),
        Step((Row(6, 96, "context"),)),
        Free(1),
        Step((Row(4, 0), Row(6))),
    )
    layers = (Layer(position=rotary(128)), Layer(window=8))
    base = Scenario("", layers, events, graph_batch=6, graph_tokens=96, run_ahead=True, repeat=False)
    yield replace(base, name="any-batch", release_pages=True)
    yield replace(base, name="any-batch-late-capture-fp8", layers=(Layer(quant=FP8),), late_capture=True)
    yield replace(base, name="any-batch-trees", layers=(Layer(mask="custom"),), tables="lists", one_call=True)

    latent = (prefill([40, 64]), Step((Row(2, 21, "context"), Row(0, 30), Row(1))), decode(3))
    yield replace(base, name="any-batch-mla", layers=(deepseek(16 if full else 2),), events=latent, page_size=64)


def _nested_prefixes(full: bool) -> Iterator[Scenario]:
    """The graph is captured before anything is shared, and the sharers then change from step to step."""
    events: tuple[Event, ...] = (
        *nested_forks(4096 if full else 100, [300, 517, 40] if full else [30, 51, 4], samples=4),
        decode(12),
        decode(12),
        Swap(4),
        Rewind(5, 30),
        Fork(1, 12),
        decode(13),
        decode(1),
        decode(7),
    )
    base = Scenario("", (Layer(8, 2),), events, graph_batch=16, run_ahead=True, repeat=False)
    yield replace(base, name="nested-prefixes-graph")
    mixed = Step((Row(13, 50, "context"), *decode(13, 2).rows))
    yield replace(base, name="nested-prefixes-any-batch", events=(*events, mixed), graph_tokens=80)


def _own_bookkeeping() -> Iterator[Scenario]:
    """An engine keeps a table on the device, and pads its decode batches itself."""
    events = (prefill([40, 16, 3]), decode(3), Fork(0, 3), decode(4), Free(3), decode(1), decode(2))
    base = Scenario("", (Layer(),), events, graph_batch=6, one_call=True, dummy_rows=True, run_ahead=True)
    yield replace(base, name="engine-device-table", tables="device", table_rows=True)
    yield replace(base, name="engine-lists", tables="lists", late_capture=True)
