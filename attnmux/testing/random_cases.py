"""Draws a whole scenario from a seed: how it is run, its batches, and what happens between the steps.

Bug reports name a scenario by its seed and the version, since a new kind of draw changes what each seed gives.
"""

from dataclasses import replace
from itertools import pairwise

from attnmux.testing.dice import Dice, Space
from attnmux.testing.parts import ALIBI, nested_forks
from attnmux.testing.random_layers import Model, random_model
from attnmux.testing.spec import (
    KINDS,
    Event,
    Fill,
    Fork,
    Free,
    Kind,
    Reorder,
    Rewind,
    Row,
    Scenario,
    Step,
    Swap,
    Tables,
    follow_lengths,
    kind_order,
)

# A value that is repeated is drawn more often.
_TABLES: list[Tables] = ["manager", "manager", "manager", "manager", "lists", "host", "device"]
_IDS_PER_STEP = 100  # New requests take their ids from a range of each step's own.


def random_scenario(seed: int, space: Space = "all") -> Scenario:
    """Draws a scenario.

    Args:
        seed: Any integer. One seed and space always give the same scenario.
        space: "all" draws from every feature and shape. "few" keeps to a small set of compiled kernels, and "tiny" to
            what Triton's interpreter computes faithfully and soon.

    Returns:
        The scenario, whose name states the seed.
    """
    dice = Dice(seed, space)
    model = random_model(dice)
    scenario = _without_events(dice, model, seed)
    events = _Traffic(dice, scenario, model.cross).events()
    may_be_recurrent = scenario.cached and scenario.tables == "manager" and not model.cross
    return replace(scenario, events=events, recurrent=may_be_recurrent and dice.chance(0.25))


def _without_events(dice: Dice, model: Model, seed: int) -> Scenario:
    layers = [layer for layer in model.layers if layer is not None]
    first = layers[0]
    needs_cache = any(layer.quant or layer.mla or layer.sparse or layer.kv_source is not None for layer in layers)
    cached = needs_cache or dice.chance(0.9)
    tables = dice.choice(_TABLES)
    block = dice.length() + 3
    tp_size = dice.choice([1, 1, 3]) if first.position == ALIBI else 1
    scenario = Scenario(
        f"seed {seed}",
        model.layers,
        events=(),
        dtype=model.dtype,
        page_size=model.page_size,
        cached=cached,
        tables=tables,
        draft_tokens=dice.choice([0, 0, 2]),
        star=(block, dice.choice([0, block, dice.randint(0, block)])),
        release_pages=any(layer.window for layer in layers) and tables == "manager" and dice.chance(0.5),
        position_ids=first.rotates and dice.chance(0.25),
        by_phase=dice.chance(0.1),
        tp_size=tp_size,
        tp_rank=dice.randrange(tp_size),
        repeat=dice.chance(0.3),
        seed=seed,
        run_ahead=dice.chance(0.3),
        one_call=dice.chance(0.6),
        table_rows=dice.chance(0.4),
    )
    if not cached or dice.chance(0.5):
        return scenario
    scenario = replace(scenario, late_capture=dice.chance(0.5))
    if dice.chance(0.5):
        return replace(scenario, graph_batch=dice.choice([1, 3, 8, 16]), dummy_rows=dice.chance(0.4))
    tokens = dice.choice([8, 40] if dice.tiny else [16, 64, 200, 1000])
    return replace(scenario, graph_batch=dice.choice([3, 8, 20]), graph_tokens=tokens)


