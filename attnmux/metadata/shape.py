"""The shape of the steps that graph metadata takes. Every step is padded to it, so that no buffer ever moves."""

from typing import NamedTuple

from attnmux.arrays import Ints, as_int
from attnmux.errors import InvalidInputError
from attnmux.limits import MAX_STEP_TOKENS
from attnmux.metadata.rows import Rows


class GraphShape(NamedTuple):
    """`num_rows` generation rows of equal length, or with `any_batch` up to so many rows of any kind and length."""

    num_rows: int
    max_tokens: int
    tokens_per_row: int | None = None  # Metadata built with `is_cuda_graph=True` learns this from its first step.
    any_batch: bool = False

    @classmethod
    def by_rows(cls, max_rows: int, max_tokens: int, max_batch_size: object, max_draft_tokens: object) -> "GraphShape":
        """The shape of a decode step, checked against the limits of the metadata that it derives from."""
        num_rows = as_int(max_batch_size, "max_batch_size", 1, max_rows)
        tokens_per_row = 1 + as_int(max_draft_tokens, "max_draft_tokens", 0, MAX_STEP_TOKENS // num_rows - 1)
        if num_rows * tokens_per_row > max_tokens:
            raise InvalidInputError(f"{num_rows} rows of {tokens_per_row} tokens exceed max_num_tokens={max_tokens}")
        return cls(num_rows, num_rows * tokens_per_row, tokens_per_row)

    @classmethod
    def by_tokens(cls, max_rows: int, max_tokens: int, max_batch_size: object, max_num_tokens: object) -> "GraphShape":
        """The shape for any batch, checked likewise."""
        num_rows = as_int(max_batch_size, "max_batch_size", 1, max_rows)
        num_tokens = as_int(max_num_tokens, "max_num_tokens", 1, min(max_tokens, MAX_STEP_TOKENS))
        return cls(num_rows, num_tokens, any_batch=True)

    @property
    def is_known(self) -> bool:
        """Whether the number of tokens is settled."""
        return self.any_batch or self.tokens_per_row is not None

    def check_any_batch(self, rows: Rows) -> None:
        """Raises InvalidInputError if the rows don't fit a graph that is sized by tokens."""
        if rows.count > self.num_rows or rows.num_tokens > self.max_tokens:
            raise InvalidInputError(
                f"this graph takes {self.num_rows} rows and {self.max_tokens} tokens, "
                f"got {rows.count} rows and {rows.num_tokens} tokens"
            )
        if rows.cross and rows.num_keys:
            raise InvalidInputError("a graph takes no new cross-attention keys")

    def check_decode(self, rows: Rows, prompt_lens: Ints | None) -> int:
        """Returns the tokens in each row, or raises InvalidInputError if the rows don't fit a graph of equal rows.

        `prompt_lens` is given where context rows see other keys than generation rows do.
        """
        tokens_per_row = self.tokens_per_row
        if tokens_per_row is None:
            tokens_per_row = max(int(rows.q_lens[0]), 1) if rows.count else 1
        if rows.count > self.num_rows or tokens_per_row * self.num_rows > self.max_tokens:
            raise InvalidInputError(
                f"this graph takes {self.num_rows} rows and {self.max_tokens} tokens, "
                f"got {rows.count} rows of {tokens_per_row}"
            )
        known_to_fit = rows.single and tokens_per_row == 1
        if not known_to_fit and (rows.q_lens != tokens_per_row).any():
            raise InvalidInputError(
                f"this graph takes seq_lens of {tokens_per_row} in every row, got {rows.q_lens.tolist()!r:.80}"
            )
        if _has_contexts(rows, prompt_lens) or (rows.cross and rows.num_keys):
            raise InvalidInputError("a graph takes neither context rows nor new cross-attention keys")
        if rows.bidirectional is not None:
            raise InvalidInputError("bidirectional_spans need graph metadata that is sized by max_num_tokens")
        return tokens_per_row


def _has_contexts(rows: Rows, prompt_lens: Ints | None) -> bool:
    if rows.num_contexts is not None:
        return rows.num_contexts > 0
    return prompt_lens is not None and not rows.cross and bool((rows.cached < prompt_lens).any())
