"""A scenario as plain data: some layers, a cache, and what happens to the requests."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias, TypeVar

import torch

from attnmux.configs.layer import AttentionInputType, MLAParams, PositionalEmbeddingParams, QuantAlgo, QuantConfig
from attnmux.configs.sparse import SparseParams

Mask: TypeAlias = Literal["causal", "full", "custom"]
Layout: TypeAlias = Literal["flat", "heads", "strided", "fused"]
Tables: TypeAlias = Literal["manager", "lists", "host", "device"]
Kind: TypeAlias = Literal["context", "query", "generation"]

# This is also the order in which Star and MLA need a step's rows.
KINDS: tuple[Kind, ...] = ("context", "query", "generation")

_T = TypeVar("_T")


class CacheShape(NamedTuple):
    """The shape of one token's entry in the cache. Each head has its key and then its value, which MLA lacks."""

    kv_heads: int
    key_size: int
    value_size: int


@dataclass(frozen=True)
class Layer:
    """How one layer is built and called. The runner draws the masks, the sinks and the biases that it asks for.

    Args:
        heads: The number of query heads.
        kv_heads: The number of key and value heads.
        head_dim: The size of a head.
        quant: The layer's `quant_config`.
        q_scaling: Its `q_scaling`.
        softmax_scale: Its `softmax_scale`.
        position: Its `pos_embd_params`.
        mla: Its `mla_params`. They make this stand for both of MLA's layers, which set their own sizes.
        soft_cap: Its `logits_soft_cap`.
        sink_tokens: Its `sink_token_length`.
        chunk: Its `attention_chunk_size`.
        batch_invariant: Its `batch_invariant`.
        mask: The kind of mask that `forward` is given.
        window: The `attention_window_size` that `forward` is given.
        sinks: Whether `forward` is given `attention_sinks`.
        qkv_bias: Whether it is given a `qkv_bias`.
        out_scale: The `out_scale` that it is given, which makes the output FP8.
        own_output: Whether it is given an `output` tensor to write into.
        layout: How the inputs lie in memory: as `[tokens, heads * size]` ("flat"), as `[tokens, heads, size]`
            ("heads"), as views into wider tensors ("strided"), or as one QKV tensor ("fused").
        v_head_dim: The size of a value head, if it is not `head_dim`.
        kv_source: Its `kv_source_layer`: the index of an earlier layer, whose cache has this one's shape and scales.
        own_angles: Whether `forward` is given random `rotary_cos_sin`, in place of the angles of `position`.
        uses_spans: The `use_bidirectional_spans` that it is given.
        key_indices: How many random `key_indices` it is given for each query, or None.
        key_block: The `key_block` that it is given with them.
        indices_by_head: Whether each KV head has indices of its own.
        sparse: Its `sparse`.
    """

    heads: int = 4
    kv_heads: int = 2
    head_dim: int = 128
    quant: QuantConfig | None = None
    q_scaling: float | None = None
    softmax_scale: float | None = None
    position: PositionalEmbeddingParams | None = None
    mla: MLAParams | None = None
    soft_cap: float | None = None
    sink_tokens: int | None = None
    chunk: int | None = None
    batch_invariant: bool = False
    mask: Mask = "causal"
    window: int | None = None
    sinks: bool = False
    qkv_bias: bool = False
    out_scale: float | None = None
    own_output: bool = False
    layout: Layout = "flat"
    v_head_dim: int | None = None
    kv_source: int | None = None
    own_angles: bool = False
    uses_spans: bool = True
    key_indices: int | None = None
    key_block: int = 1
    indices_by_head: bool = False
    sparse: SparseParams | None = None

    @property
    def rotates(self) -> bool:
        """Whether the layer applies RoPE."""
        return self.position is not None and self.position.rope is not None

    def cache_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """Gives the dtype of the layer's cache.

        Args:
            dtype: The dtype of the layer's inputs.

        Returns:
            The 8-bit dtype that `quant` names, or else `dtype`.
        """
        if self.quant is None or self.quant.kv_cache_quant_algo is None:
            return dtype
        if self.quant.kv_cache_quant_algo == QuantAlgo.INT8:
            return torch.int8
        return torch.float8_e4m3fn

    @property
    def cache_shape(self) -> CacheShape:
        """The heads and the sizes of one cached token."""
        if self.mla:
            return CacheShape(1, self.mla.kv_lora_rank + self.mla.qk_rope_head_dim, 0)
        return CacheShape(self.kv_heads, self.head_dim, self.v_head_dim or self.head_dim)