class _Traffic:
    """Draws a scenario's events, and follows the requests' lengths through them."""

    def __init__(self, dice: Dice, scenario: Scenario, cross: bool) -> None:
        self._dice = dice
        self._scenario = scenario
        self._cross = cross
        self._events: list[Event] = []
        self._lengths: dict[int, int] = {}
        self._most_known_rows = 2 if dice.tiny else 8
        first = scenario.first_layer
        self._has_spans = not (cross or first.sink_tokens or first.mask == "custom") and dice.chance(0.2)

    def events(self) -> tuple[Event, ...]:
        dice = self._dice
        if self._scenario.cached and not self._cross and dice.chance(0.15):
            self._add_nested_prefixes()
        for step in range(1, 1 + dice.randint(2, 3 if dice.tiny else 6)):
            num_changes = dice.randint(0, 4) if self._scenario.cached else 0
            for change in range(num_changes):
                self._add(self._change(unused_id=_IDS_PER_STEP * step + 10 * change))
            self._add([self._step(unused_id=_IDS_PER_STEP * step + 90)])
        return tuple(self._events)

    def _add(self, events: list[Event]) -> None:
        self._events += events
        if self._scenario.cached:
            for event in events:
                follow_lengths(event, self._lengths)

    def _add_nested_prefixes(self) -> None:
        """Outside the tiny space the prefixes are long, and the rows many, so that sharing them pays."""
        dice = self._dice
        if dice.tiny:
            self._add(nested_forks(dice.length(), [dice.length(), dice.length()], samples=2))
            self._most_known_rows = 4
        else:
            questions = [dice.randint(1, 200) for _ in range(dice.randint(2, 3))]
            self._add(nested_forks(dice.randint(300, 3000), questions, samples=dice.randint(2, 5)))
            self._most_known_rows = 16

    def _change(self, unused_id: int) -> list[Event]:
        """Something that happens between two steps. New requests are numbered from `unused_id`."""
        dice = self._dice
        lengths = self._lengths
        if not lengths or dice.chance(0.25):
            skewed = not dice.tiny and dice.chance(0.15)
            return [Fill(unused_id, dice.randint(500, 3000) if skewed else dice.length())]
        request = dice.choice(list(lengths))
        beams = dice.sample(list(lengths), min(3, len(lengths)))
        parents = dice.choices(range(len(beams)), k=len(beams))
        changes: list[list[Event]] = [
            [Fork(request, unused_id + child) for child in range(dice.choice([1, 2, 5]))],
            [Reorder(tuple(beams), tuple(parents))],
            [Free(request)],
            [Swap(request)],
        ]
        if not self._scenario.release_pages:
            changes.append([Rewind(request, dice.randint(0, min(lengths[request], 20)))])
        return dice.choice(changes)

    def _step(self, unused_id: int) -> Step:
        """A decode step that would fit the scenario's graph, or a mixed batch."""
        dice = self._dice
        scenario = self._scenario
        most = self._most_known_rows
        known = dice.sample(list(self._lengths), min(len(self._lengths), dice.choice([1, 3, most, most])))
        takes_only_decode = scenario.graph_batch and not scenario.graph_tokens
        if known and dice.chance(0.7 if takes_only_decode else 0.25):
            tokens = 1 + scenario.draft_tokens
            kv_tokens = 0 if self._cross else None
            return Step(tuple(Row(request, tokens, kv_tokens=kv_tokens) for request in known[: scenario.graph_batch]))

        num_new = dice.randint(0 if known else 1, 2)
        decodes_mostly = dice.chance(0.4)
        rows = [self._known_row(request, decodes_mostly) for request in known]
        rows += [self._row(request, "context") for request in range(unused_id, unused_id + num_new)]
        dice.shuffle(rows)
        if not dice.chance(0.3):
            rows.sort(key=kind_order)
        return Step(tuple(rows))

    def _known_row(self, request: int, decodes_mostly: bool) -> Row:
        kind: Kind = "generation" if decodes_mostly else self._dice.choice(KINDS)
        row = self._row(request, kind)
        if self._scenario.first_layer.mla:
            return replace(row, kind="generation")  # MLA's context layer takes no row that has cached tokens.
        return row

    def _row(self, request: int, kind: Kind) -> Row:
        dice = self._dice
        tokens = 1 if kind == "generation" and dice.chance(0.8) else dice.length()
        kv_tokens = dice.choice([0, dice.length()]) if self._cross else None
        if dice.chance(0.08):
            tokens = 0
        return Row(request, tokens, kind, kv_tokens, self._spans(tokens))

    def _spans(self, tokens: int) -> tuple[tuple[int, int], ...]:
        """Up to three spans among so many tokens. They may touch each other and the ends."""
        dice = self._dice
        if not self._has_spans or tokens < 2:
            return ()
        cuts = sorted({0, tokens, *dice.choices(range(tokens), k=2)})
        return tuple(span for span in pairwise(cuts) if dice.chance(0.5))
