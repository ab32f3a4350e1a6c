"""Runs a scenario on a backend and on the oracle, side by side."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from attnmux import AttentionInputType, AttentionMetadata, Mapping, StarAttention, get_attention_backend
from attnmux.device import resolve_device, upload
from attnmux.parallel.mapping import StarConfig
from attnmux.private_torch import delay_gpu
from attnmux.testing.calls import Graph, LayerCall, LayerFactory, build_layers
from attnmux.testing.checks import Checks
from attnmux.testing.pages import Pages, peak_demand
from attnmux.testing.recurrent import RecurrentLayer
from attnmux.testing.reference import Inputs
from attnmux.testing.script import Script, ScriptedEvent, ScriptedFill, ScriptedStep, Trial
from attnmux.testing.spec import Row, Scenario, kind_order, num_tokens

_OPTIONAL_FIELDS = ("seq_lens_kv", "num_contexts", "num_queries", "position_ids", "bidirectional_spans")
_DELAY_CYCLES = 2 * 10**7  # About 10 ms, which is longer than the host takes to issue a step and its checks.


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
    return _Run(factory, scenario, resolve_device(device)).run()


class _Run:
    """The backend's side of one scenario."""

    def __init__(self, factory: LayerFactory, scenario: Scenario, device: torch.device) -> None:
        self._checks = Checks(scenario)
        self._scenario = scenario
        self._device = device
        self._layers = {i: build_layers(factory, i, layer) for i, layer in scenario.attention_layers.items()}
        first = next(iter(self._layers.values())).context
        star = scenario.star if isinstance(first, StarAttention) else None
        self._script = Script(scenario, star, device)

        mapping = _mapping(scenario, star)
        self._pages: Pages | None = None
        if scenario.cached:
            self._pages = Pages(scenario, mapping, device, np.random.default_rng(scenario.seed))
        demand = peak_demand(scenario)
        max_rows = max(1, scenario.graph_batch or 0, demand.rows)
        self._recurrent: RecurrentLayer | None = None
        if self._pages and scenario.recurrent:
            self._recurrent = RecurrentLayer(self._pages.cache, max_rows, np.random.default_rng(scenario.seed))
        self._metadata: AttentionMetadata = first.Metadata(
            max_num_requests=max_rows,
            max_num_tokens=max(1, scenario.padded_tokens, demand.tokens),
            kv_cache_manager=self._pages.cache if self._pages else None,
            mapping=mapping,
        )
        self._graph_metadata = self._create_graph_metadata()
        self._graph_mask_size = scenario.padded_tokens * demand.longest_request
        self._graph: Graph | None = None
        if scenario.graph_batch and not scenario.late_capture:
            self._graph = Graph(self._calls_of_padding(), self._recurrent, self._graph_metadata, device)

    def run(self) -> float:
        """Runs all the events, and gives the verdict."""
        events: Iterable[ScriptedEvent] = self._script.events()
        if self._scenario.run_ahead:
            events = list(events)  # The oracle's many launches would fill the GPU's queue, and so hold the host back.
        for number, event in enumerate(events):
            if isinstance(event, ScriptedStep):
                self._step(number, event)
            elif self._pages and isinstance(event, ScriptedFill):
                self._fill(self._pages, event)
            elif self._pages and not isinstance(event, ScriptedFill):
                self._pages.apply(event)
                if self._recurrent:
                    self._recurrent.apply(event)
        return self._checks.verdict()

    def _fill(self, pages: Pages, event: ScriptedFill) -> None:
        if self._recurrent:
            with pages.step_to_grow([event.request], [event.tokens]) as metadata:
                self._recurrent.begin(metadata, [Row(event.request, event.tokens)])
                self._recurrent.advance(metadata)
        pages.fill(event.request, event.tokens, event.histories)

    def _create_graph_metadata(self) -> AttentionMetadata:
        scenario = self._scenario
        if not scenario.graph_batch:
            return self._metadata
        if scenario.graph_tokens:
            return self._metadata.create_cuda_graph_metadata(scenario.graph_batch, max_num_tokens=scenario.graph_tokens)
        return self._metadata.create_cuda_graph_metadata(scenario.graph_batch, scenario.draft_tokens)

    def _calls_of_padding(self) -> list[LayerCall]:
        phase = self._scenario.graph_phase
        sources = self._script.sources
        return [self._call(index, phase, source.draw((), phase), padded=True) for index, source in sources.items()]

    def _step(self, number: int, step: ScriptedStep) -> None:
        if self._scenario.run_ahead and self._device.type == "cuda":
            delay_gpu(_DELAY_CYCLES)
        metadata = self._graph_metadata if step.is_replay else self._metadata
        with self._prepared(metadata, step, self._batch_fields(number, step)):
            if self._recurrent:
                self._recurrent.begin(metadata, step.rows)
                if not step.is_replay:
                    self._recurrent.advance(metadata)
            if step.is_replay or self._scenario.storing_layers != self._scenario.attention_layers:
                self._attend(number, step, step.trials)
            else:
                # One layer at a time keeps only one copy of a pool in memory.
                for index in self._layers:
                    self._attend(number, step, [trial for trial in step.trials if trial.layer_idx == index])
        if self._pages:
            self._pages.commit(step.rows)
        if self._recurrent:
            self._checks.state(f"event {number}", self._recurrent.errs())

    def _batch_fields(self, number: int, step: ScriptedStep) -> dict[str, Any]:
        """The keywords that `step` and `prepare` have in common."""
        dummy_row = Row(request=-1, tokens=1 + self._scenario.draft_tokens)
        rows = [*step.rows, *[dummy_row] * self._num_dummy_rows(step)]
        fields: dict[str, Any] = dict.fromkeys(_OPTIONAL_FIELDS)
        fields["seq_lens"] = [row.tokens for row in rows]
        if rows[0].kv_tokens is not None:
            fields["seq_lens_kv"] = [row.new_keys for row in rows]
        if rows == sorted(rows, key=kind_order):
            fields["num_contexts"] = sum(row.kind == "context" for row in rows)
            fields["num_queries"] = sum(row.kind == "query" for row in rows)
        if step.positions is not None:
            positions = torch.nn.functional.pad(step.positions, (0, num_tokens(rows) - num_tokens(step.rows)))
            # The metadata takes positions on the host or on the device, so the steps alternate.
            fields["position_ids"] = positions if number % 2 else upload(positions.numpy(), self._device)
        if any(row.spans for row in rows):
            fields["bidirectional_spans"] = [self._spans_in_request(row) for row in rows]
        return fields

    def _num_dummy_rows(self, step: ScriptedStep) -> int:
        scenario = self._scenario
        takes_dummies = (
            step.is_replay and scenario.tables != "manager" and not (scenario.graph_tokens or scenario.cross)
        )
        if scenario.dummy_rows and takes_dummies:
            return (scenario.graph_batch or 0) - len(step.rows)
        return 0

    def _spans_in_request(self, row: Row) -> list[tuple[int, int]]:
        cached = self._pages.lengths.get(row.request, 0) if self._pages else 0
        return [(cached + start, cached + end) for start, end in row.spans]

    @contextmanager
    def _prepared(self, metadata: AttentionMetadata, step: ScriptedStep, fields: dict[str, Any]) -> Iterator[None]:
        """Describes the rows through `step` if the manager owns the pages, and otherwise through `prepare`."""
        if self._pages and self._pages.managed:
            with metadata.step(request_ids=[row.request for row in step.rows], **fields):
                yield
            return
        if self._pages:
            fields["kv_cache_params"] = self._pages.own_params(step.rows, self._num_dummy_rows(step))
        if self._scenario.one_call:
            metadata.prepare(**fields)
        else:
            for name, value in fields.items():
                setattr(metadata, name, value)
            metadata.prepare()
        yield

    def _attend(self, number: int, step: ScriptedStep, trials: list[Trial]) -> None:
        """Makes some of a prepared step's calls, and checks what they did."""
        storing = sorted({trial.layer_idx for trial in trials} & self._scenario.storing_layers.keys())
        pools_before = {}
        if self._pages:
            pools_before = {index: self._pages.poison(index) for index in storing}
        calls: Sequence[LayerCall] = [
            self._call(trial.layer_idx, trial.phase, trial.inputs, step.is_replay) for trial in trials
        ]
        originals = [call.copy_tensors() for call in calls]
        if step.is_replay:
            if self._graph is None:
                self._graph = Graph(calls, self._recurrent, self._graph_metadata, self._device)
            results = self._graph.replay(calls)
            calls = self._graph.calls
        else:
            results = [call(self._metadata) for call in calls]

        for trial, call, result, tensors in zip(trials, calls, results, originals, strict=True):
            where = f"event {number}, layer {trial.layer_idx}"
            dtype = self._script.sources[trial.layer_idx].output_dtype
            self._checks.result(
                where, call, result, trial.expected, dtype, has_dummy_rows=self._num_dummy_rows(step) > 0
            )
            self._checks.arguments(where, call, tensors)
        if self._pages is None:
            return
        for index, before in pools_before.items():
            stored = torch.cat([trial.expected.stored for trial in trials if trial.layer_idx == index])
            changes = self._pages.changes(index, step.rows, before)
            self._checks.cache(f"event {number}, layer {index}", self._scenario.storing_layers[index], changes, stored)

    def _call(self, index: int, phase: AttentionInputType, inputs: Inputs, padded: bool) -> LayerCall:
        source = self._script.sources[index]
        if padded:
            arguments = source.arguments(inputs, self._scenario.padded_tokens, self._graph_mask_size)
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