@dataclass(frozen=True)
class Row:
    """One request's new tokens in a step.

    Args:
        request: The request's id. One that is not known yet starts here.
        tokens: The number of new queries.
        kind: "context", "query" or "generation".
        kv_tokens: The number of new keys in cross attention, and None in self attention.
        spans: The bidirectional spans, each as a start and an end among the row's new tokens.
    """

    request: int
    tokens: int = 1
    kind: Kind = "generation"
    kv_tokens: int | None = None
    spans: tuple[tuple[int, int], ...] = ()

    @property
    def new_keys(self) -> int:
        """How many keys the row adds to its request."""
        return self.tokens if self.kv_tokens is None else self.kv_tokens


@dataclass(frozen=True)
class Step:
    """Runs every layer on one batch.

    Args:
        rows: The batch.
    """

    rows: tuple[Row, ...]


@dataclass(frozen=True)
class Fill:
    """Starts a request with a random history, which is written straight into its pages.

    Args:
        request: The new request's id.
        tokens: The length of its history.
    """

    request: int
    tokens: int


@dataclass(frozen=True)
class Fork:
    """Starts a request that shares another's history.

    Args:
        parent: The id of the request that has the history.
        child: The new request's id.
    """

    parent: int
    child: int


@dataclass(frozen=True)
class Reorder:
    """Exchanges histories among beams.

    Args:
        requests: The beams' ids.
        parents: `requests[b]` continues the history of `requests[parents[b]]`.
    """

    requests: tuple[int, ...]
    parents: tuple[int, ...]


@dataclass(frozen=True)
class Rewind:
    """Drops a request's latest tokens.

    Args:
        request: The request's id.
        tokens: How many to drop.
    """

    request: int
    tokens: int


@dataclass(frozen=True)
class Free:
    """Ends a request.

    Args:
        request: The request's id.
    """

    request: int


@dataclass(frozen=True)
class Swap:
    """Moves a request to the host and back, which gives it other pages. Only the manager's tables can.

    Args:
        request: The request's id.
    """

    request: int


Event: TypeAlias = Step | Fill | Fork | Reorder | Rewind | Free | Swap


