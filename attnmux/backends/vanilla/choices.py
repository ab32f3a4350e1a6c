"""How VANILLA honours a choice of keys: it computes the logits of them all, and hides those that were not chosen."""

import torch


def count_listings(key_indices: torch.Tensor, key_block: int, keys: torch.Tensor) -> torch.Tensor:
    """Counts how often each query lists each key.

    Args:
        key_indices: The lists, `[segments, queries, heads, k]`.
        key_block: The keys that one entry names.
        keys: Consecutive keys of each segment's row, `[segments, keys]`.

    Returns:
        The float32 counts, `[segments, heads, queries, keys]`.
    """
    blocks = keys // key_block
    first_block = blocks[:, :1]
    num_blocks = keys.shape[1] // key_block + 2
    places = key_indices.transpose(1, 2) - first_block[:, None, None]
    places = places.masked_fill((places < 0) | (places >= num_blocks), num_blocks)  # One more place takes all others.
    counts = torch.zeros(*places.shape[:3], num_blocks + 1, dtype=torch.float32, device=keys.device)
    counts.scatter_add_(3, places, counts.new_ones(()).expand(places.shape))
    return _look_up(counts, blocks - first_block)


def in_chosen_pages(page_masks: torch.Tensor, page_size: int, keys: torch.Tensor) -> torch.Tensor:
    """Says which keys lie in the pages that each query reads.

    Args:
        page_masks: The bits of each query's tile, `[segments, queries, heads, words]`.
        page_size: The keys in a page.
        keys: Keys of each segment's row, `[segments, keys]`.

    Returns:
        Booleans, `[segments, heads, queries, keys]`.
    """
    shifts = torch.arange(32, dtype=torch.int32, device=keys.device)
    is_read = ((page_masks.transpose(1, 2)[..., None] >> shifts) & 1).bool().flatten(3)
    # A stack pads its shorter segments, whose keys may thus lie past the last page.
    return _look_up(is_read, (keys // page_size).clamp(max=is_read.shape[3] - 1))


def _look_up(table: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    """Takes `[segments, keys]` places from the last axis of a `[segments, heads, queries, places]` table."""
    return table.gather(3, places[:, None, None].expand(*table.shape[:3], -1))
