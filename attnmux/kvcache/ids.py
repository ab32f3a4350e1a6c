"""Request ids, as callers give them."""

import operator
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from attnmux.arrays import Ints
from attnmux.errors import InvalidInputError

RequestId: TypeAlias = int | str
_PLAIN_TYPES = frozenset([int, str])


class Requests(NamedTuple):
    """Some requests, and where the ledger keeps them."""

    ids: list[RequestId]
    records: Ints  # 0 for a request that is not in the cache


def as_request_id(value: Any) -> RequestId:
    """A string, or a plain int from any kind of integer. Floats and bools are refused, although they can equal one."""
    if isinstance(value, str):
        return value
    if not isinstance(value, bool):
        try:
            return operator.index(value)
        except TypeError:
            pass
    raise InvalidInputError(f"a request id must be an integer or a string, got {value!r:.80}")


def as_id_list(request_ids: Any) -> list[Any]:
    """A list from a sequence, an array or a tensor. Its items are not checked."""
    ids = request_ids
    if hasattr(ids, "tolist"):
        ids = ids.tolist()
    if isinstance(ids, str | bytes) or not isinstance(ids, Sequence):
        raise InvalidInputError(f"request_ids must be a list, got {request_ids!r:.80}")
    return list(ids)


def as_distinct_ids(values: list[Any], types: list[type]) -> list[RequestId]:
    """A checked copy of a list of ids, none of which may repeat. `types` has the type of each."""
    ids = values.copy() if _PLAIN_TYPES.issuperset(types) else list(map(as_request_id, values))
    if len(set(ids)) != len(ids):
        repeated, _ = Counter(ids).most_common(1)[0]
        raise InvalidInputError(f"request_ids repeats {repeated!r}")
    return ids
