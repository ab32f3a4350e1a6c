"""A batch as the caller describes it, before anything is checked."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from attnmux.arrays import IntsLike
from attnmux.kvcache.ids import RequestId
from attnmux.metadata.bidirectional import SpansByRow


@dataclass
class KVCacheParams:
    """What each row has in the cache before a step, for an engine that keeps its own books and calls `prepare()`.

    Args:
        use_cache: If False, each row attends over its own tokens, and the cache is neither read nor written.
        num_cached_tokens_per_seq: Each row's cached tokens, without this step's.
        block_ids_per_seq: Each row's block table, as ragged lists or a 2-D array on the host or the device. It is
            used instead of the manager's tables. Entries past a row's length are ignored.
        table_rows: Each row's index into `block_ids_per_seq`, which is then a table of all the engine's requests. On
            the device it is read in place, so the entries that the step needs must not change until it has run.
        dummy_page: A page that the engine's own padding rows all write to. What those rows output means nothing.
    """

    use_cache: bool = True
    num_cached_tokens_per_seq: Any = None
    block_ids_per_seq: Any = None
    table_rows: IntsLike | None = None
    dummy_page: int | None = None


class Batch(NamedTuple):
    """The fields of `AttentionMetadata` that change from step to step. That class describes them."""

    seq_lens: IntsLike | None = None
    seq_lens_kv: IntsLike | None = None
    num_contexts: int | None = None
    num_queries: int | None = None
    request_ids: Sequence[RequestId] | None = None
    prompt_lens: IntsLike | None = None
    position_ids: IntsLike | None = None
    kv_cache_params: KVCacheParams | None = None
    bidirectional_spans: SpansByRow | None = None
