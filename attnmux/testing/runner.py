"""Runs a scenario on a backend and on the oracle, side by side."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from attnmux import AttentionInputType, AttentionMetadata, Mapping, StarAttention, get_attention_backend
from attnmux.device import resolve_device, upload
from attnmux.parallel.mapping import StarConfig
from attnmux.testing.calls import Graph, LayerCall, LayerFactory, build_layers
from attnmux.testing.checks import Checks
from attnmux.testing.inputs import InputSource
from attnmux.testing.pages import Pages, peak_demand
from attnmux.testing.reference import Expected, Inputs, ReferenceLayer
from attnmux.testing.spec import Event, Fill, Row, Scenario, Step, follow, kind_order

_DEFAULT_MAX_POSITION = 5000  # Random positions stay below this, unless the RoPE has a limit of its own.


def run_scenario(backend: str | LayerFactory, scenario: Scenario, device: torch.device | str | None = None) -> float:
    """Checks a backend against the oracle.

    Besides the outputs, this checks the log-sum-exps, that no input changed, and that the cache gained the new keys
    and values and nothing else.

    Args:
        backend: A backend's name, its class, or anything that builds a layer from the same keywords.
        scenario: What to run.
        device: Where to run it. The default is the GPU if there is one.

    Returns:
        The worst relative error of any output.

    Raises:
        ConformanceError: A check failed.
        UnsupportedError: The backend refuses something in the scenario.
    """
    factory = get_attention_backend(backend) if isinstance(backend, str) else backend
    run = _Run(factory, scenario, resolve_device(device))
    for number, event in enumerate(scenario.events):
        if isinstance(event, Step):
            run.step(number, event.rows)
        elif isinstance(event, Fill):
            run.fill(event)
        else:
            run.change_requests(event)
    return run.checks.verdict()


class _Trial(NamedTuple):
    """A call that is yet to be made, and what it must give."""

    layer_idx: int
    call: LayerCall
    expected: Expected
    originals: dict[str, Tensor]  # Copies of the call's tensors.


class _Run:
    """The state of one scenario. Its dicts have an entry for each layer with attention, under that layer's index."""

    def __init__(self, factory: LayerFactory, scenario: Scenario, device: torch.device) -> None:
        self.checks = Checks(scenario)
        self._scenario = scenario
        self._device = device
        self._rng = np.random.default_rng(scenario.seed)
        self._layers = {i: build_layers(factory, i, layer) for i, layer in scenario.attention_layers.items()}
        first = next(iter(self._layers.values())).context
        star = scenario.star if isinstance(first, StarAttention) else None
        self._by_phase = scenario.by_phase or scenario.first_layer.mla is not None
        self._sorts_rows = self._by_phase or star is not None

        generator = torch.Generator(device).manual_seed(scenario.seed)
        self._references: dict[int, ReferenceLayer] = {}
        self._sources: dict[int, InputSource] = {}
        for i, layer in scenario.attention_layers.items():
            self._references[i] = ReferenceLayer(
                layer, scenario.dtype, star=star, tp_size=scenario.tp_size, tp_rank=scenario.tp_rank
            )
            self._sources[i] = InputSource(self._references[i], scenario.dtype, generator, scenario.cross)

        mapping = _mapping(scenario, star)
        self._pages = Pages(scenario, mapping, device, self._rng) if scenario.cached else None
        self._graph_rows = scenario.graph_batch or 0
        self._graph_tokens = self._graph_rows * (1 + scenario.draft_tokens)
        self._graph_mask_size = self._graph_tokens * peak_demand(scenario).longest_request
        batches = [event.rows for event in scenario.events if isinstance(event, Step)]
        self._metadata: AttentionMetadata = first.Metadata(
            max_num_requests=max(1, self._graph_rows, *map(len, batches)),
            max_num_tokens=max(1, self._graph_tokens, *map(_num_tokens, batches)),
            kv_cache_manager=self._pages.cache if self._pages else None,
            mapping=mapping,
        )
        self._graph = self._capture() if self._graph_rows else None

    def fill(self, event: Fill) -> None:
        histories = {index: source.history(event.tokens) for index, source in self._sources.items()}
        for index, history in histories.items():
            self._references[index].history[event.request] = history
        if self._pages:
            self._pages.fill(event.request, histories)

    def change_requests(self, event: Event) -> None:
        """Carries out a fork, a reorder, a rewind or a free. Without a cache no request outlives its step."""
        if self._pages is None:
            return
        self._pages.apply(event)
        for reference in self._references.values():
            follow(event, reference.history, lambda history, tokens: history[: len(history) - tokens])

    def step(self, number: int, rows: Sequence[Row]) -> None:
        if self._sorts_rows:
            rows = sorted(rows, key=kind_order)
        graph = self._graph if self._fits_graph(rows) else None
        metadata = graph.metadata if graph else self._metadata
        given_positions = positions = None
        if self._scenario.position_ids:
            on_host = self._draw_positions(rows)
            positions = upload(on_host.numpy(), self._device)
            # The metadata takes positions on the host or on the device, so the steps alternate.
            given_positions = on_host if number % 2 else on_host.to(self._device)

        with self._prepared(metadata, rows, given_positions):
            if graph:
                self._attend(number, list(self._layers), rows, positions, graph)
            else:
                # One layer at a time keeps only one copy of a pool in memory.
                for index in self._layers:
                    self._attend(number, [index], rows, positions, graph=None)

        if self._pages:
            self._pages.commit(rows)
        else:
            for reference in self._references.values():
                reference.history.clear()

    def _capture(self) -> Graph:
        metadata = self._metadata.create_cuda_graph_metadata(self._graph_rows, self._scenario.draft_tokens)
        phase = AttentionInputType.generation_only if self._by_phase else AttentionInputType.mixed
        calls = [self._call(index, phase, source.draw(()), padded=True) for index, source in self._sources.items()]
        return Graph(calls, metadata, self._device)

    def _fits_graph(self, rows: Sequence[Row]) -> bool:
        if len(rows) > self._graph_rows:
            return False
        tokens = 1 + self._scenario.draft_tokens
        return all(row.kind == "generation" and row.tokens == tokens and not row.kv_tokens for row in rows)

    def _draw_positions(self, rows: Sequence[Row]) -> Tensor:
        position = self._scenario.first_layer.position
        shape = [_num_tokens(rows)]
        limit = _DEFAULT_MAX_POSITION
        if position is not None and position.rope is not None:
            limit = position.rope.max_positions or limit
            if position.rope.mrope_section:
                shape.insert(0, 3)
        return torch.from_numpy(self._rng.integers(0, limit, shape))

    @contextmanager
    def _prepared(self, metadata: AttentionMetadata, rows: Sequence[Row], positions: Tensor | None) -> Iterator[None]:
        """Describes the rows through `step` if the manager owns the pages, and otherwise through `prepare`."""
        fields: dict[str, Any] = {
            "seq_lens": [row.tokens for row in rows],
            "seq_lens_kv": None,
            "num_contexts": None,
            "num_queries": None,
            "position_ids": positions,
        }
        if rows[0].kv_tokens is not None:
            fields["seq_lens_kv"] = [row.new_keys for row in rows]
        if list(rows) == sorted(rows, key=kind_order):
            fields["num_contexts"] = sum(row.kind == "context" for row in rows)
            fields["num_queries"] = sum(row.kind == "query" for row in rows)

        if self._pages and self._pages.managed:
            with metadata.step(request_ids=[row.request for row in rows], **fields):
                yield
            return
        if self._pages:
            fields["kv_cache_params"] = self._pages.own_params(rows)
        for name, value in fields.items():
            setattr(metadata, name, value)
        metadata.prepare()
        yield

    def _attend(
        self, number: int, indices: list[int], rows: Sequence[Row], positions: Tensor | None, graph: Graph | None
    ) -> None:
        """Runs some layers on a prepared step, and checks what they did."""
        pools_before = {}
        if self._pages:
            pools_before = {index: self._pages.poison(index) for index in indices}
        trials = []
        for index in indices:
            trials += self._trials(index, rows, positions, padded=graph is not None)

        calls: Sequence[LayerCall] = [trial.call for trial in trials]
        if graph:
            results = graph.replay(calls)
            calls = graph.calls
        else:
            results = [call(self._metadata) for call in calls]

        for trial, call, result in zip(trials, calls, results, strict=True):
            where = f"event {number}, layer {trial.layer_idx}"
            self.checks.result(where, call, result, trial.expected, self._sources[trial.layer_idx].output_dtype)
            self.checks.arguments(where, call, trial.originals)
        if self._pages is None:
            return
        for index, before in pools_before.items():
            stored = torch.cat([trial.expected.stored for trial in trials if trial.layer_idx == index])
            changes = self._pages.changes(index, rows, before)
            self.checks.cache(f"event {number}, layer {index}", self._references[index].layer, changes, stored)

    def _trials(self, index: int, rows: Sequence[Row], positions: Tensor | None, padded: bool) -> list[_Trial]:
        """Draws one layer's inputs for each phase of a step, and runs the oracle on them."""
        trials = []
        tokens = slice(0, 0)
        for phase, phase_rows in self._phases(rows):
            tokens = slice(tokens.stop, tokens.stop + _num_tokens(phase_rows))
            inputs = self._sources[index].draw(phase_rows, None if positions is None else positions[..., tokens])
            expected = self._references[index].forward(phase_rows, inputs)
            call = self._call(index, phase, inputs, padded)
            originals = {name: tensor.clone() for name, tensor in call.tensors().items()}
            trials.append(_Trial(index, call, expected, originals))
        return trials

    def _phases(self, rows: Sequence[Row]) -> Iterator[tuple[AttentionInputType, Sequence[Row]]]:
        if not self._by_phase:
            yield AttentionInputType.mixed, rows
            return
        for is_context, group in itertools.groupby(rows, lambda row: row.kind == "context"):
            phase = AttentionInputType.context_only if is_context else AttentionInputType.generation_only
            yield phase, list(group)

    def _call(self, index: int, phase: AttentionInputType, inputs: Inputs, padded: bool) -> LayerCall:
        source = self._sources[index]
        if padded:
            arguments = source.arguments(inputs, self._graph_tokens, self._graph_mask_size)
        else:
            arguments = source.arguments(inputs)
        if phase != AttentionInputType.mixed:
            arguments["attention_input_type"] = phase
        layers = self._layers[index]
        layer = layers.context if phase == AttentionInputType.context_only else layers.generation
        return LayerCall(layer, arguments, self._scenario.repeat)


def _mapping(scenario: Scenario, star: tuple[int, int] | None) -> Mapping:
    cp_config = None
    if star is not None:
        block, anchor = star
        cp_config = StarConfig(block_size=block, cp_anchor_size=anchor)
    return Mapping(world_size=scenario.tp_size, rank=scenario.tp_rank, tp_size=scenario.tp_size, cp_config=cp_config)


def _num_tokens(rows: Sequence[Row]) -> int:
    return sum(row.tokens for row in rows)