@dataclass(frozen=True)
class Scenario:
    """Everything that `run_scenario` needs besides a backend.

    Args:
        name: What reports call it.
        layers: The model's layers. One that is None has no attention.
        events: What happens, in order.
        dtype: The dtype of the inputs.
        page_size: The tokens in a page.
        cached: Whether there is a KV cache. Without one, every step stands alone.
        tables: "manager" runs steps through `metadata.step`. Otherwise the runner keeps block tables of its own, and
            gives them to `prepare` as "lists", as a "host" array or as a "device" tensor.
        graph_batch: If set, a CUDA graph of so many rows is captured, and every step that fits it is a replay.
        draft_tokens: A step fits the graph if all its rows are generation rows of `1 + draft_tokens` tokens.
        star: Star's block size and anchor size. Backends other than STAR ignore them and attend globally.
        release_pages: Whether the cache is told the layers' windows, and so releases the pages outside them.
        position_ids: Whether positions are drawn at random, in place of counting from the cached length.
        by_phase: Whether the contexts get one call of `forward` and the other rows a second one, as MLA's always do.
        tp_size: The number of tensor-parallel ranks, which decides ALiBi's slopes.
        tp_rank: The rank that the layers belong to.
        repeat: Whether each layer is called a second time, without asking for the LSE.
        seed: The seed from which the inputs are drawn.
        graph_tokens: If set, the graph is sized by tokens. Any step fits that has up to so many, in up to `graph_batch`
            rows, and no new cross-attention keys.
        late_capture: Whether the graph is captured in the first step that fits it, and not on padding alone.
        run_ahead: Whether the oracle runs first and the GPU is held back, so that the host gets several steps ahead.
        one_call: Whether `prepare` is given the batch as keywords, in place of assigned fields.
        table_rows: Whether the runner's own block tables are scattered over one lasting table of many more rows.
        dummy_rows: Whether, with its own tables, it fills a decode graph with rows that all write to one dummy page.
        recurrent: Whether a recurrent layer follows the others. That needs the manager's tables, and self attention.
    """

    name: str
    layers: tuple[Layer | None, ...]
    events: tuple[Event, ...]
    dtype: torch.dtype = torch.bfloat16
    page_size: int = 16
    cached: bool = True
    tables: Tables = "manager"
    graph_batch: int | None = None
    draft_tokens: int = 0
    star: tuple[int, int] = (48, 20)
    release_pages: bool = False
    position_ids: bool = False
    by_phase: bool = False
    tp_size: int = 1
    tp_rank: int = 0
    repeat: bool = True
    seed: int = 0
    graph_tokens: int | None = None
    late_capture: bool = False
    run_ahead: bool = False
    one_call: bool = False
    table_rows: bool = False
    dummy_rows: bool = False
    recurrent: bool = False

    @property
    def attention_layers(self) -> dict[int, Layer]:
        """The layers that have attention, by their index."""
        return {index: layer for index, layer in enumerate(self.layers) if layer is not None}

    @property
    def storing_layers(self) -> dict[int, Layer]:
        """Those of them that store keys and values of their own."""
        return {index: layer for index, layer in self.attention_layers.items() if layer.kv_source is None}

    @property
    def first_layer(self) -> Layer:
        """The first layer with attention. All layers share its cache's kind and dtype."""
        return next(iter(self.attention_layers.values()))

    @property
    def cross(self) -> bool:
        """Whether the scenario is one of cross attention."""
        steps = [event for event in self.events if isinstance(event, Step)]
        return any(row.kv_tokens is not None for step in steps for row in step.rows)

    @property
    def has_phases(self) -> bool:
        """Whether contexts and other rows get separate calls of `forward`."""
        return self.by_phase or self.first_layer.mla is not None

    @property
    def graph_phase(self) -> AttentionInputType:
        """The `attention_input_type` of the graph's calls. Under MLA they all go to the generation layer."""
        if self.has_phases and not self.graph_tokens:
            return AttentionInputType.generation_only
        return AttentionInputType.mixed

    @property
    def padded_tokens(self) -> int:
        """The tokens of each of the graph's calls, or 0 without a graph."""
        return self.graph_tokens or (self.graph_batch or 0) * (1 + self.draft_tokens)

    def fits_graph(self, rows: Sequence[Row]) -> bool:
        """Says whether a step is a replay.

        Args:
            rows: The step's rows.

        Returns:
            Whether there is a graph, and it takes them.
        """
        if len(rows) > (self.graph_batch or 0) or any(row.kv_tokens for row in rows):
            return False
        if self.graph_tokens:
            return num_tokens(rows) <= self.graph_tokens
        return all(row.kind == "generation" and row.tokens == 1 + self.draft_tokens and not row.spans for row in rows)


def follow(event: Event, state: dict[int, _T], shorten: Callable[[_T, int], _T]) -> None:
    """Applies a fork, a reorder, a rewind or a free to a dict that has one value for each request.

    Args:
        event: What happened. A step, a fill or a swap is ignored.
        state: The values by request id. Requests come to share them, so they must never be changed in place.
        shorten: Gives what is left of a value once so many tokens are rewound.
    """
    match event:
        case Fork(parent, child):
            state[child] = state[parent]
        case Reorder(requests, parents):
            inherited = [state[requests[parent]] for parent in parents]
            state.update(zip(requests, inherited, strict=True))
        case Rewind(request, tokens):
            state[request] = shorten(state[request], tokens)
        case Free(request):
            del state[request]


def follow_lengths(event: Event, lengths: dict[int, int]) -> None:
    """Applies any event to the requests' numbers of keys."""
    if isinstance(event, Fill):
        lengths[event.request] = event.tokens
    elif isinstance(event, Step):
        for row in event.rows:
            lengths[row.request] = lengths.get(row.request, 0) + row.new_keys
    else:
        follow(event, lengths, lambda length, tokens: length - tokens)


def num_tokens(rows: Sequence[Row]) -> int:
    """The new queries of all the rows."""
    return sum(row.tokens for row in rows)


def kind_order(row: Row) -> int:
    """The key that sorts a step's rows into contexts, queries and generations."""
    return KINDS.index(row.kind)
