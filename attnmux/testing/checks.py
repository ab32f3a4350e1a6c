"""Comparing what a backend did with what the oracle expects, and reporting the differences."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from attnmux.errors import AttnmuxError
from attnmux.testing.calls import LayerCall, Result
from attnmux.testing.oracle import TOLERANCES, lse_error, output_error
from attnmux.testing.pages import Changes, bits
from attnmux.testing.reference import Expected
from attnmux.testing.spec import Layer, Scenario

_FAILURES_SHOWN = 6


class ConformanceError(AttnmuxError, AssertionError):
    """A backend's result is not the oracle's."""


class _Check(NamedTuple):
    where: str
    what: str
    error: Tensor
    bound: float = 0
    is_output: bool = False


class Checks:
    """Collects one scenario's errors. They stay on the device until `verdict`, so that the host never waits for it.

    Each method takes `where`, which names the event and the layer in a report.
    """

    def __init__(self, scenario: Scenario) -> None:
        self._scenario = scenario
        self._checks: list[_Check] = []

    def result(
        self,
        where: str,
        call: LayerCall,
        result: Result,
        expected: Expected,
        dtype: torch.dtype,
        *,
        has_dummy_rows: bool,
    ) -> None:
        """Checks a call's LSE and outputs. These must have `dtype`, and be 0 for padding that is not dummy rows."""
        tokens = len(call.arguments["q"])
        real_tokens, heads = expected.lse.shape
        padded = torch.nn.functional.pad(expected.out, (0, 0, 0, tokens - real_tokens))
        is_exempt = torch.nn.functional.pad(expected.is_close, (0, tokens - real_tokens), value=has_dummy_rows)[:, None]
        outputs = {
            "output": result.out,
            "output of a second call": result.again,
            "output buffer": call.arguments.get("output"),
        }
        for what, out in outputs.items():
            if out is not None:
                self._require_type(where, what, out, padded.shape, dtype)
                error = output_error(torch.where(is_exempt, padded, out.double()), padded)
                self._checks.append(_Check(where, what, error, TOLERANCES[dtype], is_output=True))
        self._require_type(where, "log-sum-exp", result.lse, (tokens, heads), torch.float32)
        error = lse_error(torch.where(is_exempt[:real_tokens], expected.lse, result.lse[:real_tokens]), expected.lse)
        self._checks.append(_Check(where, "log-sum-exp", error, TOLERANCES[self._scenario.dtype]))

    def arguments(self, where: str, call: LayerCall, originals: dict[str, Tensor]) -> None:
        """Checks that a call left its arguments as they were."""
        for name in sorted(originals.keys() - {"output"}):
            changed = (bits(call.arguments[name]) != bits(originals[name])).any()
            self._checks.append(_Check(where, f"forward changed its argument {name}", changed))

    def cache(self, where: str, layer: Layer, changes: Changes, stored: Tensor) -> None:
        """Checks that a pool gained the entries `stored`, and nothing else."""
        self._checks.append(_Check(where, "the cache changed outside the new tokens' slots", changes.strayed))
        error = output_error(changes.written.view(stored.dtype), stored)
        # Arithmetic on the way to the cache rounds. For 8 bits, the inputs were drawn so that this changes nothing.
        if stored.itemsize > 1 and (layer.rotates or layer.qkv_bias):
            self._checks.append(_Check(where, "cache entry", error, TOLERANCES[stored.dtype]))
        else:
            self._checks.append(_Check(where, "the cache does not hold the new keys and values", error))

    def state(self, where: str, errs: Tensor) -> None:
        """Checks that the recurrent layer has read the right states."""
        self._checks.append(_Check(where, "a row's recurrent state is not its request's", errs))

    def verdict(self) -> float:
        """Returns the worst relative error of any output, or raises `ConformanceError` if any check failed."""
        errors: list[float] = torch.stack([check.error.double() for check in self._checks]).tolist()
        failures = []
        output_errors = []
        for check, error in zip(self._checks, errors, strict=True):
            if error > check.bound:
                failures.append(_describe(check, error))
            if check.is_output:
                output_errors.append(error)
        if failures:
            heading = f"{self._scenario.name}: {len(failures)} of {len(errors)} checks failed, beginning with"
            raise ConformanceError("\n".join([heading, *failures[:_FAILURES_SHOWN]]))
        return max(output_errors)

    def _require_type(self, where: str, what: str, tensor: Tensor, shape: Sequence[int], dtype: torch.dtype) -> None:
        if tensor.shape != shape or tensor.dtype != dtype:
            raise ConformanceError(
                f"{self._scenario.name}, {where}: the {what} is {tensor.dtype} {list(tensor.shape)}, "
                f"expected {dtype} {list(shape)}"
            )


def _describe(check: _Check, error: float) -> str:
    line = f"  {check.where}: {check.what}"
    if check.bound:
        line += f" is off by {error:.3g}, where {check.bound:g} is allowed"
    return line
