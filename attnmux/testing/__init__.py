"""The float64 oracle and the conformance scenarios, for whoever writes or changes a backend.

This loop raises `ConformanceError` at the first wrong result, or the backend's own `UnsupportedError`:

    for scenario in scenarios("small"):
        run_scenario(MyAttention, scenario)
"""

from attnmux.testing.catalog import scenarios
from attnmux.testing.checks import ConformanceError
from attnmux.testing.oracle import TOLERANCES, reference_attention, relative_error
from attnmux.testing.random_cases import random_scenario
from attnmux.testing.runner import run_scenario
from attnmux.testing.spec import Fill, Fork, Free, Layer, Reorder, Rewind, Row, Scenario, Step, Swap

__all__ = [
    "TOLERANCES",
    "ConformanceError",
    "Fill",
    "Fork",
    "Free",
    "Layer",
    "Reorder",
    "Rewind",
    "Row",
    "Scenario",
    "Step",
    "Swap",
    "random_scenario",
    "reference_attention",
    "relative_error",
    "run_scenario",
    "scenarios",
]
