"""The arrivals, and the steps into which a scheduler packs them. Every engine is given the same steps."""

from collections import deque
from dataclasses import dataclass, field
from itertools import count

import numpy as np

from benchmarks.workloads import log_normal

MAX_ROWS = 256
MAX_STEP_TOKENS = 2048
MAX_LENGTH = 32768
PAGE_SIZE = 16
KINDS = {"chat": 0.7, "document": 0.1, "samples": 0.2}  # each kind's share of the arrivals

_SYSTEM_PROMPT_LENGTHS = (512, 1024, 1536, 2048)
_ARRIVALS_PER_STEP = 0.5
_MAX_NEW_TOKENS = 256
_VOCABULARY = 100_000


@dataclass(frozen=True)
class Arrival:
    """A request as it reaches the server."""

    id: int
    prompt: list[int]
    new_tokens: tuple[int, ...] = ()  # for each sample
    system_prompt: int | None = None  # the id of the request whose whole prompt begins this one
    cached: int = 0  # the length of that prompt


@dataclass(frozen=True)
class Fork:
    parent: int
    child: int


@dataclass
class Step:
    """An engine admits the arrivals, runs the rows, makes the forks and frees the finished, in that order."""

    arrivals: list[Arrival] = field(default_factory=list)
    ids: list[int] = field(default_factory=list)
    lens: list[int] = field(default_factory=list)
    num_prompts: int = 0  # These rows come first. The others decode.
    forks: list[Fork] = field(default_factory=list)
    finished: list[int] = field(default_factory=list)


class _Scheduler:
    """Continuous batching: every running request decodes, and chunks of prompts fill the rest of the step."""

    def __init__(self, rng: np.random.Generator) -> None:
        self.steps: list[Step] = []
        self._rng = rng
        self._ids = count()
        self._waiting: deque[Arrival] = deque()
        self._prompt_left: dict[int, int] = {}
        self._prefilling: list[Arrival] = []
        self._decode_left: dict[int, int] = {}
        self._system_prompts = [Arrival(next(self._ids), self._tokens(length)) for length in _SYSTEM_PROMPT_LENGTHS]
        self._waiting.extend(self._system_prompts)
        self._drain()

    def run(self, num_arrivals: int, kinds: dict[str, float]) -> None:
        """Requests arrive at random steps. The system prompts stay in the cache until the end."""
        while num_arrivals:
            arriving = min(self._rng.poisson(_ARRIVALS_PER_STEP), num_arrivals)
            num_arrivals -= arriving
            for kind in self._rng.choice(list(kinds), arriving, p=list(kinds.values())):
                self._waiting.append(self._draw(kind))
            self._step()
        self._drain()
        self.steps[-1].finished += [system.id for system in self._system_prompts]

    def _tokens(self, length: int) -> list[int]:
        return self._rng.integers(_VOCABULARY, size=length).tolist()

    def _text(self, median: int, most: int) -> list[int]:
        return self._tokens(int(log_normal(self._rng, 1, median, most, sigma=0.8)[0]))

    def _answers(self, samples: int) -> tuple[int, ...]:
        return tuple(log_normal(self._rng, samples, 80, _MAX_NEW_TOKENS, sigma=0.6).tolist())

    def _draw(self, kind: str) -> Arrival:
        request_id = next(self._ids)
        if kind == "document":
            return Arrival(request_id, self._text(8000, MAX_LENGTH - _MAX_NEW_TOKENS), self._answers(1))
        if kind == "samples":
            return Arrival(request_id, self._text(1000, 8192), self._answers(int(self._rng.integers(4, 9))))
        system = self._system_prompts[self._rng.integers(len(self._system_prompts))]
        prompt = system.prompt + self._text(100, 2048)
        return Arrival(request_id, prompt, self._answers(1), system.id, len(system.prompt))

    def _drain(self) -> None:
        while self._waiting or self._prefilling or self._decode_left:
            self._step()

    def _step(self) -> None:
        step = Step()
        decoding = list(self._decode_left)
        budget = MAX_STEP_TOKENS - len(decoding)
        self._admit(step, budget)
        for arrival in self._prefilling[:]:
            chunk = min(self._prompt_left[arrival.id], budget)
            if chunk:
                budget -= chunk
                self._prefill(step, arrival, chunk)
        step.num_prompts = len(step.ids)
        for request_id in decoding:
            self._decode(step, request_id)
        if step.ids:
            self.steps.append(step)

    def _admit(self, step: Step, budget: int) -> None:
        while self._waiting and sum(self._prompt_left.values()) < budget:
            samples = sum(len(arrival.new_tokens) for arrival in [*self._prefilling, self._waiting[0]])
            if len(self._decode_left) + samples > MAX_ROWS:
                return
            arrival = self._waiting.popleft()
            step.arrivals.append(arrival)
            self._prefilling.append(arrival)
            self._prompt_left[arrival.id] = len(arrival.prompt) - arrival.cached

    def _prefill(self, step: Step, arrival: Arrival, chunk: int) -> None:
        step.ids.append(arrival.id)
        step.lens.append(chunk)
        self._prompt_left[arrival.id] -= chunk
        if self._prompt_left[arrival.id]:
            return
        del self._prompt_left[arrival.id]
        self._prefilling.remove(arrival)
        for sample, new_tokens in enumerate(arrival.new_tokens):
            sample_id = arrival.id
            if sample:
                sample_id = next(self._ids)
                step.forks.append(Fork(arrival.id, sample_id))
            self._decode_left[sample_id] = new_tokens

    def _decode(self, step: Step, request_id: int) -> None:
        step.ids.append(request_id)
        step.lens.append(1)
        self._decode_left[request_id] -= 1
        if not self._decode_left[request_id]:
            del self._decode_left[request_id]
            step.finished.append(request_id)


def make_trace(num_arrivals: int, seed: int = 0, kinds: dict[str, float] = KINDS) -> list[Step]:
    """Chat on a few system prompts, long documents, and prompts with four to eight samples."""
    scheduler = _Scheduler(np.random.default_rng(seed))
    scheduler.run(num_arrivals, kinds)
    return scheduler.steps


def tokens_held(trace: list[Step]) -> int:
    """A size of the cache that is enough for the trace, even if its finished requests gave no page back."""
    num_requests = sum(len(step.finished) for step in trace)
    return sum(sum(step.lens) for step in trace) + 2 * PAGE_SIZE * num_requests
