"""What a backend implements: a kernel for one group of segments, or a kernel for the whole batch."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import torch

from attnmux.forward.segments import Group
from attnmux.metadata.params import PlanParams
from attnmux.metadata.step import Step


class Inputs(NamedTuple):
    """What one call to `forward` gives its kernels, besides the queries.

    Attributes:
        k: The step's own keys, `[tokens, kv_heads, head_dim]`, for groups whose source is "inputs".
        v: The step's own values.
        k_pool: The layer's keys in the cache, `[pages, page_size, kv_heads, head_dim]`, stored as `k / k_scale`.
        v_pool: Its values, stored as `v / v_scale`.
        k_scale: The scale of the cached keys.
        v_scale: The scale of the cached values.
        mask: The rows' custom masks, flattened and joined. See `Segments.mask_layout`.
        bias: ALiBi's `[heads]` slopes, or a `[heads, 2 * n + 1]` table for `key - query` from `-n` to `n`.
        q_pe: In MLA's generation phase, the positional end of each query head.
    """

    k: torch.Tensor
    v: torch.Tensor
    k_pool: torch.Tensor
    v_pool: torch.Tensor
    k_scale: float
    v_scale: float
    mask: torch.Tensor | None
    bias: torch.Tensor | None
    q_pe: torch.Tensor | None

    @property
    def attention_sinks(self) -> torch.Tensor | None:
        """One learned logit for each head, which the kernel must add to the softmax's denominator and to the LSE.

        It is contiguous and of any floating dtype. Only a kernel that has opted in ever gets it.
        """
        return None

    @property
    def tensors(self) -> Mapping[str, torch.Tensor] | None:
        """The tensors of the backend's `tensor_names` that the call gave, by name, or None if it gave none."""
        return None

    @property
    def key_indices(self) -> torch.Tensor | None:
        """With `params.key_block`, the int32 `[tokens, 1 or kv_heads, k]` blocks of keys that each token may see.

        They count a row's keys as `Segments.k_start` does, in any order. A block that is listed twice counts twice.
        What lies outside a segment's keys is hidden, and must not be read.
        """
        return None

    @property
    def page_mask(self) -> torch.Tensor | None:
        """With `params.masks_pages`, int32 `[tiles, kv_heads, words]`, in which a bit is set for each page to read.

        Page `p` of a tile's row has bit `p % 32` of word `p // 32`. The keys of all other pages are hidden.
        """
        return None

    @property
    def token_tiles(self) -> torch.Tensor | None:
        """Each token's row of `page_mask`, as int32. Every segment starts a tile, of up to `params.tile_tokens`."""
        return None


class InputsWithExtras(Inputs):
    """`Inputs` with what only some calls have. These are not fields, because a kernel may unpack the nine."""

    attention_sinks: torch.Tensor | None = None
    tensors: Mapping[str, torch.Tensor] | None = None
    key_indices: torch.Tensor | None = None
    page_mask: torch.Tensor | None = None
    token_tiles: torch.Tensor | None = None
    summaries: torch.Tensor | None = None  # The layer's page summaries, from which a sparse plan chooses.

    @classmethod
    def of(cls, inputs: Inputs) -> Self:
        """Returns a copy, with any extras that `inputs` has."""
        extended = cls._make(inputs)
        if isinstance(inputs, InputsWithExtras):
            vars(extended).update(vars(inputs))
        return extended

    def _replace(self, **fields: Any) -> Self:
        replaced = super()._replace(**fields)
        vars(replaced).update(vars(self))
        return replaced


class Kernel(ABC):
    """Runs one group of segments. An instance serves step after step, so it can keep its buffers.

    Args:
        params: The static facts of the layers that it serves.
        device: The device of their tensors.

    Attributes:
        indexes_queries: Whether `run` takes all the call's queries and finds its own by `q_start`, which saves a
            gather. A group that has `tokens` still gets only its own.
        applies_sinks: Whether `run` honours `Inputs.attention_sinks`. It gets them only when its result is final, with
            no merge to follow. A query that sees no key must then get the sink as its LSE.
    """

    indexes_queries: ClassVar[bool] = False
    applies_sinks: bool = False

    def __init__(self, params: PlanParams, device: torch.device) -> None:
        self.params = params
        self.device = device

    @abstractmethod
    def plan(self, group: Group, step: Step) -> None:
        """Does the host's work for a step, once for all layers.

        Args:
            group: The segments to run, and their masks.
            step: The step, for its rows and page tables.
        """

    @abstractmethod
    def run(self, q: torch.Tensor, inputs: Inputs, out: torch.Tensor, lse: torch.Tensor | None) -> None:
        """Computes one layer's attention. `q`, `out` and `lse` hold the segments' queries one after another.

        Args:
            q: The queries, `[queries, heads, head_dim]`.
            inputs: The keys, the values and the call's other tensors.
            out: Where to write the output, `[queries, heads, v_head_dim]`. A query that sees no key gets 0.
            lse: Where to write the float32 log-sum-exp, `[queries, heads]`, or None if nobody needs it. A query that
                sees no key gets `-inf`.
        """


