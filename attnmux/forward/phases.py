"""Parting a sparse layer's segments into those of prompts and those of decode tokens."""

import numpy as np

from attnmux.arrays import Bools
from attnmux.configs.layer import AttentionInputType
from attnmux.errors import InvalidInputError
from attnmux.forward.segments import Group
from attnmux.metadata.params import PlanParams
from attnmux.metadata.rows import Rows


def of_phase(groups: list[Group], rows: Rows, params: PlanParams) -> list[Group]:
    """Returns the parts of the groups that belong to `params.phase`, or all of them if it is None."""
    if params.phase is None:
        return groups
    wants_decode = params.phase == "decode"
    is_wanted = _decode_rows(rows, params) == wants_decode
    parts = []
    for group in groups:
        part = group.take(is_wanted[group.segments.row])
        if wants_decode and not params.batch_invariant:
            part = part._replace(causal=False)  # A decode token's keys end at its own.
        if part.segments.size:
            parts.append(part)
    return parts


def check_all_rows_decode(rows: Rows, params: PlanParams) -> None:
    """A graph of rows has only the decode phase, whose budget would hide keys from a prompt's last token."""
    in_prompt = np.flatnonzero(~_decode_rows(rows, params)[: rows.num_real])
    if len(in_prompt):
        raise InvalidInputError(
            f"prompt_lens shows that row {in_prompt[0]} is within its prompt, but a sparse layer decodes every row of "
            "this graph: run the step eagerly, or in a graph that is sized by max_num_tokens"
        )


def _decode_rows(rows: Rows, params: PlanParams) -> Bools:
    """A row of one token decodes, unless the step says that the token belongs to a prompt."""
    if params.input_type == AttentionInputType.context_only:
        return np.zeros(rows.count, bool)
    decodes: Bools = rows.q_lens == 1
    decodes[: rows.num_contexts or 0] = False
    if rows.given_prompt_lens is not None:
        decodes[: rows.num_real] &= rows.cached[: rows.num_real] >= rows.given_prompt_lens[: rows.num_real]
    return decodes
