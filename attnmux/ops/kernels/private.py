"""Every use of Triton's private names: launching a compiled kernel directly, without the search for its variant."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import TypeAlias

import triton.compiler

from attnmux.private_torch import current_raw_stream

Grid: TypeAlias = tuple[int, int, int]
Launch: TypeAlias = Callable[[Grid, Sequence[int]], None]  # takes the tensors' addresses, all multiples of 16


def bind(compiled: "triton.compiler.CompiledKernel", device_index: int, scalars: tuple[object, ...]) -> Launch:
    """Returns a function that launches a compiled kernel on the current stream.

    Args:
        compiled: What a launch through Triton has returned.
        device_index: The GPU that it was loaded on.
        scalars: All the arguments after the tensors, the constants included.
    """
    run = compiled.run
    handles = (compiled.function, compiled.packed_metadata, None, None, None)  # The last three are for profilers.

    def launch(grid: Grid, pointers: Sequence[int]) -> None:
        run(*grid, current_raw_stream(device_index), *handles, *pointers, *scalars)

    return launch


def missing_names() -> list[str]:
    """Returns what `bind` needs and this Triton lacks. It lets Triton launch a stand-in, and compares the call."""
    calls: list[tuple[object, ...]] = []
    stand_in = SimpleNamespace(
        run=lambda *arguments: calls.append(arguments),
        function="function",
        packed_metadata="metadata",
        launch_metadata=lambda *arguments: None,
        _init_handles=lambda: None,
    )
    triton.compiler.CompiledKernel.__getitem__(stand_in, (1, 2, 3))("argument", stream="stream")
    match calls:
        case [(1, 2, 3, "stream", "function", "metadata", None, _, _, "argument")]:
            return []
        case _:
            return ["the arguments of CompiledKernel.run"]
