"""Draws a whole scenario from a seed: layers, options, batches, and what happens between the steps.

Bug reports name a scenario by its seed, so the order of the draws must not change.
"""

import random
from dataclasses import replace
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

import torch

from attnmux.configs.layer import MLAParams, PositionalEmbeddingParams
from attnmux.testing.parts import ALIBI, FP8, INT8, LATENT_FP8, RELATIVE, deepseek, rotary
from attnmux.testing.spec import (
    KINDS,
    Event,
    Fill,
    Fork,
    Free,
    Kind,
    Layer,
    Layout,
    Mask,
    Reorder,
    Rewind,
    Row,
    Scenario,
    Step,
    Tables,
    follow_lengths,
    kind_order,
)

Space: TypeAlias = Literal["all", "few", "tiny"]

_T = TypeVar("_T")


class _Variant(NamedTuple):
    """The choices that select a compiled kernel. A window of 1 stands for any, whose size is drawn later."""

    layer: Layer
    dtype: torch.dtype
    page_size: int


_SATURATING_FP8 = FP8.model_copy(update={"k_scale": 0.003, "v_scale": 0.7})
_TWO_SIDED = RELATIVE.model_copy(update={"bidirectional": True})
_SMALL_MLA = MLAParams(q_lora_rank=None, kv_lora_rank=96, qk_rope_head_dim=64, qk_nope_head_dim=32, v_head_dim=48)

# In these lists, a value that is repeated is drawn more often.
_FEW_VARIANTS = [
    _Variant(Layer(8, 2), torch.bfloat16, page_size=16),
    _Variant(Layer(8, 2), torch.bfloat16, page_size=16),
    _Variant(Layer(5, 1, 64), torch.float16, page_size=5),
    _Variant(Layer(2, 2, 256), torch.bfloat16, page_size=1),
    _Variant(Layer(8, 2, window=1), torch.bfloat16, page_size=16),
    _Variant(Layer(8, 2, window=1), torch.bfloat16, page_size=16),
    _Variant(Layer(8, 2, quant=FP8), torch.float16, page_size=16),
    _Variant(Layer(8, 2, soft_cap=3.0), torch.bfloat16, page_size=16),
    _Variant(Layer(8, 2, position=ALIBI), torch.bfloat16, page_size=16),
    _Variant(Layer(3, 1, 80, quant=INT8), torch.float16, page_size=16),
    _Variant(Layer(4, 2, 32, position=RELATIVE, window=1), torch.float32, page_size=16),
    _Variant(deepseek(16), torch.bfloat16, page_size=16),
    _Variant(deepseek(16, LATENT_FP8), torch.bfloat16, page_size=16),
]
_TABLES: list[Tables] = ["manager", "manager", "manager", "lists", "host", "device"]
_SELF_MASKS: list[Mask] = ["causal", "causal", "causal", "causal", "full", "causal", "custom"]
_CROSS_MASKS: list[Mask] = ["full", "full", "custom"]
_LAYOUTS: list[Layout] = ["flat", "heads", "strided", "fused"]


def random_scenario(seed: int, space: Space = "all") -> Scenario:
    """Draws a scenario.

    Args:
        seed: Any integer. One seed and space always give the same scenario.
        space: "all" draws from every feature and shape. "few" keeps to a small set of compiled kernels, and "tiny" to
            what Triton's interpreter computes faithfully and soon.

    Returns:
        The scenario, whose name states the seed.
    """
    return _Draw(seed, space).scenario()


