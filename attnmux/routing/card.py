"""What the cost model knows about a GPU."""

from functools import cache
from typing import NamedTuple

import torch


class Card(NamedTuple):
    """A GPU. The defaults are an H100's.

    Attributes:
        processors: The number of streaming multiprocessors.
        bytes_per_us: The memory bandwidth that a kernel can sustain.
        slowness: The time of one processor's arithmetic, relative to an H100's.
        hopper: Whether the compute capability is 9.x.
        launch_us: The time that any launch takes.
    """

    processors: int = 132
    bytes_per_us: float = 3.0e6
    slowness: float = 1.0
    hopper: bool = True
    launch_us: float = 2.0


@cache
def card_of(device: torch.device) -> Card:
    """Describes a device. A CPU passes for an H100, so that routes can be tested on one."""
    if device.type != "cuda":
        return Card()
    gpu = torch.cuda.get_device_properties(device)
    # The clock is in kHz and the width in bits, and the memory moves data twice per clock.
    peak_bytes_per_us = gpu.memory_clock_rate * gpu.memory_bus_width / 4e3
    return Card(
        processors=gpu.multi_processor_count,
        bytes_per_us=0.9 * peak_bytes_per_us or Card().bytes_per_us,
        slowness=1.0 if gpu.major in (9, 10) else 2.0,
        hopper=gpu.major == 9,
    )
