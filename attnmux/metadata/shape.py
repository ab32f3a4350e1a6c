"""The shape of the steps that graph metadata takes. Every step is padded to it, so that no buffer ever moves."""

from typing import NamedTuple

from attnmux.arrays import Ints, as_int
from attnmux.errors import InvalidInputError
from attnmux.limits import MAX_STEP_TOKENS
from attnmux.metadata.rows import Rows


class GraphShape(NamedTuple):
    """`num_rows` generation rows of equal length."""

    num_rows: int
    max_tokens: int
    tokens_per_row: int | None = None  # Metadata built with `is_cuda_graph=True` learns this from its first step.

    @classmethod
    def within(cls, max_rows: int, max_tokens: int, max_batch_size: object, max_draft_tokens: object) -> "GraphShape":
        """The shape that a caller asks for, checked against the limits of the metadata that it derives from."""
        num_rows = as_int(max_batch_size, "max_batch_size", 1, max_rows)
        tokens_per_row = 1 + as_int(max_draft_tokens, "max_draft_tokens", 0, MAX_STEP_TOKENS // num_rows - 1)
        if num_rows * tokens_per_row > max_tokens:
            raise InvalidInputError(f"{num_rows} rows of {tokens_per_row} tokens exceed max_num_tokens={max_tokens}")
        return cls(num_rows, num_rows * tokens_per_row, tokens_per_row)

    def check(self, rows: Rows, prompt_lens: Ints | None) -> int:
        """Returns the tokens in each row, or raises InvalidInputError if the rows don't fit.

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
        return tokens_per_row


def _has_contexts(rows: Rows, prompt_lens: Ints | None) -> bool:
    if rows.num_contexts is not None:
        return rows.num_contexts > 0
    return prompt_lens is not None and not rows.cross and bool((rows.cached < prompt_lens).any())
