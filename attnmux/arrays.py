"""Host-side values: reading them from the caller, and the few array idioms that the step path uses."""

import operator
from array import array
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from attnmux.errors import InvalidInputError
from attnmux.limits import MAX_POSITION

Ints: TypeAlias = NDArray[np.signedinteger[Any]]
Bools: TypeAlias = NDArray[np.bool_]
IntsLike: TypeAlias = Sequence[int] | NDArray[Any] | torch.Tensor


def check_type(value: object, name: str, kind: type) -> None:
    """Raises InvalidInputError unless an optional argument is None or of this kind."""
    if value is not None and not isinstance(value, kind):
        raise InvalidInputError(f"{name} must be a {kind.__name__} or None, got {value!r:.80}")


def as_int(value: Any, name: str, low: int = 0, high: int = MAX_POSITION) -> int:
    """An integer from `low` to `high`. Like the other readers, it raises an InvalidInputError that says `name`."""
    try:
        number = operator.index(value)
    except TypeError:
        number = None
    if number is None or isinstance(value, bool) or not low <= number <= high:
        raise InvalidInputError(f"{name} must be an integer from {low} to {high}, got {value!r:.80}")
    return number


def as_array(values: Any, name: str) -> Ints:
    """A private int64 copy of a list, an array or a CPU tensor of any shape."""
    # The short cut would also take bools and tensors of one element for integers.
    if isinstance(values, list) and values and type(values[0]) is int:
        joined = join_lists([values])
        if joined is not None:
            return joined
    if isinstance(values, torch.Tensor) and not values.is_cpu:
        raise InvalidInputError(f"{name} must be on the host, got a tensor on {values.device}: reading it would stall")
    try:
        result = np.asarray(values)
    except (TypeError, ValueError, RuntimeError):
        result = None
    if result is None or (result.size and result.dtype.kind not in "iu"):
        raise InvalidInputError(f"{name} must hold 64-bit integers, got {values!r:.80}")
    return result.astype(np.int64)


def join_lists(lists: Sequence[Any]) -> Ints | None:
    """Joins lists of integers from 0 up, many times faster than NumPy would. For anything else it gives None."""
    joined = array("Q")
    try:
        for each in lists:
            joined.fromlist(each)
    except (TypeError, OverflowError, RuntimeError):
        return None
    return np.frombuffer(joined, np.int64)


def as_ints(values: Any, name: str, count: int | None = None, high: int = MAX_POSITION) -> Ints:
    """A private copy of a flat list of integers from 0 to `high`; `count` is how many there must be."""
    result = as_array(values, name)
    if result.ndim != 1 or count not in (None, len(result)):
        expected = "a flat list" if count is None else f"a flat list of {count}"
        raise InvalidInputError(f"{name} must be {expected}, got shape {list(result.shape)}")
    check_range(result, name, high)
    return result


def check_range(values: Ints, name: str, high: int) -> None:
    """Raises InvalidInputError unless every value is from 0 to `high`."""
    # Seen as unsigned, a negative number is huge, so one pass checks both ends.
    if values.size and values.view(f"u{values.itemsize}").max() > high:
        bad = values[(values < 0) | (values > high)][0]
        raise InvalidInputError(f"{name} must be from 0 to {high}, got {bad}")


def indptr(lengths: Ints) -> Ints:
    """Where each run starts when they are joined, and the total."""
    result = np.zeros(len(lengths) + 1, np.int64)
    np.add.accumulate(lengths, out=result[1:])
    return result


def ranges(starts: Ints | int, lengths: Ints) -> Ints:
    """`arange(start, start + length)` for each pair, joined."""
    bounds = indptr(lengths)
    result: Ints = np.arange(bounds[-1])
    result += (starts - bounds[:-1]).repeat(lengths)
    return result


def zero_padded(values: Ints, count: int) -> Ints:
    """`values`, followed by zeros up to a length of `count`."""
    result = np.zeros(count, np.int64)
    result[: len(values)] = values
    return result


def padded(values: Ints, count: int, filler: int) -> Ints:
    """`values`, followed by `filler` up to a length of `count`."""
    result = np.full(count, filler, np.int64)
    result[: len(values)] = values
    return result


def ceil_div(dividend: Any, divisor: Any) -> Any:
    """Division that rounds up, for integers and arrays of them."""
    return (dividend + (divisor - 1)) // divisor


def next_power_of_2(n: int) -> int:
    """The smallest power of 2 that is at least `n`."""
    return 1 << max(int(n) - 1, 0).bit_length()
