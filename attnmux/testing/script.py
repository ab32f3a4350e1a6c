"""The oracle's side of a scenario: each event's inputs, and what they must give. No backend takes part."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from attnmux import AttentionInputType
from attnmux.device import upload
from attnmux.testing.inputs import InputSource
from attnmux.testing.reference import Expected, Inputs, ReferenceLayer
from attnmux.testing.spec import Event, Fill, Row, Scenario, Step, follow, kind_order, num_tokens

_DEFAULT_MAX_POSITION = 5000  # Random positions stay below this, unless the RoPE has a limit of its own.


class Trial(NamedTuple):
    """One call of one layer, and what it must give."""

    layer_idx: int
    phase: AttentionInputType
    inputs: Inputs
    expected: Expected


class ScriptedStep(NamedTuple):
    """A step with all that is random in it drawn."""

    rows: Sequence[Row]
    positions: Tensor | None  # They are on the host.
    is_replay: bool
    trials: list[Trial]


class ScriptedFill(NamedTuple):
    """A new request, with its entries for each layer that has a cache."""

    request: int
    tokens: int
    histories: dict[int, Tensor]


ScriptedEvent: TypeAlias = ScriptedStep | ScriptedFill | Event


class Script:
    """Draws a scenario's inputs, and runs the oracle on them.

    Args:
        scenario: What happens.
        star: Star's block size and anchor size, if the backend follows them.
        device: Where the inputs are.

    Attributes:
        sources: What draws and arranges each layer's inputs, under the layer's index.
    """

    def __init__(self, scenario: Scenario, star: tuple[int, int] | None, device: torch.device) -> None:
        self.sources: dict[int, InputSource] = {}
        self._scenario = scenario
        self._device = device
        self._sorts_rows = scenario.has_phases or star is not None
        self._rng = np.random.default_rng(scenario.seed)
        self._references: dict[int, ReferenceLayer] = {}
        generator = torch.Generator(device).manual_seed(scenario.seed)
        for index, layer in scenario.attention_layers.items():
            reference = ReferenceLayer(
                layer,
                scenario.dtype,
                star=star,
                tp_size=scenario.tp_size,
                tp_rank=scenario.tp_rank,
                page_size=scenario.page_size,
            )
            if layer.kv_source is not None:
                reference.history = self._references[layer.kv_source].history
            self._references[index] = reference
            self.sources[index] = InputSource(reference, scenario.dtype, generator, scenario.cross)

    def events(self) -> Iterator[ScriptedEvent]:
        """Works through the scenario's events, one at a time. Call it once."""
        for event in self._scenario.events:
            if isinstance(event, Step):
                yield self._step(event.rows)
            elif isinstance(event, Fill):
                yield self._fill(event)
            else:
                self._change_requests(event)
                yield event

    def _fill(self, event: Fill) -> ScriptedFill:
        histories = {index: self.sources[index].history(event.tokens) for index in self._scenario.storing_layers}
        for index, history in histories.items():
            self._references[index].history[event.request] = history
        return ScriptedFill(event.request, event.tokens, histories)

    def _change_requests(self, event: Event) -> None:
        if not self._scenario.cached:  # Without a cache no request outlives its step.
            return
        for index in self._scenario.storing_layers:
            follow(event, self._references[index].history, lambda history, tokens: history[: len(history) - tokens])

    def _step(self, rows: Sequence[Row]) -> ScriptedStep:
        if self._sorts_rows:
            rows = sorted(rows, key=kind_order)
        is_replay = self._scenario.fits_graph(rows)
        positions = on_device = None
        if self._scenario.position_ids:
            positions = self._draw_positions(rows)
            on_device = upload(positions.numpy(), self._device)

        trials = []
        for index, reference in self._references.items():
            tokens = slice(0, 0)
            for phase, phase_rows in self._phases(rows, is_replay):
                tokens = slice(tokens.stop, tokens.stop + num_tokens(phase_rows))
                phase_positions = None if on_device is None else on_device[..., tokens]
                inputs = self.sources[index].draw(phase_rows, phase, phase_positions)
                trials.append(Trial(index, phase, inputs, reference.forward(phase_rows, inputs)))
        if not self._scenario.cached:
            for reference in self._references.values():
                reference.history.clear()
        return ScriptedStep(rows, positions, is_replay, trials)

    def _draw_positions(self, rows: Sequence[Row]) -> Tensor:
        position = self._scenario.first_layer.position
        shape = [num_tokens(rows)]
        limit = _DEFAULT_MAX_POSITION
        if position is not None and position.rope is not None:
            limit = position.rope.max_positions or limit
            if position.rope.mrope_section:
                shape.insert(0, 3)
        return torch.from_numpy(self._rng.integers(0, limit, shape))

    def _phases(self, rows: Sequence[Row], is_replay: bool) -> Iterator[tuple[AttentionInputType, Sequence[Row]]]:
        """The calls that each layer gets in a step."""
        if is_replay:
            yield self._scenario.graph_phase, rows
        elif not self._scenario.has_phases:
            yield AttentionInputType.mixed, rows
        else:
            for is_context, group in itertools.groupby(rows, lambda row: row.kind == "context"):
                phase = AttentionInputType.context_only if is_context else AttentionInputType.generation_only
                yield phase, list(group)
