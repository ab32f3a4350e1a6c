"""Runs a scenario on a backend and on the oracle, side by side."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from attnmux import (
    AttentionBackend,
    AttentionInputType,
    AttentionMetadata,
    AttnmuxError,
    Mapping,
    StarAttention,
    get_attention_backend,
)
from attnmux.device import resolve_device, upload
from attnmux.parallel.mapping import StarConfig
from attnmux.testing.calls import Call, Graph, Result, build_layers
from attnmux.testing.inputs import InputSource
from attnmux.testing.oracle import TOLERANCES, lse_error, output_error
from attnmux.testing.pages import Pages, bits, peak_demand
from attnmux.testing.reference import Expected, Inputs, ReferenceLayer, follow
from attnmux.testing.spec import KINDS, Fill, Row, Scenario, Step


class ConformanceError(AttnmuxError, AssertionError):
    """A backend's result is not the oracle's."""


def run_scenario(
    backend: str | Callable[..., AttentionBackend], scenario: Scenario, device: torch.device | str | None = None
) -> float:
    """Returns the worst relative error of any output, or raises `ConformanceError`.

    `backend` is a name, a class, or anything that builds a layer from the same keywords. Beside the outputs, this
    checks the log-sum-exps, that no input changed, and that the cache gained the new keys and values and nothing else.
    A backend's `UnsupportedError` passes through.
    """
    factory = get_attention_backend(backend) if isinstance(backend, str) else backend
    run = _Run(factory, scenario, resolve_device(device))
    for number, event in enumerate(scenario.events):
        if isinstance(event, Step):
            run.step(number, event.rows)
        elif isinstance(event, Fill):
            run.fill(event)
        elif run.pages:
            run.pages.apply(event)
            for reference in run.references.values():
                follow(event, reference.history, lambda history, tokens: history[: len(history) - tokens])
    return run.verdict()


class _Check(NamedTuple):
    where: str
    what: str
    error: Tensor  # read when the scenario ends, so that the host never waits for the device
    bound: float


class _Run:
    def __init__(self, factory: Callable[..., AttentionBackend], scenario: Scenario, device: torch.device) -> None:
        self.scenario = scenario
        self.device = device
        self.checks: list[_Check] = []
        self.rng = np.random.default_rng(scenario.seed)
        self.layers = {i: build_layers(factory, i, layer) for i, layer in scenario.attention_layers.items()}
        first = next(iter(self.layers.values()))[0]

        star = scenario.star if isinstance(first, StarAttention) else None
        self.by_phase = scenario.by_phase or scenario.first_layer.mla is not None
        self.needs_order = self.by_phase or star is not None
        mapping = Mapping(
            world_size=scenario.tp_size,
            rank=scenario.tp_rank,
            tp_size=scenario.tp_size,
            cp_config=StarConfig(block_size=star[0], cp_anchor_size=star[1]) if star else None,
        )
        self.references = {
            i: ReferenceLayer(layer, scenario.dtype, star=star, tp_size=scenario.tp_size, tp_rank=scenario.tp_rank)
            for i, layer in scenario.attention_layers.items()
        }
        generator, cross = torch.Generator(device).manual_seed(scenario.seed), scenario.cross
        self.sources = {i: InputSource(ref, scenario.dtype, generator, cross) for i, ref in self.references.items()}

        self.pages = Pages(scenario, mapping, device, self.rng) if scenario.cached else None
        steps = [event.rows for event in scenario.events if isinstance(event, Step)]
        batch = scenario.graph_batch or 0
        self.graph_tokens = batch * (1 + scenario.draft_tokens)
        self.graph_mask_size = self.graph_tokens * peak_demand(scenario)[1] if batch else 0
        self.metadata: AttentionMetadata = first.Metadata(
            max_num_requests=max(1, batch, *map(len, steps)),
            max_num_tokens=max(1, self.graph_tokens, *(sum(row.tokens for row in rows) for rows in steps)),
            kv_cache_manager=self.pages.cache if self.pages else None,
            mapping=mapping,
        )
        self.graph = self._capture(batch) if batch else None

    def _capture(self, batch: int) -> Graph:
        metadata = self.metadata.create_cuda_graph_metadata(batch, self.scenario.draft_tokens)
        phase = AttentionInputType.generation_only if self.by_phase else AttentionInputType.mixed
        calls = [self._call(i, phase, source.draw(()), padded=True) for i, source in self.sources.items()]
        return Graph(calls, metadata, self.device)

    def _call(self, index: int, phase: AttentionInputType, inputs: Inputs, padded: bool) -> Call:
        padding = (self.graph_tokens, self.graph_mask_size) if padded else ()
        arguments = self.sources[index].arguments(inputs, *padding)
        if phase != AttentionInputType.mixed:
            arguments["attention_input_type"] = phase
        layer = self.layers[index][0 if phase == AttentionInputType.context_only else -1]
        return Call(layer, arguments, self.scenario.repeat)

    def fill(self, event: Fill) -> None:
        histories = {index: source.history(event.tokens) for index, source in self.sources.items()}
        for index, history in histories.items():
            self.references[index].history[event.request] = history
        if self.pages:
            self.pages.fill(event.request, histories)

    def step(self, number: int, rows: Sequence[Row]) -> None:
        if self.needs_order:
            rows = sorted(rows, key=lambda row: KINDS.index(row.kind))
        shape = ("generation", 1 + self.scenario.draft_tokens)
        fits = len(rows) <= (self.scenario.graph_batch or 0)
        graph = self.graph if fits and all((r.kind, r.tokens) == shape and not r.kv_tokens for r in rows) else None
        metadata = graph.metadata if graph else self.metadata
        ids = self._position_ids(rows)
        with self._prepared(metadata, rows, ids if ids is None or number % 2 else ids.to(self.device)):
            ids = None if ids is None else upload(ids.numpy(), self.device)
            # A replay runs every layer at once. Otherwise one at a time, which keeps one copy of a pool in memory.
            for indices in [list(self.layers)] if graph else [[index] for index in self.layers]:
                self._attend(f"event {number}", indices, rows, ids, graph)
        if self.pages:
            self.pages.commit(rows)
        else:
            for reference in self.references.values():
                reference.history.clear()

    def _position_ids(self, rows: Sequence[Row]) -> Tensor | None:
        position = self.scenario.first_layer.position
        if not self.scenario.position_ids:
            return None
        rope = position.rope if position else None
        tokens = sum(row.tokens for row in rows)
        shape = (3, tokens) if rope and rope.mrope_section else (tokens,)
        return torch.from_numpy(self.rng.integers(0, (rope and rope.max_positions) or 5000, shape))

    @contextmanager
    def _prepared(self, metadata: AttentionMetadata, rows: Sequence[Row], ids: Tensor | None) -> Iterator[None]:
        kinds = [KINDS.index(row.kind) for row in rows]
        ordered = kinds == sorted(kinds)
        fields: dict[str, Any] = {
            "seq_lens": [row.tokens for row in rows],
            "seq_lens_kv": None if rows[0].kv_tokens is None else [row.new_keys for row in rows],
            "num_contexts": kinds.count(0) if ordered else None,
            "num_queries": kinds.count(1) if ordered else None,
            "position_ids": ids,
        }
        if self.pages and self.scenario.tables == "manager":
            with metadata.step(request_ids=[row.request for row in rows], **fields):
                yield
            return
        if self.pages:
            fields["kv_cache_params"] = self.pages.own_params(rows)
        for name, value in fields.items():
            setattr(metadata, name, value)
        metadata.prepare()
        yield

    def _phases(self, rows: Sequence[Row]) -> Iterator[tuple[AttentionInputType, Sequence[Row]]]:
        if not self.by_phase:
            yield AttentionInputType.mixed, rows
            return
        for is_context, part in itertools.groupby(rows, lambda row: row.kind == "context"):
            yield AttentionInputType.context_only if is_context else AttentionInputType.generation_only, list(part)

    def _attend(
        self, event: str, indices: list[int], rows: Sequence[Row], ids: Tensor | None, graph: Graph | None
    ) -> None:
        pools = {index: self.pages.poison(index) for index in indices} if self.pages else {}
        calls, expected = [], []
        for index in indices:
            start = 0
            for phase, part in self._phases(rows):
                stop = start + sum(row.tokens for row in part)
                inputs = self.sources[index].draw(part, None if ids is None else ids[..., start:stop])
                expected.append((index, self.references[index].forward(part, inputs)))
                calls.append(self._call(index, phase, inputs, padded=graph is not None))
                start = stop

        originals = [{name: tensor.clone() for name, tensor in call.tensors().items()} for call in calls]
        results = graph.replay(calls) if graph else [call(self.metadata) for call in calls]
        made = graph.calls if graph else calls
        for call, original, result, (index, wanted) in zip(made, originals, results, expected, strict=True):
            where = f"{event}, layer {index}"
            self._check_result(where, call, result, wanted, self.sources[index].output_dtype)
            for name in sorted(original.keys() - {"output"}):
                changed = (bits(call.arguments[name]) != bits(original[name])).any()
                self.checks.append(_Check(where, f"forward changed its argument {name}", changed, 0))
        for index, before in pools.items():
            stored = torch.cat([wanted.stored for layer, wanted in expected if layer == index])
            self._check_cache(f"{event}, layer {index}", index, rows, before, stored)

    def _check_result(self, where: str, call: Call, result: Result, wanted: Expected, dtype: torch.dtype) -> None:
        tokens, real = len(call.arguments["q"]), len(wanted.out)
        padded = torch.nn.functional.pad(wanted.out, (0, 0, 0, tokens - real))
        outputs = {"output": result.out, "output of a second call": result.again}
        for what, out in (outputs | {"output buffer": call.arguments.get("output")}).items():
            if out is not None:
                self._check_type(where, what, out, padded.shape, dtype)
                self.checks.append(_Check(where, what, output_error(out, padded), TOLERANCES[dtype]))
        self._check_type(where, "log-sum-exp", result.lse, (tokens, wanted.lse.shape[1]), torch.float32)
        error = lse_error(result.lse[:real], wanted.lse)
        self.checks.append(_Check(where, "log-sum-exp", error, TOLERANCES[self.scenario.dtype]))

    def _check_type(self, where: str, what: str, tensor: Tensor, shape: Sequence[int], dtype: torch.dtype) -> None:
        if (tensor.shape, tensor.dtype) != (shape, dtype):
            raise ConformanceError(
                f"{self.scenario.name}, {where}: the {what} is {tensor.dtype} {list(tensor.shape)}, "
                f"expected {dtype} {list(shape)}"
            )

    def _check_cache(self, where: str, index: int, rows: Sequence[Row], before: Tensor, stored: Tensor) -> None:
        if self.pages is None:
            return
        written, strayed = self.pages.changes(index, rows, before)
        self.checks.append(_Check(where, "the cache changed outside the new tokens' slots", strayed, 0))
        layer = self.references[index].layer
        exact = stored.itemsize == 1 or not (layer.rotates or layer.qkv_bias)
        error = output_error(written.view(stored.dtype), stored)
        if exact:
            self.checks.append(_Check(where, "the cache does not hold the new keys and values", error, 0))
        else:
            self.checks.append(_Check(where, "cache entry", error, TOLERANCES[stored.dtype]))

    def verdict(self) -> float:
        errors: list[float] = torch.stack([check.error.double() for check in self.checks]).tolist()
        failed = [(check, error) for check, error in zip(self.checks, errors, strict=True) if error > check.bound]
        if failed:
            lines = [
                f"  {where}: {what}" + (f" is off by {error:.3g}, where {bound:g} is allowed" if bound else "")
                for (where, what, _, bound), error in failed[:6]
            ]
            heading = f"{self.scenario.name}: {len(failed)} of {len(errors)} checks failed, beginning with"
            raise ConformanceError("\n".join([heading, *lines]))
        return max(error for check, error in zip(self.checks, errors, strict=True) if check.what.startswith("output"))
