"""Evidence from the device that a hand-captured CUDA graph was replayed.

A replay runs no Python, so the host cannot tell whether a step replayed its graph, or which of several. Therefore each
layer call that is captured also captures a tiny op, which sets that call's stamp. A step clears the stamps first and
copies them to the host when it commits. It does not wait for the copy: the cache reads it when it needs the answer.
"""

from typing import TypeAlias

import torch

from attnmux.device import allocate, is_capturing
from attnmux.kvcache.provenance import Rule

Write: TypeAlias = tuple[int, Rule, int, int]  # It has the fields of a `LayerWrite`, but is quicker to build.
Pass: TypeAlias = dict[int, Write]  # The calls of one captured pass through the model, by the index of their stamp.

_STAMPS_PER_LAYER = 16  # So many kinds of call can be captured for each layer. After that, nothing is published.


class StampProof:
    """Whether a step's stamps are the expected ones. It is a `kvcache.provenance.Proof`."""

    def __init__(self, stamps: torch.Tensor, required: set[int], allowed: set[int]) -> None:
        self._required = required
        self._allowed = allowed
        self._on_host = torch.empty(len(stamps), dtype=stamps.dtype, device="cpu", pin_memory=stamps.is_cuda)
        self._on_host.copy_(stamps, non_blocking=True)
        self._copied: torch.cuda.Event | None = None
        if stamps.is_cuda:
            self._copied = torch.cuda.current_stream(stamps.device).record_event()

    def ready(self) -> bool:
        """Whether the stamps have reached the host."""
        return self._copied is None or self._copied.query()

    def result(self) -> bool:
        """Whether every required call ran, and none that is not allowed. It waits for the stamps."""
        if self._copied is not None:
            self._copied.synchronize()
        stamped = set(self._on_host.numpy().nonzero()[0].tolist())
        return self._required <= stamped <= self._allowed


class Stamps:
    """The layer calls that were captured on one metadata object, each with a stamp on the device."""

    def __init__(self, num_layers: int, device: torch.device) -> None:
        self._device = device
        # A tensor that was made during capture would belong to the graph, and every replay would zero it.
        self._stamps = allocate(num_layers * _STAMPS_PER_LAYER, torch.int32, device)
        self._index: dict[Write, int] = {}
        self._passes: list[Pass] = []  # A draft graph and a full one make two.

    @property
    def has_captures(self) -> bool:
        """Whether any layer call has been captured."""
        return bool(self._passes)

    def record_if_capturing(self, write: Write) -> bool:
        """If a graph is being captured, makes it stamp this call and returns True."""
        if not is_capturing(self._device):
            return False
        index = self._index.setdefault(write, len(self._index))
        self._stamps[index : index + 1].fill_(1)  # Past the last stamp, this slice is empty.
        if not self._passes or _starts_a_pass(write, self._passes[-1]):
            self._passes.append({})
        self._passes[-1][index] = write
        return True

    def clear(self) -> None:
        """Wipes the stamps of earlier replays, before a step."""
        if self._index:
            self._stamps.zero_()

    def forget_captures(self) -> None:
        """Notes that the graphs captured so far will not be replayed again."""
        self.clear()
        self._passes = []
        self._index = {}

    def fullest_passes(self) -> list[Pass]:
        """The passes with the most calls, the latest first. Only a pass through every layer can publish a page."""
        most = max(map(len, self._passes))
        return [each for each in reversed(self._passes) if len(each) == most]

    def testify(self, eager: list[Write]) -> tuple[list[Write], StampProof | None]:
        """Returns the writes to report for a step, and the proof that the report is true if it needs one.

        The report must be made before the stamps are known. So it names the `eager` calls, and for the other layers
        supposes that the fullest graph was replayed. If that is wrong, the proof fails and nothing is published.
        """
        if len(self._index) > len(self._stamps):
            return [], None
        allowed = {self._index[write] for write in eager if write in self._index}
        if len(allowed) == len(self._index):
            return eager, None  # A replay could only have repeated what the host saw.
        eager_layers = {layer_idx for layer_idx, _, _, _ in eager}
        writes = list(eager)
        required = set()
        for index, write in self.fullest_passes()[0].items():
            layer_idx, _, _, _ = write
            if layer_idx not in eager_layers:
                writes.append(write)
                required.add(index)
        return writes, StampProof(self._stamps[: len(self._index)], required, allowed | required)


def _starts_a_pass(write: Write, last_pass: Pass) -> bool:
    """A pass goes up through the layers. It may call one layer twice only for different rows, as MLA does."""
    layer_idx, _, *row_range = write
    last_layer_idx, _, *last_row_range = next(reversed(last_pass.values()))
    return layer_idx < last_layer_idx or (layer_idx == last_layer_idx and row_range == last_row_range)
