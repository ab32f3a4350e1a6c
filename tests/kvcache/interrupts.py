"""Raising an exception at a chosen line of the cache's own code, as a signal handler could."""

import sys
from contextlib import contextmanager
from pathlib import Path

import attnmux.kvcache

FOLDER = str(Path(attnmux.kvcache.__file__).parent)


class Interrupt(BaseException):
    pass


@contextmanager
def interrupt_after(num_lines):
    def on_line(frame, event, argument):
        nonlocal num_lines
        if event == "line":
            num_lines -= 1
            if num_lines == -1:
                raise Interrupt
        return on_line

    def on_call(frame, event, argument):
        return on_line if frame.f_code.co_filename.startswith(FOLDER) else None

    earlier = sys.gettrace()
    sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(earlier)
