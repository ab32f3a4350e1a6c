"""Draws a whole scenario from a seed: layers, options, batches, and what happens between the steps."""

import operator
import random
from dataclasses import replace
from typing import Any, Literal, TypeAlias

import torch

from attnmux.configs.layer import MLAParams, PositionalEmbeddingParams
from attnmux.testing.catalog import ALIBI, FP8, INT8, LATENT_FP8, RELATIVE, deepseek, rotary
from attnmux.testing.reference import follow
from attnmux.testing.spec import KINDS, Event, Fill, Fork, Free, Layer, Reorder, Rewind, Row, Scenario, Step

# "few" keeps to a small set of compiled kernels; "tiny" to what Triton's interpreter does faithfully and soon.
Space: TypeAlias = Literal["all", "few", "tiny"]

_SATURATING_FP8 = FP8.model_copy(update={"k_scale": 0.003, "v_scale": 0.7})
_TWO_SIDED = RELATIVE.model_copy(update={"bidirectional": True})
_SMALL_MLA = MLAParams(q_lora_rank=None, kv_lora_rank=96, qk_rope_head_dim=64, qk_nope_head_dim=32, v_head_dim=48)
_FEW = [  # a layer, its dtype and its page size
    (Layer(8, 2), torch.bfloat16, 16),
    (Layer(8, 2), torch.bfloat16, 16),
    (Layer(5, 1, 64), torch.float16, 5),
    (Layer(2, 2, 256), torch.bfloat16, 1),
    (Layer(8, 2, window=1), torch.bfloat16, 16),
    (Layer(8, 2, window=1), torch.bfloat16, 16),
    (Layer(8, 2, quant=FP8), torch.float16, 16),
    (Layer(8, 2, soft_cap=3.0), torch.bfloat16, 16),
    (Layer(8, 2, position=ALIBI), torch.bfloat16, 16),
    (Layer(3, 1, 80, quant=INT8), torch.float16, 16),
    (Layer(4, 2, 32, position=RELATIVE, window=1), torch.float32, 16),
    (deepseek(16), torch.bfloat16, 16),
    (deepseek(16, LATENT_FP8), torch.bfloat16, 16),
]


def random_scenario(seed: int, space: Space = "all") -> Scenario:
    return _Draw(seed, space).scenario()


