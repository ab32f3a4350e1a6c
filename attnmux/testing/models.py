"""Scenarios that combine features as models do: fused QKV, a context, and then beam search."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from attnmux.configs.layer import PositionalEmbeddingParams
from attnmux.testing.parts import DTYPES, FP8, INT8, decode, prefill, rotary
from attnmux.testing.spec import Event, Fork, Layer, Reorder, Scenario
from attnmux.testing.variants import needs_rare_kernel

_DECODE_STEPS = 7
_PROMPTS = 2
_QUANT_BY_CACHE = {"plain": None, "int8": INT8, "fp8": FP8}


class _Scaling(NamedTuple):
    kind: str
    factor: int


@dataclass(frozen=True)
class _Model:
    """One value from each of `_AXES`."""

    dtype: str
    head_dim: int
    group: int | Literal["all"]  # How many query heads share a KV head.
    context: int
    paged: bool  # Otherwise one page holds a whole request.
    cache: str
    rope: str | None
    theta: float
    scaling: _Scaling
    bias: bool
    beams: int
    view: str


_AXES: dict[str, Sequence[Any]] = {
    "dtype": list(DTYPES),
    "head_dim": [32, 64, 80, 96, 104, 112, 128, 160, 256, 64, 128, 128],
    "group": [1, 2, 3, 4, 5, 7, 8, 16, "all"],
    "context": [1, 45, 82, 528, 1016, 2048],
    "paged": [True, True, False],
    "cache": ["plain", "plain", "int8", "fp8"],
    "rope": [None, "rope_gpt_neox", "rope_gptj"],
    "theta": [1e4, 1e6],
    "scaling": [
        _Scaling("none", 1),
        _Scaling("linear", 2),
        _Scaling("linear", 3),
        _Scaling("dynamic", 2),
        _Scaling("dynamic", 3),
    ],
    "bias": [False, True],
    "beams": [1, 2, 4],
    "view": ["causal", "causal", "custom", "streaming"],
}


def model_scenarios(full: bool) -> Iterator[Scenario]:
    """Each value of each axis comes up, and the axes are paired at random."""
    rng = random.Random(0)
    count = 36 if full else 12
    columns = {}
    for axis, values in _AXES.items():
        repeated = [values[number % len(values)] for number in range(count)]
        columns[axis] = rng.sample(repeated, count)
    for number in range(count):
        model = _Model(**{axis: column[number] for axis, column in columns.items()})
        yield _scenario(number, model, full, rng)


def _scenario(number: int, model: _Model, full: bool, rng: random.Random) -> Scenario:
    context = model.context if full else min(model.context, 200)
    layer = _layer(model, context)
    dtype = next(name for name in (model.dtype, "bf16", "fp32") if not needs_rare_kernel(layer, DTYPES[name]))
    shape = f"head{model.head_dim}-group{model.group}"
    return Scenario(
        f"model{number}-{dtype}-{shape}-{model.cache}-{model.view}-{model.beams}beams",
        (layer,),
        _beam_search(context, model.beams, rng),
        dtype=DTYPES[dtype],
        page_size=16 if model.paged else context + _DECODE_STEPS,
        release_pages=model.view == "streaming",
        seed=number,
    )


def _layer(model: _Model, context: int) -> Layer:
    if model.group == "all":
        heads = 12
        kv_heads = 1
    else:
        heads = 2 * model.group
        kv_heads = 2
    streaming = model.view == "streaming"
    return Layer(
        heads,
        kv_heads,
        model.head_dim,
        quant=_QUANT_BY_CACHE[model.cache],
        position=_position(model, context),
        mask="custom" if model.view == "custom" else "causal",
        sink_tokens=4 if streaming else None,
        window=max(context // 2, 6) if streaming else None,
        qkv_bias=model.bias,
        layout="fused",
    )


def _position(model: _Model, context: int) -> PositionalEmbeddingParams | None:
    if model.rope is None:
        return None
    return rotary(
        model.head_dim // 2 if model.rope == "rope_gptj" else model.head_dim,
        model.rope,
        theta=model.theta,
        scale_type=model.scaling.kind,
        scale=model.scaling.factor,
        max_positions=context + 3,  # Dynamic scaling then sets in while the longer prompt decodes.
    )


def _beam_search(context: int, beams: int, rng: random.Random) -> tuple[Event, ...]:
    """Two prompts, whose beams alternate in the batch."""
    num_rows = _PROMPTS * beams
    events: list[Event] = [prefill([context, (context + 1) // 2])]
    events += [Fork(request % _PROMPTS, request) for request in range(_PROMPTS, num_rows)]
    for _ in range(_DECODE_STEPS):
        events.append(decode(num_rows))
        if beams == 1:
            continue
        for prompt in range(_PROMPTS):
            requests = tuple(range(prompt, num_rows, _PROMPTS))
            parents = tuple(rng.choices(range(beams), k=beams))
            events.append(Reorder(requests, parents))
    return tuple(events)
