"""Hugging Face Transformers: `PagedModel`, and `attn_implementation="attnmux"`, which this import registers."""

from attnmux.integrations.transformers import plain
from attnmux.integrations.transformers.paged import PagedModel

__all__ = ["PagedModel"]

plain.register()
