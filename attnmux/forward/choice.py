"""Settling which backend's kernels run a layer, or refusing it with the reasons and the backends that could."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

import torch

from attnmux.errors import BackendUnavailableError, UnsupportedError
from attnmux.metadata.params import PlanParams

if TYPE_CHECKING:
    from attnmux.forward.backend import AttentionBackend

# This package knows no backend. The registry above it adds a function that names those able to run a layer.
alternative_finders: list[Callable[[PlanParams], list[str]]] = []


def check_possible(runner: "type[AttentionBackend]", params: PlanParams) -> None:
    """Refuses a layer when it is built, if no dtype or device could make it possible."""
    reasons = runner.unsupported(params)
    if reasons and runner.unsupported(replace(params, device_type="cpu", dtype=torch.float32)):
        raise _refusal(runner.name, reasons, params)


def choose_backend(runner: "type[AttentionBackend]", params: PlanParams) -> PlanParams:
    """Returns the parameters with the class whose kernels will run: `runner`, or the backend that it delegates to."""
    reasons = runner.unsupported(params)
    if reasons:
        raise _refusal(runner.name, reasons, params)
    missing = runner.missing_for(params)
    if missing:
        raise BackendUnavailableError(f"{runner.name} cannot run here: {'; '.join(missing)}")
    return replace(params, backend=runner.delegate(params))


def _refusal(name: str, reasons: list[str], params: PlanParams) -> UnsupportedError:
    able = [other for find in alternative_finders for other in find(params)]
    return UnsupportedError(
        f"{name} cannot run this layer: {'; '.join(reasons)}. Backends that can: {', '.join(able) or 'none'}"
    )
