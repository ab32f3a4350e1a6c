"""What selects a compiled kernel, and the sizes that follow from it. Head counts and page sizes are not among them."""

from dataclasses import dataclass
from typing import ClassVar, TypeAlias

import torch

from attnmux.metadata.params import PlanParams

HEAD_SIZES = ((64, 64), (128, 128), (256, 256), (192, 128))  # of keys and of values
TILE_PAIRS = 128  # The (query, head) pairs in a tile.
BOX_KEYS = 16  # The keys that one TMA copy moves.
SHARED_BYTES = 227 * 1024  # All that a thread block can have.

# The host sizes the scheduler's arrays by these.
MOST_TEAMS = 256
LATE_ROUNDS = 4  # The streams that come last give each team up to so many chains.
FEWEST_INVARIANT_BLOCKS = 4  # Under batch invariance, no shorter tile is split.


@dataclass(frozen=True)
class Scheduler:
    """The kernel that makes a step's work list. One compiled form serves all layers."""

    name: ClassVar[str] = "schedule"
    shared_bytes: ClassVar[int] = 0  # beyond those that it declares
    options: ClassVar[tuple[str, ...]] = ("--fmad=false",)  # It then rounds as the tests' build for a CPU does.

    threads: int = 512
    warp_threads: int = 32

    def macros(self) -> dict[str, int]:
        """The definitions that the CUDA source expects."""
        return {
            "THREADS": self.threads,
            "WARP_THREADS": self.warp_threads,
            "MOST_TEAMS": MOST_TEAMS,
            "LATE_ROUNDS": LATE_ROUNDS,
            "FEWEST_INVARIANT_BLOCKS": FEWEST_INVARIANT_BLOCKS,
        }


@dataclass(frozen=True)
class Variant:
    """One compiled form of the kernel that attends."""

    name: ClassVar[str] = "attend"
    shared_bytes: ClassVar[int] = SHARED_BYTES
    options: ClassVar[tuple[str, ...]] = ()

    dtype: torch.dtype
    key_size: int
    value_size: int
    fp8_cache: bool = False
    custom_mask: bool = False
    soft_cap: bool = False
    page_mask: bool = False

    @classmethod
    def of(cls, params: PlanParams) -> "Variant":
        return cls(
            dtype=params.dtype,
            key_size=params.head_dim,
            value_size=params.v_head_dim,
            fp8_cache=params.quantized,
            custom_mask=params.mask == "custom",
            soft_cap=bool(params.soft_cap),
            page_mask=params.masks_pages,
        )

    @property
    def block_keys(self) -> int:
        """The keys that one turn of the main loop takes. Large heads leave room for fewer."""
        if self.key_size < 256:
            return 128
        return 64 if self.fp8_cache else 80

    @property
    def threads(self) -> int:
        return 512 if self.fp8_cache else 384

    @property
    def stores_keys(self) -> bool:
        """Whether the kernel can write the cache itself. That takes shared memory, which large heads use up."""
        return not self.fp8_cache and self.key_size <= 128 and not self.page_mask

    def macros(self) -> dict[str, int]:
        """The definitions that the CUDA source expects. The stages are as many buffers as fit and pay."""
        query_stages = 2
        block_stages = 2
        fp8_stages = 2
        if self.key_size == 64:
            block_stages = 4
            fp8_stages = 2 if self.page_mask else 4
        elif self.key_size > 128 or self.fp8_cache:
            query_stages = 1
        if self.key_size == 256 and self.fp8_cache:
            fp8_stages = 1
        return {
            "BFLOAT16": self.dtype == torch.bfloat16,
            "KEY_SIZE": self.key_size,
            "VALUE_SIZE": self.value_size,
            "FP8_CACHE": self.fp8_cache,
            "CUSTOM_MASK": self.custom_mask,
            "SOFT_CAP": self.soft_cap,
            "PAGE_MASK": self.page_mask,
            "STORES_KEYS": self.stores_keys,
            "BLOCK_KEYS": self.block_keys,
            "QUERY_STAGES": query_stages,
            "BLOCK_STAGES": block_stages,
            "FP8_STAGES": fp8_stages,
            "SHARED_BYTES": SHARED_BYTES,
        }


Program: TypeAlias = Scheduler | Variant