class _Draw(random.Random):
    def __init__(self, seed: int, space: Space) -> None:
        super().__init__(seed)
        self.number = seed
        self.space = space
        self.longest = 20 if space == "tiny" else self.choice([20, 80, 80, 400])

    def chance(self, probability: float) -> bool:
        return self.random() < probability

    def maybe(self, probability: float, *values: Any) -> Any:
        return self.choice(values) if self.chance(probability) else None

    def length(self, longest: int) -> int:
        """Mostly short, and often beside a power of two, where tiles and pages end."""
        edge = 2 ** self.randint(1, longest.bit_length()) + self.randint(-1, 1)
        return min(longest, edge if self.chance(0.3) else round(longest ** self.random()))

    def scenario(self) -> Scenario:
        layer, dtype, page_size = self.choice(_FEW) if self.space == "few" else self.kernel()
        cross = not (layer.mla or layer.position or layer.window) and self.chance(0.15)
        layer = self.options(layer, cross)
        second = replace(layer, window=layer.window and self.maybe(0.5, layer.window + 7), sinks=False)
        layers = self.choice([(layer,), (layer,), (layer, second), (second, None, layer)])
        cached = bool(layer.quant or layer.mla) or self.chance(0.9)
        tables: Any = self.choice(["manager"] * 3 + ["lists", "host", "device"])
        block = self.length(self.longest) + 3
        tp_size = self.choice([1, 1, 3]) if layer.position == ALIBI else 1
        scenario = Scenario(
            f"seed {self.number}",
            layers,
            (),
            dtype,
            page_size,
            cached=cached,
            tables=tables,
            graph_batch=self.maybe(0.3 * cached, 1, 3, 8),
            draft_tokens=self.choice([0, 0, 2]),
            star=(block, self.choice([0, block, self.randint(0, block)])),
            release_pages=bool(layer.window) and tables == "manager" and self.chance(0.5),
            position_ids=layer.rotates and self.chance(0.25),
            by_phase=self.chance(0.1),
            tp_size=tp_size,
            tp_rank=self.randrange(tp_size),
            repeat=self.chance(0.3),
            seed=self.number,
        )
        return replace(scenario, events=tuple(self.events(scenario, cross)))

    def kernel(self) -> tuple[Layer, torch.dtype, int]:
        """The choices that select a compiled kernel."""
        tiny = self.space == "tiny"
        kv_heads, group = self.randint(1, 2 if tiny else 3), self.choice([1, 2, 3, 4, 7, 8])
        layer = Layer(
            kv_heads * group,
            kv_heads,
            self.choice([16, 24] if tiny else [32, 64, 64, 80, 104, 128, 128, 256]),
            quant=self.maybe(0.25, INT8) if tiny else self.maybe(0.3, INT8, FP8, _SATURATING_FP8),
            position=self.maybe(0.2, ALIBI, RELATIVE, _TWO_SIDED),
            soft_cap=self.maybe(0.15, 2.0, 30.0),
            window=self.maybe(0.35, 1),
            batch_invariant=self.chance(0.05),
        )
        if not tiny and self.chance(0.1):
            latent = deepseek(group, self.maybe(0.4, LATENT_FP8))
            small = replace(latent, mla=_SMALL_MLA, window=layer.window, soft_cap=layer.soft_cap)
            layer = self.choice([latent, small])
        dtype = self.choice([torch.float32, torch.float16] + [torch.bfloat16] * (not tiny))
        return layer, dtype, self.choice([1, 3, 4, 16, 16, 64, 100])

    def options(self, layer: Layer, cross: bool) -> Layer:
        sink_tokens = self.maybe(0.35, 1, 4) if layer.window else None
        masks: list[Any] = ["causal"] * 4 * (not cross) + ["full", "full" if cross else "causal", "custom"]
        wide = layer.heads * layer.head_dim >= 256  # in a narrow row, FP8's rounding alone may pass the bound
        layer = replace(
            layer,
            window=layer.window and self.length(self.longest) + (sink_tokens or 0),
            sink_tokens=sink_tokens,
            mask="causal" if sink_tokens else self.choice(masks),
            chunk=None if cross else self.maybe(0.12, self.length(self.longest) + 1),
            sinks=self.chance(0.2),
            out_scale=self.maybe(0.08 * wide, 24.0, 300.0),
            own_output=self.chance(0.2),
            layout=self.choice(["flat", "heads", "strided", "fused"]),
        )
        if layer.mla:
            return layer
        scale: dict[str, Any] = self.choice([{}, {}, {"q_scaling": 1.7}, {"softmax_scale": 1.2 / layer.head_dim**0.5}])
        position = layer.position or (self.rope(layer.head_dim) if not cross and self.chance(0.5) else None)
        return replace(layer, position=position, qkv_bias=not cross and self.chance(0.15), **scale)

    def rope(self, head_dim: int) -> PositionalEmbeddingParams:
        dim = head_dim if self.space == "few" else self.choice([head_dim, head_dim, head_dim // 2, 8])
        original, half = self.length(self.longest) + 16, dim // 2
        lengths = {"original_max_positions": original, "max_positions": 64 * original}
        factors = {name: [self.uniform(1, 5) for _ in range(half)] for name in ("short_factor", "long_factor")}
        kinds: list[dict[str, Any]] = [
            {},
            {"scale_type": "linear", "scale": 3},
            {"scale_type": "dynamic", "scale": 2, "max_positions": original},
            {"scale_type": "llama3", "scale": 8, **lengths},
            {"scale_type": "yarn", "scale": 4, "truncate": self.chance(0.5), **lengths},
            {"scale_type": "longrope", "attention_factor": 1.1, **factors, **lengths},
            {"mrope_section": (half - 2 * (half // 3), half // 3, half // 3)},
        ]
        fields = self.choice(kinds)
        kind = "mrope" if "mrope_section" in fields else self.choice(["rope_gpt_neox", "rope_gptj"])
        return rotary(dim, kind, theta=self.choice([1e4, 1e6]), **fields)

    def events(self, scenario: Scenario, cross: bool) -> list[Event]:
        events: list[Event] = []
        lengths: dict[int, int] = {}
        for step in range(self.randint(2, 3 if self.space == "tiny" else 5)):
            for slot in range(self.randint(0, 4) * scenario.cached):
                for event in self.changes(scenario, lengths, unused=100 * step + 10 * slot):
                    events.append(event)
                    lengths |= {event.request: event.tokens} if isinstance(event, Fill) else {}
                    follow(event, lengths, operator.sub)
            rows = self.rows(scenario, lengths, cross, unused=100 * step + 90)
            events.append(Step(tuple(rows)))
            if scenario.cached:
                lengths |= {row.request: lengths.get(row.request, 0) + row.new_keys for row in rows}
        return events

    def changes(self, scenario: Scenario, lengths: dict[int, int], unused: int) -> list[Event]:
        if not lengths or self.chance(0.25):
            skewed = self.space != "tiny" and self.chance(0.15)
            return [Fill(unused, self.randint(500, 3000) if skewed else self.length(self.longest))]
        request = self.choice(list(lengths))
        beams = self.sample(list(lengths), min(3, len(lengths)))
        choices: list[list[Event]] = [
            [Fork(request, unused + child) for child in range(self.choice([1, 2, 5]))],
            [Reorder(tuple(beams), tuple(self.choices(range(len(beams)), k=len(beams))))],
            [Free(request)],
            [] if scenario.release_pages else [Rewind(request, self.randint(0, min(lengths[request], 20)))],
        ]
        return self.choice(choices)

    def rows(self, scenario: Scenario, lengths: dict[int, int], cross: bool, unused: int) -> list[Row]:
        most = 2 if self.space == "tiny" else 8
        old = self.sample(list(lengths), min(len(lengths), self.choice([1, 3, most, most])))
        if old and self.chance(0.7 if scenario.graph_batch else 0.25):
            tokens = 1 + scenario.draft_tokens
            return [Row(request, tokens, kv_tokens=0 if cross else None) for request in old[: scenario.graph_batch]]
        rows = []
        for request in [*old, *range(unused, unused + self.randint(not old, 2))]:
            kind = self.choice(KINDS) if request in lengths else "context"
            tokens = 1 if kind == "generation" and self.chance(0.8) else self.length(self.longest)
            if scenario.first_layer.mla and request in lengths:
                kind = "generation"
            keys = self.choice([0, self.length(self.longest)]) if cross else None
            rows.append(Row(request, 0 if self.chance(0.08) else tokens, kind, keys))
        self.shuffle(rows)
        return rows if self.chance(0.3) else sorted(rows, key=lambda row: KINDS.index(row.kind))
