"""A table and a progress bar, without a dependency."""

import shutil
import sys
from collections.abc import Iterable, Sequence
from typing import Self

_BAR = 24


def table(rows: Iterable[Sequence[object]]) -> str:
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


class Progress:
    """Redraws one line on a terminal. In a log, it writes a line for each tenth of the work."""

    def __init__(self, total: int) -> None:
        self._total, self._tenth, self._redraws = max(total, 1), -1, sys.stderr.isatty()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self._redraws:
            print("\r\033[K", end="", file=sys.stderr, flush=True)

    def show(self, done: int, label: str) -> None:
        line = f"[{'#' * (_BAR * done // self._total):.<{_BAR}}] {done}/{self._total} {label}"
        if self._redraws:
            print(f"\r{line[: shutil.get_terminal_size().columns - 1]}\033[K", end="", file=sys.stderr, flush=True)
        elif (tenth := 10 * done // self._total) > self._tenth:
            self._tenth = tenth
            print(line, file=sys.stderr, flush=True)
