"""The float64 oracle and the conformance scenarios, for whoever writes or changes a backend."""

from attnmux.testing.oracle import TOLERANCES, reference_attention, relative_error

__all__ = ["TOLERANCES", "reference_attention", "relative_error"]
