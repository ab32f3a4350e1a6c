"""The key of a plan: everything about a call to `forward` that stays the same from step to step."""

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch

from attnmux.configs.layer import AttentionInputType
from attnmux.configs.sparse import SparseParams
from attnmux.parallel.mapping import StarConfig


class Options(Mapping[str, Any]):
    """A backend's own settings by name, as a read-only mapping that can be part of a key.

    Values are compared by equality. Tensors, and values that cannot be hashed, are compared by identity.
    """

    def __init__(self, values: Mapping[str, Any] | None = None) -> None:
        self._values = dict(sorted((values or {}).items()))
        self._key = tuple((name, _comparable(value)) for name, value in self._values.items())

    def __getitem__(self, name: str) -> Any:
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Options):
            return self._key == other._key
        return self._values == other

    def __reduce__(self) -> tuple[type["Options"], tuple[dict[str, Any]]]:
        return Options, (self._values,)  # A copy's values have other identities.

    def __repr__(self) -> str:
        return repr(self._values)


def _comparable(value: object) -> Hashable:
    """Returns what stands for a value in a key. An id is safe here, because the options keep the value alive."""
    if isinstance(value, tuple):
        return type(value), tuple(_comparable(item) for item in value)
    if isinstance(value, torch.Tensor):
        return "id", id(value)
    try:
        hash(value)
    except TypeError:
        return "id", id(value)
    return "value", value


_NO_OPTIONS = Options()
_TILE_PAIRS = 128  # The (query, head) pairs of one KV head that choose their pages together in sparse prefill.


@dataclass(frozen=True, kw_only=True)
class PlanParams:
    """The static facts of a call to `forward`. It has no lengths, layer index or KV scales: like layers share a plan.

    The defaults are what the most backends can do, so a partial description gets only the refusals that are certain.

    Attributes:
        backend: The backend class whose kernels run the layer.
        num_heads: The query heads on this rank.
        num_kv_heads: The key and value heads on this rank.
        head_dim: The size of a query or key head.
        v_head_dim: The size of a value or output head.
        scale: The factor on `q . k`.
        dtype: The dtype of the queries.
        kv_dtype: The dtype of the keys that attention reads.
        device_type: "cuda" or "cpu".
        mask: The causal, full or custom mask.
        window: The width of the sliding window.
        chunk: The size of local attention's chunks.
        sink_tokens: StreamingLLM's leading tokens, which stay visible outside the window.
        star: Star's block and anchor sizes.
        ignores_spans: Whether the causal mask also holds within the rows' bidirectional spans.
        key_block: If the call has `key_indices`, how many keys each of them names.
        masks_pages: Whether each tile of queries reads only the pages of `Inputs.page_mask`.
        phase: In a sparse layer, whether the plan has the prompts' tokens or the decode tokens. The others are in none
            of its groups.
        sparse: The settings of a sparse layer. Kernels never see them, since they get the plans of its phases.
        soft_cap: The cap on the logits.
        bias: The kind of position bias.
        latent: The phase of multi-head latent attention (MLA).
        input_type: Which of the step's rows the call brings.
        cross: Whether this is cross attention.
        layer_group: Which of the cache's page tables the layer uses, or None without a cache.
        page_size: The tokens in a page.
        pool_steps: How far a page and a token advance in the pool, when that is viewed as pages of one token.
        graph: Whether the launches must be the same in every step, for a CUDA graph.
        any_batch: Whether that graph is sized by tokens. Only the call's number of tokens is then fixed, and the groups
            and their segments vary from step to step as they do without a graph.
        batch_invariant: Whether a row's result must not depend on the other rows, bit for bit.
        options: The backend's own options, and the attributes that a subclass has given the layer.
    """

    backend: type[Any]
    num_heads: int
    num_kv_heads: int
    head_dim: int
    v_head_dim: int
    scale: float
    dtype: torch.dtype = torch.bfloat16
    kv_dtype: torch.dtype = torch.bfloat16
    device_type: str = "cuda"
    mask: Literal["causal", "full", "custom"] = "causal"
    window: int | None = None
    chunk: int | None = None
    sink_tokens: int = 0
    star: StarConfig | None = None
    ignores_spans: bool = False
    key_block: int | None = None
    masks_pages: bool = False
    phase: Literal["prefill", "decode"] | None = None
    sparse: SparseParams | None = None
    soft_cap: float | None = None
    bias: Literal["alibi", "relative"] | None = None
    latent: Literal["context", "generation"] | None = None
    input_type: AttentionInputType = AttentionInputType.mixed
    cross: bool = False
    layer_group: int | None = 0
    page_size: int = 16
    pool_steps: tuple[int, int] = (16, 1)
    graph: bool = False
    any_batch: bool = False
    batch_invariant: bool = False
    options: Options = _NO_OPTIONS

    @property
    def group_size(self) -> int:
        """The query heads that share a KV head."""
        return self.num_heads // self.num_kv_heads

    @property
    def tile_tokens(self) -> int:
        """The most tokens that share one row of `Inputs.page_mask`."""
        return max(_TILE_PAIRS // self.group_size, 1)

    @property
    def quantized(self) -> bool:
        """Whether the keys and values have 8 bits."""
        return self.kv_dtype.itemsize == 1

    @property
    def paged(self) -> bool:
        """Whether attention can read its keys from the cache."""
        return self.layer_group is not None and self.latent != "context"

    @property
    def features(self) -> list[str]:
        """What a backend's kernels must do beyond plain attention. The shared path does the rest."""
        needed = []
        if self.window:
            needed.append("window")
        if self.mask == "custom":
            needed.append("custom mask")
        if self.key_block:
            needed.append("key indices")
        if self.masks_pages:
            needed.append("page mask")
        if self.soft_cap:
            needed.append("soft cap")
        if self.bias == "alibi":
            needed.append("ALiBi")
        if self.bias == "relative":
            needed.append("relative bias")
        if self.kv_dtype == torch.float8_e4m3fn:
            needed.append("FP8 cache")
        if self.kv_dtype == torch.int8:
            needed.append("INT8 cache")
        if self.latent:
            needed.append("MLA")
        elif self.v_head_dim != self.head_dim:
            needed.append("separate value size")
        if self.graph and self.device_type == "cuda":
            needed.append("CUDA graphs")
            if self.any_batch:
                needed.append("graphs of any batch")
        if self.batch_invariant:
            needed.append("batch invariance")
        return needed

    def describe(self) -> str:
        """Returns the one line with which `AttentionMetadata.explain` introduces the plan."""
        dtypes = str(self.dtype)
        if self.kv_dtype != self.dtype:
            dtypes += f"/{self.kv_dtype}"
        heads = f"{self.num_heads}/{self.num_kv_heads} heads of {self.head_dim}"
        if self.v_head_dim != self.head_dim and not self.latent:
            heads += f"/{self.v_head_dim}"
        words = [heads, dtypes.replace("torch.", "")]
        words.append(self.mask)
        if self.window:
            words.append(f"window {self.window}")
        if self.chunk:
            words.append(f"chunk {self.chunk}")
        if self.sink_tokens:
            words.append(f"sinks {self.sink_tokens}")
        if self.phase:
            words.append(self.phase)
        if self.key_block:
            words.append(f"key indices in blocks of {self.key_block}")
        if self.masks_pages:
            words.append("page mask")
        if self.soft_cap:
            words.append(f"cap {self.soft_cap}")
        if self.star:
            words.append(f"star {self.star.block_size}/{self.star.cp_anchor_size}")
        words += [f"{name}={value!r:.40}" for name, value in self.options.items()]
        return f"{self.backend.name}: {', '.join(words)}"
