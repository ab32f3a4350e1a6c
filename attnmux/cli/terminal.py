"""A table and a progress bar, without a dependency."""

import shutil
import sys
from collections.abc import Iterable, Sequence
from typing import Self

_BAR_WIDTH = 24
_ERASE_REST_OF_LINE = "\033[K"


def table(lines: Iterable[Sequence[object]]) -> str:
    """Aligns lines of cells, which all have the same number of them, in columns."""
    texts = [[str(cell) for cell in line] for line in lines]
    widths = [max(map(len, column)) for column in zip(*texts, strict=True)]
    aligned = []
    for line in texts:
        padded = [text.ljust(width) for text, width in zip(line, widths, strict=True)]
        aligned.append("  ".join(padded).rstrip())
    return "\n".join(aligned)


class Progress:
    """A context manager that shows on standard error how much of `total` is done.

    On a terminal it redraws one line. In a log, it writes a line for each tenth of the work.
    """

    def __init__(self, total: int) -> None:
        self._total = max(total, 1)
        self._on_terminal = sys.stderr.isatty()
        self._logged_tenths = -1

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self._on_terminal:
            self._redraw("")

    def show(self, done: int, label: str) -> None:
        """Says that `done` items have ended, and that `label` is in progress."""
        bar = "#" * (_BAR_WIDTH * done // self._total)
        line = f"[{bar.ljust(_BAR_WIDTH, '.')}] {done}/{self._total} {label}"
        if self._on_terminal:
            self._redraw(line[: shutil.get_terminal_size().columns - 1])
            return
        tenths = 10 * done // self._total
        if tenths > self._logged_tenths:
            self._logged_tenths = tenths
            print(line, file=sys.stderr, flush=True)

    def _redraw(self, line: str) -> None:
        print(f"\r{line}{_ERASE_REST_OF_LINE}", end="", file=sys.stderr, flush=True)