class _Draw(random.Random):
    """A random generator that also draws the parts of a scenario."""

    def __init__(self, seed: int, space: Space) -> None:
        super().__init__(seed)
        self._seed = seed
        self._few = space == "few"
        self._tiny = space == "tiny"
        self._longest = 20 if self._tiny else self.choice([20, 80, 80, 400])

    def scenario(self) -> Scenario:
        variant = self.choice(_FEW_VARIANTS) if self._few else self._variant()
        may_be_cross = not (variant.layer.mla or variant.layer.position or variant.layer.window)
        cross = may_be_cross and self._chance(0.15)
        layer = self._with_call_options(variant.layer, cross)
        if not layer.mla:
            layer = self._with_scale_rope_and_bias(layer, cross)
        layers = self._stack(layer)
        cached = bool(layer.quant or layer.mla) or self._chance(0.9)
        tables = self.choice(_TABLES)
        block = self._length() + 3
        tp_size = self.choice([1, 1, 3]) if layer.position == ALIBI else 1
        scenario = Scenario(
            f"seed {self._seed}",
            layers,
            events=(),
            dtype=variant.dtype,
            page_size=variant.page_size,
            cached=cached,
            tables=tables,
            graph_batch=self._maybe(0.3 if cached else 0, 1, 3, 8),
            draft_tokens=self.choice([0, 0, 2]),
            star=(block, self.choice([0, block, self.randint(0, block)])),
            release_pages=bool(layer.window) and tables == "manager" and self._chance(0.5),
            position_ids=layer.rotates and self._chance(0.25),
            by_phase=self._chance(0.1),
            tp_size=tp_size,
            tp_rank=self.randrange(tp_size),
            repeat=self._chance(0.3),
            seed=self._seed,
        )
        return replace(scenario, events=self._events(scenario, cross))

    def _chance(self, probability: float) -> bool:
        return self.random() < probability

    def _maybe(self, probability: float, *values: _T) -> _T | None:
        """One of the values, with that probability, or else None."""
        return self.choice(values) if self._chance(probability) else None

    def _length(self) -> int:
        """A number of tokens. It is mostly short, and often beside a power of two, where tiles and pages end."""
        edge = 2 ** self.randint(1, self._longest.bit_length()) + self.randint(-1, 1)
        if self._chance(0.3):
            return min(edge, self._longest)
        return round(float(self._longest ** self.random()))

    def _variant(self) -> _Variant:
        kv_heads = self.randint(1, 2 if self._tiny else 3)
        group = self.choice([1, 2, 3, 4, 7, 8])
        if self._tiny:
            head_dim = self.choice([16, 24])
            quant = self._maybe(0.25, INT8)
            dtypes = [torch.float32, torch.float16]
        else:
            head_dim = self.choice([32, 64, 64, 80, 104, 128, 128, 256])
            quant = self._maybe(0.3, INT8, FP8, _SATURATING_FP8)
            dtypes = [torch.float32, torch.float16, torch.bfloat16]
        layer = Layer(
            kv_heads * group,
            kv_heads,
            head_dim,
            quant=quant,
            position=self._maybe(0.2, ALIBI, RELATIVE, _TWO_SIDED),
            soft_cap=self._maybe(0.15, 2.0, 30.0),
            window=self._maybe(0.35, 1),
            batch_invariant=self._chance(0.05),
        )
        if not self._tiny and self._chance(0.1):
            latent = deepseek(group, self._maybe(0.4, LATENT_FP8))
            small = replace(latent, mla=_SMALL_MLA, window=layer.window, soft_cap=layer.soft_cap)
            layer = self.choice([latent, small])
        return _Variant(layer, self.choice(dtypes), page_size=self.choice([1, 3, 4, 16, 16, 64, 100]))

    def _with_call_options(self, layer: Layer, cross: bool) -> Layer:
        sink_tokens = window = chunk = None
        if layer.window:
            sink_tokens = self._maybe(0.35, 1, 4)
            window = self._length() + (sink_tokens or 0)
        mask: Mask = "causal"
        if not sink_tokens:
            mask = self.choice(_CROSS_MASKS if cross else _SELF_MASKS)
        if not cross:
            chunk = self._maybe(0.12, self._length() + 1)
        # In a narrow output, FP8's rounding alone may exceed the tolerance.
        wide = layer.heads * layer.head_dim >= 256
        return replace(
            layer,
            window=window,
            sink_tokens=sink_tokens,
            mask=mask,
            chunk=chunk,
            sinks=self._chance(0.2),
            out_scale=self._maybe(0.08 if wide else 0, 24.0, 300.0),
            own_output=self._chance(0.2),
            layout=self.choice(_LAYOUTS),
        )

    def _with_scale_rope_and_bias(self, layer: Layer, cross: bool) -> Layer:
        divided = replace(layer, q_scaling=1.7)
        scaled = replace(layer, softmax_scale=1.2 / layer.head_dim**0.5)
        layer = self.choice([layer, layer, divided, scaled])
        if cross:
            return layer
        if layer.position is None and self._chance(0.5):
            layer = replace(layer, position=self._rope(layer.head_dim))
        return replace(layer, qkv_bias=self._chance(0.15))

    def _rope(self, head_dim: int) -> PositionalEmbeddingParams:
        dim = head_dim if self._few else self.choice([head_dim, head_dim, head_dim // 2, 8])
        half = dim // 2
        original = self._length() + 16
        lengths = {"original_max_positions": original, "max_positions": 64 * original}
        factors = {name: [self.uniform(1, 5) for _ in range(half)] for name in ("short_factor", "long_factor")}
        scalings: list[dict[str, Any]] = [
            {},
            {"scale_type": "linear", "scale": 3},
            {"scale_type": "dynamic", "scale": 2, "max_positions": original},
            {"scale_type": "llama3", "scale": 8, **lengths},
            {"scale_type": "yarn", "scale": 4, "truncate": self._chance(0.5), **lengths},
            {"scale_type": "longrope", "attention_factor": 1.1, **factors, **lengths},
            {"mrope_section": (half - 2 * (half // 3), half // 3, half // 3)},
        ]
        fields = self.choice(scalings)
        kind = "mrope" if "mrope_section" in fields else self.choice(["rope_gpt_neox", "rope_gptj"])
        return rotary(dim, kind, theta=self.choice([1e4, 1e6]), **fields)

    def _stack(self, layer: Layer) -> tuple[Layer | None, ...]:
        """The layer alone, or with a second one that has a wider window or none."""
        second = replace(layer, sinks=False)
        if layer.window:
            second = replace(second, window=self._maybe(0.5, layer.window + 7))
        return self.choice([(layer,), (layer,), (layer, second), (second, None, layer)])

    def _events(self, scenario: Scenario, cross: bool) -> tuple[Event, ...]:
        events: list[Event] = []
        lengths: dict[int, int] = {}

        def add(event: Event) -> None:
            events.append(event)
            if scenario.cached:
                follow_lengths(event, lengths)

        for step in range(self.randint(2, 3 if self._tiny else 5)):
            num_changes = self.randint(0, 4)
            if not scenario.cached:
                num_changes = 0
            for change in range(num_changes):
                for event in self._change(scenario, lengths, unused_id=100 * step + 10 * change):
                    add(event)
            add(self._step(scenario, lengths, cross, unused_id=100 * step + 90))
        return tuple(events)

    def _change(self, scenario: Scenario, lengths: dict[int, int], unused_id: int) -> list[Event]:
        """Something that happens between two steps. New requests are numbered from `unused_id`."""
        if not lengths or self._chance(0.25):
            skewed = not self._tiny and self._chance(0.15)
            return [Fill(unused_id, self.randint(500, 3000) if skewed else self._length())]
        request = self.choice(list(lengths))
        beams = self.sample(list(lengths), min(3, len(lengths)))
        num_children = self.choice([1, 2, 5])
        forks: list[Event] = [Fork(request, unused_id + child) for child in range(num_children)]
        parents = self.choices(range(len(beams)), k=len(beams))
        rewinds: list[Event] = []
        if not scenario.release_pages:
            rewinds.append(Rewind(request, self.randint(0, min(lengths[request], 20))))
        changes: list[list[Event]] = [forks, [Reorder(tuple(beams), tuple(parents))], [Free(request)], rewinds]
        return self.choice(changes)

    def _step(self, scenario: Scenario, lengths: dict[int, int], cross: bool, unused_id: int) -> Step:
        """A decode step that would fit the scenario's graph, or a mixed batch."""
        most = 2 if self._tiny else 8
        num_known = min(len(lengths), self.choice([1, 3, most, most]))
        known = self.sample(list(lengths), num_known)
        if known and self._chance(0.7 if scenario.graph_batch else 0.25):
            tokens = 1 + scenario.draft_tokens
            kv_tokens = 0 if cross else None
            return Step(tuple(Row(request, tokens, kv_tokens=kv_tokens) for request in known[: scenario.graph_batch]))

        num_new = self.randint(0 if known else 1, 2)
        requests = [*known, *range(unused_id, unused_id + num_new)]
        rows = [self._row(scenario, request, request in lengths, cross) for request in requests]
        self.shuffle(rows)
        if not self._chance(0.3):
            rows.sort(key=kind_order)
        return Step(tuple(rows))

    def _row(self, scenario: Scenario, request: int, known: bool, cross: bool) -> Row:
        kind: Kind = self.choice(KINDS) if known else "context"
        tokens = 1 if kind == "generation" and self._chance(0.8) else self._length()
        if known and scenario.first_layer.mla:
            kind = "generation"  # MLA's context layer takes no row that has cached tokens.
        kv_tokens = self.choice([0, self._length()]) if cross else None
        if self._chance(0.08):
            tokens = 0
        return Row(request, tokens, kind, kv_tokens)
