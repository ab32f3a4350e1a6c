"""Continuous batching with chunked prefill, prefix reuse and preemption.

python examples/generate.py "Why is the sky blue?"
python examples/generate.py --random-weights --backend FLASHINFER
"""

import argparse
import time
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, LlamaConfig

from attnmux import AttnmuxError, Mapping, OutOfPagesError
from attnmux.integrations.transformers import PagedModel

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ["What is the capital of France?", "Why is the sky blue?", "Write a haiku about the sea."]
STAR_QUERY_TOKENS = 32  # on STAR, the end of a prompt attends globally, and the rest in blocks


@dataclass
class Request:
    id: int
    pending: list[int]  # tokens that the model has yet to see
    output: list[int]


def start(paged: PagedModel, request: Request) -> None:
    """Brings a request into the cache, or raises OutOfPagesError."""
    if request.id in paged.cache:
        paged.swap_in(request.id)
    elif not paged.is_star:
        del request.pending[: paged.admit(request.id, request.pending)]
    elif context := request.pending[:-STAR_QUERY_TOKENS]:
        paged.ingest({request.id: context})
        del request.pending[: len(context)]


def schedule(running: list[Request], budget: int) -> dict[int, list[int]]:
    """The oldest requests go first. They are the ones that decode, so prompts fill what is left of the step."""
    batch = {}
    for request in running:
        if budget:
            batch[request.id] = request.pending[:budget]
            budget -= len(batch[request.id])
    return batch


def generate(
    paged: PagedModel, prompts: list[list[int]], max_new_tokens: int, stop: Collection[int] = (), budget: int = 8192
) -> list[list[int]]:
    """Greedy decoding, in steps of at most `budget` tokens."""
    requests = [Request(i, list(prompt), []) for i, prompt in enumerate(prompts)]
    waiting = deque(requests)
    running: list[Request] = []
    full = False
    while waiting or running:
        while waiting and not full and sum(len(request.pending) for request in running) < budget:
            try:
                start(paged, waiting[0])
                running.append(waiting.popleft())
            except OutOfPagesError:
                if not running:
                    raise
                full = True

        batch = schedule(running, budget)
        try:
            chosen = paged.step(batch).argmax(-1).tolist()
        except OutOfPagesError:  # nothing has changed: make room, and admit no more until a request ends
            if len(running) == 1:
                raise
            if running[-1].id in paged.cache:  # a short prompt on STAR gets there with its first step
                paged.swap_out(running[-1].id)
            waiting.appendleft(running.pop())
            full = True
            continue

        for request_id, token in zip(batch, chosen, strict=True):
            request = requests[request_id]
            del request.pending[: len(batch[request_id])]
            if request.pending:
                continue
            request.pending.append(token)
            request.output.append(token)
            if token in stop or len(request.output) >= max_new_tokens:
                paged.free(request_id)
                running.remove(request)
                full = False
    return [request.output for request in requests]


def load_model(name: str | None, random_weights: bool = False) -> Any:
    """On the GPU in bfloat16 if there is one. Random weights without a name have Llama-3.2-1B's shape."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    if not random_weights:
        return AutoModelForCausalLM.from_pretrained(name or DEFAULT_MODEL, dtype=dtype).to(device)
    llama_1b = LlamaConfig(
        vocab_size=128256,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=131072,
        tie_word_embeddings=True,
    )
    torch.manual_seed(0)
    with torch.device(device):
        config = AutoConfig.from_pretrained(name) if name else llama_1b
        return AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def tokenize(tokenizer: Any, question: str) -> list[int]:
    if tokenizer.chat_template is None:
        return tokenizer.encode(question)
    chat = [{"role": "user", "content": question}]
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("questions", nargs="*", default=QUESTIONS)
    parser.add_argument("--model", help=f"a hub name or a folder (default: {DEFAULT_MODEL})")
    parser.add_argument("--backend", default="AUTO")
    parser.add_argument("--random-weights", action="store_true", help="random weights and prompts, with no download")
    parser.add_argument("--max-new-tokens", type=int, default=48)
    parser.add_argument("--max-tokens", type=int, default=16384, help="the size of the KV cache")
    parser.add_argument("--chunk-size", type=int, default=2048, help="the most tokens in one step")
    parser.add_argument("--block-size", type=int, default=128, help="of STAR's blocks and anchor")
    parser.add_argument("--no-reuse", action="store_true", help="compute shared prefixes again")
    args = parser.parse_args()
    if min(args.max_new_tokens, args.chunk_size) < 1:
        parser.error("--max-new-tokens and --chunk-size must be at least 1")

    model = load_model(args.model, args.random_weights)
    if args.random_weights:
        prompts = [torch.randint(model.config.vocab_size, (length,)).tolist() for length in (500, 37, 300, 5)]
        labels = [f"{len(prompt)} random tokens" for prompt in prompts]
        stop = []
        show = str
    else:
        tokenizer = AutoTokenizer.from_pretrained(args.model or DEFAULT_MODEL)
        prompts = [tokenize(tokenizer, question) for question in args.questions]
        ends = model.generation_config.eos_token_id
        labels = args.questions
        stop = ends if isinstance(ends, list) else [ends]

        def show(tokens: list[int]) -> str:
            return tokenizer.decode(tokens, skip_special_tokens=True)

    mapping = Mapping(cp_config={"block_size": args.block_size}) if "STAR" in args.backend.upper() else None
    with PagedModel(model, args.backend, args.max_tokens, mapping, enable_block_reuse=not args.no_reuse) as paged:
        began = time.perf_counter()
        outputs = generate(paged, prompts, args.max_new_tokens, stop, args.chunk_size)
        seconds = time.perf_counter() - began
        mode = "eager" if paged.eager_reason else "CUDA graphs"
    for label, output in zip(labels, outputs, strict=True):
        print(f"> {label}\n{show(output)}\n")
    count = sum(map(len, outputs))
    print(f"backend {args.backend.upper()} on {model.device} ({mode}): {count} tokens in {seconds:.2f} s, ", end="")
    print(f"{count / seconds:.1f} tokens/s, start-up included")


if __name__ == "__main__":
    try:
        main()
    except AttnmuxError as error:
        raise SystemExit(f"error: {error}") from None
