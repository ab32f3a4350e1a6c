"""What the engines have in common: the layers' shape, their inputs, and the loop that is timed."""

import time
from abc import ABC, abstractmethod
from collections import deque
from dataclasses import dataclass

import torch

from benchmarks.serving.trace import MAX_STEP_TOKENS, Arrival, Step

DECODE_SIZES = (1, 2, 4, *range(8, 257, 8))  # the rows of the decode graphs, as in vLLM
_CHECK_EVERY = 16


@dataclass(frozen=True)
class Model:
    """The attention layers of Llama-3-8B. All of them get the same random projections."""

    layers: int = 32
    heads: int = 32
    kv_heads: int = 8
    head_dim: int = 128
    dtype: torch.dtype = torch.bfloat16
    device: torch.device = torch.device("cuda")  # noqa: RUF009 (A device is immutable.)

    def projections(self) -> torch.Tensor:
        """Fused queries, keys and values for the longest step."""
        width = (self.heads + 2 * self.kv_heads) * self.head_dim
        qkv = torch.randn(MAX_STEP_TOKENS, width, generator=torch.Generator().manual_seed(0))
        return qkv.to(self.device, self.dtype)


class Engine(ABC):
    """A block manager and the attention layers."""

    @abstractmethod
    def admit(self, arrival: Arrival) -> None:
        """Starts a request on the pages of its system prompt."""

    @abstractmethod
    def run(self, step: Step) -> torch.Tensor:
        """Runs the rows through all layers without waiting for them, and gives the last layer's `[tokens, ...]`."""

    @abstractmethod
    def fork(self, parent: int, child: int) -> None:
        """Starts another sample on its parent's pages."""

    @abstractmethod
    def free(self, request_id: int) -> None:
        """Gives a request's pages back."""

    def serve(self, step: Step) -> torch.Tensor:
        """Does all that the step asks for."""
        for arrival in step.arrivals:
            self.admit(arrival)
        output = self.run(step)
        for fork in step.forks:
            self.fork(fork.parent, fork.child)
        for request_id in step.finished:
            self.free(request_id)
        return output


@dataclass
class Result:
    seconds: float
    outputs: torch.Tensor  # a few tokens of every few steps


def time_trace(engine: Engine, trace: list[Step]) -> Result:
    """The wall clock of a trace. As with an engine's overlapped scheduler, the host may be one step ahead."""
    outputs = []
    in_flight: deque[torch.cuda.Event] = deque()
    torch.cuda.synchronize()
    start = time.perf_counter()
    for index, step in enumerate(trace):
        if len(in_flight) > 1:
            in_flight.popleft().synchronize()
        output = engine.serve(step)
        if index % _CHECK_EVERY == 0:
            outputs.append(output[:: len(output) // 32 + 1].flatten(1).clone())
        in_flight.append(torch.cuda.Event())
        in_flight[-1].record()
    torch.cuda.synchronize()
    return Result(time.perf_counter() - start, torch.cat(outputs))
