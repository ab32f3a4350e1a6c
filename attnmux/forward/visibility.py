"""What a layer's queries see, and which shortcuts that allows.

Each shortcut lists the traits that it is known to be right with, and any other trait turns it off. A trait is a field
of `PlanParams` that differs from its default, so a field that is added later gets no shortcut until it is listed here.
"""

from dataclasses import dataclass, fields
from typing import Literal
from weakref import WeakKeyDictionary

from attnmux.configs.layer import AttentionInputType
from attnmux.metadata.params import PlanParams
from attnmux.parallel.mapping import StarConfig

# No shortcut depends on these fields, most of which describe tensors and arithmetic.
_NEUTRAL_FIELDS = frozenset(
    {
        "backend",
        "num_heads",
        "num_kv_heads",
        "head_dim",
        "v_head_dim",
        "scale",
        "soft_cap",
        "dtype",
        "kv_dtype",
        "device_type",
        "latent",
        "input_type",
        "layer_group",
        "page_size",
        "pool_steps",
        "ignores_spans",
    }
)

# The first visible key must stay where it is, which rules out windows, chunks and the blocks of Star's contexts.
_KEEPS_ROUTE = frozenset({"full mask", "star", "bias", "graph", "any_batch", "options"})

# Queries of several rows become one segment, which has neither their positions nor their masks.
_SHARES_PREFIXES = frozenset(
    {"full mask", "window", "chunk", "sink_tokens", "star", "star contexts", "cross", "graph", "any_batch", "phase"}
)

# A token's result must depend on the tokens before it and on nothing else.
_PUBLISHES = frozenset(
    {
        "window",
        "chunk",
        "sink_tokens",
        "star",
        "star contexts",
        "bias",
        "graph",
        "any_batch",
        "batch_invariant",
        "options",
        "key_block",
        "sparse",
    }
)

# A node of a tree must get what causal steps would give it. Windows, chunks and biases count the other nodes too.
_PUBLISHES_PATHS = frozenset({"custom mask", "graph", "any_batch", "batch_invariant"})


@dataclass(frozen=True, kw_only=True)
class Visibility:
    """Which keys a query sees. A key is visible if every rule in force allows it; docs/concepts.md defines them.

    Attributes:
        mask: The causal, full or custom mask.
        window: The width of the sliding window, StreamingLLM's sink tokens included.
        chunk: The size of local attention's chunks.
        sink_tokens: How many leading tokens stay visible outside the window.
        star: Star's block and anchor sizes, which apply to context rows.
        keeps_route: In a steady decode step, each row sees the keys that it saw in the last step and one more.
        shares_prefixes: Pages that several rows hold may be read once for all their queries, in a group that has no
            window left to apply. Under a graph, the kernel must also be able to run groups that vary.
        publishes: The pages that this layer writes may enter the prefix cache.
        publishes_paths: So may the path that `keep_path` keeps out of a tree of draft tokens.
    """

    mask: Literal["causal", "full", "custom"] = "causal"
    window: int | None = None
    chunk: int | None = None
    sink_tokens: int = 0
    star: StarConfig | None = None
    keeps_route: bool = False
    shares_prefixes: bool = False
    publishes: bool = False
    publishes_paths: bool = False


_known: WeakKeyDictionary[PlanParams, Visibility] = WeakKeyDictionary()


def visibility_of(params: PlanParams) -> Visibility:
    """Returns what the layers with these parameters see, and the shortcuts that they may take."""
    visibility = _known.get(params)
    if visibility is None:
        visibility = _known[params] = _work_out(params)
    return visibility


def _work_out(params: PlanParams) -> Visibility:
    traits = _traits(params)
    return Visibility(
        mask=params.mask,
        window=params.window,
        chunk=params.chunk,
        sink_tokens=params.sink_tokens,
        star=params.star,
        keeps_route=params.paged and traits <= _KEEPS_ROUTE,
        shares_prefixes=params.paged and traits <= _SHARES_PREFIXES,
        publishes=traits <= _PUBLISHES,
        publishes_paths=params.mask == "custom" and traits <= _PUBLISHES_PATHS,
    )


def _traits(params: PlanParams) -> set[str]:
    """Names everything that sets a layer apart from plain causal attention."""
    traits = set()
    for field in fields(params):
        if field.name in _NEUTRAL_FIELDS or getattr(params, field.name) == field.default:
            continue
        if field.name == "mask":
            traits.add(f"{params.mask} mask")
        else:
            traits.add(field.name)
    if params.star and params.input_type == AttentionInputType.context_only:
        traits.add("star contexts")  # Such a call brings context rows even in a step without `num_contexts`.
    return traits
