"""Hugging Face Transformers: `PagedModel`, and `attn_implementation="attnmux"`, which this import registers."""

from attnmux.integrations.transformers import plain
from attnmux.integrations.transformers.batches import Sampled
from attnmux.integrations.transformers.paged import PagedModel
from attnmux.integrations.transformers.passes import StepOutput

__all__ = ["PagedModel", "Sampled", "StepOutput"]

plain.register()