@dataclass(slots=True)
class Operands:
    """Everything that a `BatchKernel` needs to run one layer. All tensors cover all of the call's tokens.

    Attributes:
        q: The queries, `[tokens, heads, head_dim]`.
        sink_q: The queries for groups with `sink_queries`. Without StreamingLLM under RoPE they are `q` itself.
        sink_q_pe: What `inputs.q_pe` is for those groups.
        inputs: The keys, the values and the call's other tensors.
        out: Where to write the output: contiguous, `[tokens, heads, v_head_dim]`, in FP8 if there is an `out_scale`.
        lse: Where to write the log-sum-exp, as a natural logarithm: float32 `[tokens, heads]`, or None if unwanted.
        out_scale: The factor on the output, which is then rounded to FP8 and saturates at 448. It is a float, or a
            floating-point tensor of one element on the device. Only a kernel with `applies_epilogue` ever gets it.
        slots: Where the kernel must store each of `inputs.k` and `inputs.v`, as int64 `page * page_size + offset`, or
            -1 to skip that token. It is None when they are already stored, or when there is no cache.
    """

    q: torch.Tensor
    sink_q: torch.Tensor
    sink_q_pe: torch.Tensor | None
    inputs: Inputs
    out: torch.Tensor
    lse: torch.Tensor | None
    out_scale: float | torch.Tensor | None
    slots: torch.Tensor | None


class BatchKernel(ABC):
    """Runs all of a step's segments, and merges them itself. No route, merge, scratch tensor or fill is made for it.

    Args:
        params: The static facts of the layers that it serves.
        device: The device of their tensors.

    Attributes:
        applies_epilogue: Whether `run` honours `Inputs.attention_sinks` and `Operands.out_scale`. It gets neither when
            its result must first be merged with those of other ranks.
        takes_any_groups: Whether a captured `run` reads its work from the device, so that under a graph `plan` may get
            the same varying groups as in an eager step, with the padding left out.
        writes_cache: Whether `run` can store this step's keys and values itself; `plan` may set it for each step. It is
            asked to, through `Operands.slots`, whenever they need no rotation and no bias.
        reads_inputs: Whether `run` reads this step's keys and values from `Inputs.k` and `Inputs.v`; `plan` may set it
            for each step. They then have their rotation and bias, as they always do in groups whose source is "inputs".
            Under a graph, `plan` must set both of these the same way in every step.
    """

    applies_epilogue: ClassVar[bool] = False
    takes_any_groups: ClassVar[bool] = False
    writes_cache: bool = False
    reads_inputs: bool = False

    def __init__(self, params: PlanParams, device: torch.device) -> None:
        self.params = params
        self.device = device

    @abstractmethod
    def plan(self, groups: list[Group], step: Step, num_tokens: int, steady: bool) -> None:
        """Does the host's work for a step, once for all layers.

        Args:
            groups: Everything that the queries see. A token may be in several groups, or in none.
            step: The step, for its rows and page tables.
            num_tokens: The number of queries in the call to `forward`. It may be 0.
            steady: Whether the step directly follows the last one that this kernel planned, with the same requests and
                one token in each row. The groups are then those of that step, except that each row's last segment has
                gained a key and every offset has grown by one. Padding gains nothing.
        """

    @abstractmethod
    def run(self, operands: Operands) -> None:
        """Computes one layer's attention. It is not called for a call without queries.

        Args:
            operands: The layer's tensors. Every token of `out` and `lse` must be written, with 0 and `-inf` (or the
                learned sink) for one that sees no key.
        """

    def explain(self) -> list[str]:
        """Returns lines for `AttentionMetadata.explain` that say how the planned step runs."""
        return []
