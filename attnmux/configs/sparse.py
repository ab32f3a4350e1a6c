"""The settings of sparse attention that needs no training. docs/sparse.md explains them."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from attnmux.configs.base import Config, PositiveSize, Size


class SparseParams(Config):
    """Lets a layer read only the pages that seem to matter to each query. It is an approximation.

    Args:
        decode_tokens: How many keys each KV head reads for a decode token, rounded up to whole pages. None keeps decode
            dense.
        prefill_threshold: A tile of a prompt's queries reads the pages whose estimated weight is at least this share
            of the best page's. None and 0 keep prefill dense.
        recent_tokens: The latest pages that have room for so many tokens are always read, as the first page is. They
            count a query's own page, however empty, and unless this is 1 they include the page before it.
        dense_prompt_tokens: How many tokens at the end of a prompt see every key.

    Raises:
        InvalidInputError: A field is out of range, or both phases are left out.
    """

    decode_tokens: PositiveSize | None = None
    prefill_threshold: Annotated[float, Field(ge=0, le=1)] | None = None
    recent_tokens: PositiveSize = 64
    dense_prompt_tokens: Size = 128

    @model_validator(mode="after")
    def _has_a_phase(self) -> Self:
        if self.decode_tokens is None and self.prefill_threshold is None:
            raise ValueError("give decode_tokens, prefill_threshold or both")
        return self
