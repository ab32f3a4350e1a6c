"""Continuous batching that keeps the GPU busy: the next step is prepared and queued while this one runs.

python examples/generate_ahead.py "Why is the sky blue?"

Sampled tokens go from one step to the next on the device. The host reads them one step late, so a request that has
just sampled a stop token takes one more step, whose result is thrown away.
"""

import argparse
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, field

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from attnmux.integrations.transformers import PagedModel, Sampled

QUESTIONS = ["What is the capital of France?", "Why is the sky blue?", "Write a haiku about the sea."]


@dataclass(eq=False)
class Request:
    id: int
    prompt: list[int]  # what the model has yet to see of it
    pages: int  # the most that it can need
    row: int = 0  # its row in the latest step
    num_sampled: int = 0  # This is ahead of `output`, which has only the tokens that the host has read.
    output: list[int] = field(default_factory=list)


class StepInFlight:
    """A step's sampled tokens on their way to the host. `requests` are those whose token counts, by their rows."""

    def __init__(self, tokens: torch.Tensor, requests: dict[int, Request]) -> None:
        self.tokens = tokens
        self._requests = requests
        self._on_host = tokens.to("cpu", non_blocking=True)
        self._copied = torch.cuda.current_stream().record_event() if tokens.is_cuda else None

    def read(self) -> list[tuple[Request, int]]:
        """Waits for this step alone. Calling `tolist` on the device's tensor would wait for the next one too."""
        if self._copied is not None:
            self._copied.synchronize()
        tokens = self._on_host.tolist()
        return [(request, tokens[row]) for row, request in self._requests.items()]


class Loop:
    """Greedy decoding, in steps of at most `budget` tokens. A request starts once there is room for all of it."""

    def __init__(self, paged: PagedModel, max_new_tokens: int, stop: Collection[int], budget: int) -> None:
        self._paged = paged
        self._max_new_tokens = max_new_tokens
        self._stop = stop
        self._budget = budget
        self._unreserved_pages = paged.cache.get_num_free_blocks()
        self._waiting: deque[Request] = deque()
        self._running: list[Request] = []

    def add(self, request_id: int, prompt: list[int]) -> Request:
        pages = (len(prompt) + self._max_new_tokens) // self._paged.cache.tokens_per_block + 1
        self._waiting.append(Request(request_id, list(prompt), pages))
        return self._waiting[-1]

    def run(self) -> None:
        previous = None
        while self._waiting or self._running:
            self._admit()
            current = self._launch(previous)
            if previous is not None:
                self._collect(previous)  # The GPU has `current` to work on meanwhile.
            self._retire()
            previous = current
        if previous is not None:
            self._collect(previous)

    def _admit(self) -> None:
        """Every running request has a token in the next step, so `Sampled` always refers to the step before."""
        tokens = sum(len(request.prompt) or 1 for request in self._running)
        while self._waiting and tokens < self._budget:
            if self._running and self._waiting[0].pages > self._unreserved_pages:
                return
            request = self._waiting.popleft()
            del request.prompt[: self._paged.admit(request.id, request.prompt)]
            self._unreserved_pages -= request.pages
            self._running.append(request)
            tokens += len(request.prompt)

    def _launch(self, previous: StepInFlight | None) -> StepInFlight:
        """Queues a step. Nothing here waits for the GPU."""
        batch: dict[int, list[int] | Sampled] = {}
        sampling = {}
        room = self._budget
        for row, request in enumerate(self._running):
            if request.prompt:
                chunk = batch[request.id] = request.prompt[:room]
                del request.prompt[:room]
                room -= len(chunk)
            else:
                batch[request.id] = Sampled(request.row)
                room -= 1
            request.row = row
            if not request.prompt:
                request.num_sampled += 1
                sampling[row] = request
        logits = self._paged.step(batch, sampled=None if previous is None else previous.tokens)
        return StepInFlight(logits.argmax(-1), sampling)

    def _collect(self, step: StepInFlight) -> None:
        for request, token in step.read():
            if not self._has_stopped(request):
                request.output.append(token)

    def _has_stopped(self, request: Request) -> bool:
        return bool(request.output) and request.output[-1] in self._stop

    def _retire(self) -> None:
        """Pages may be freed while a step still uses them, since whatever reuses them is queued behind it."""
        for request in self._running[:]:
            if request.num_sampled >= self._max_new_tokens or self._has_stopped(request):
                self._paged.free(request.id)
                self._unreserved_pages += request.pages
                self._running.remove(request)


def generate(
    paged: PagedModel, prompts: list[list[int]], max_new_tokens: int, stop: Collection[int] = (), budget: int = 2048
) -> list[list[int]]:
    """Each prompt's greedy continuation."""
    loop = Loop(paged, max_new_tokens, stop, budget)
    requests = [loop.add(request_id, prompt) for request_id, prompt in enumerate(prompts)]
    loop.run()
    return [request.output for request in requests]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("questions", nargs="*", default=QUESTIONS)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a chat model's name or folder")
    parser.add_argument("--max-new-tokens", type=int, default=48)
    args = parser.parse_args()
    if args.max_new_tokens < 1:
        parser.error("--max-new-tokens must be at least 1")

    device = "cuda" if torch.cuda.is_available() else "cpu"
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype).to(device)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    chats = [[{"role": "user", "content": question}] for question in args.questions]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    with PagedModel(model, max_tokens=16384, enable_block_reuse=True) as paged:
        outputs = generate(paged, prompts, args.max_new_tokens, stop=[tokenizer.eos_token_id])
    for question, output in zip(args.questions, outputs, strict=True):
        print(f"> {question}\n{tokenizer.decode(output, skip_special_tokens=True)}\n")


if __name__ == "__main__":
    main()
