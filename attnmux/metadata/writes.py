"""The record of which layers wrote which rows of a step. The prefix cache publishes a page only on this evidence."""

from collections.abc import Collection, Iterable

from attnmux.kvcache.provenance import Rule
from attnmux.kvcache.views import ReusedPrefix
from attnmux.metadata.stamps import Stamps, Write


class WriteLog:
    """The cache writes of a metadata object's current step. A `prepare()` inside the step adds to the same log.

    Attributes:
        serial: The number of the current step.
        stamps: The witness of the writes that a graph has captured. It is None if nothing can be published, and under
            `DecodeGraphs` and `StepGraphs`, which report their replays themselves.
        graph_rows: The most rows, under a graph that takes any batch. A captured call covers however many come.
        index_serials: By layer, the number of the last step in which `select_keys` stored its indexer's keys.
    """

    def __init__(self) -> None:
        self.serial = 0
        self.stamps: Stamps | None = None
        self.graph_rows: int | None = None
        self.index_serials: dict[int, int] = {}
        self._writes: dict[tuple[int, int, int, int], Write] = {}

    def start_step(self) -> None:
        """Forgets the writes so far, and takes the next serial number."""
        self.serial += 1
        self._writes = {}

    def note_write(self, layer_idx: int, rule: Rule, first_row: int, last_row: int) -> None:
        """Notes that a layer has issued its cache write for rows `[first_row, last_row)` under this rule."""
        last_row = self.graph_rows or last_row
        write = (layer_idx, rule, first_row, last_row)
        if self.stamps is not None and self.stamps.record_if_capturing(write):
            return  # A captured write has not happened, and perhaps never will.
        # Every forward comes here, and hashing a rule is slow, so rules are told apart by identity.
        self._writes[layer_idx, id(rule), first_row, last_row] = write

    def writes(self) -> list[Write]:
        """The writes that the host has seen in this step."""
        return list(self._writes.values())


def check_reads(prefixes: Iterable[ReusedPrefix], writes: Collection[Write]) -> None:
    """Does for a graph's replay what each forward does for itself: checks that it may read the reused prefixes."""
    for prefix in prefixes:
        for layer_idx, rule, first_row, last_row in writes:
            if first_row <= prefix.row < last_row:
                prefix.check(layer_idx, rule)
