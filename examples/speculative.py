"""Speculative decoding: guess some tokens, check them all in one step, and rewind the wrong ones.

The guesses come from the text itself, so no second model is needed. The output is that of greedy decoding,
except where drafts reach past the original length of a model with dynamic or LongRoPE scaling.

python examples/speculative.py --draft-tokens 4
"""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from attnmux.integrations.transformers import PagedModel

PROMPT = """def area(width, height):
    return width * height

def perimeter(width, height):
    return 2 * (width + height)

# The same two functions, with type hints:
"""


def guess(tokens: list[int], count: int) -> list[int]:
    """What followed the latest tokens when they last appeared. Always `count` long, so that one graph serves."""
    for size in (3, 2, 1):
        for end in range(len(tokens) - 1, size - 1, -1):
            if tokens[end - size : end] == tokens[-size:]:
                return (tokens[end:] * count)[:count]
    return tokens[-1:] * count


def speculate(paged: PagedModel, prompt: list[int], new_tokens: int, draft_tokens: int) -> tuple[list[int], int]:
    """The new tokens, and the number of steps that they took."""
    tokens = [*prompt, int(paged.step({0: prompt}).argmax())]
    steps = 1
    while len(tokens) < len(prompt) + new_tokens:
        draft = guess(tokens, draft_tokens)
        chosen = paged.step({0: [tokens[-1], *draft]}, all_logits=True).argmax(-1).tolist()
        accepted = next((i for i, token in enumerate(draft) if token != chosen[i]), len(draft))
        paged.rewind(0, len(draft) - accepted)
        tokens += chosen[: accepted + 1]
        steps += 1
    paged.free(0)
    return tokens[len(prompt) :][:new_tokens], steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prompt", nargs="?", default=PROMPT)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--backend", default="AUTO")
    parser.add_argument("--draft-tokens", type=int, default=4)
    parser.add_argument("--max-new-tokens", type=int, default=40)
    args = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype).to(device)
    with PagedModel(model, args.backend, max_tokens=8192, max_draft_tokens=args.draft_tokens) as paged:
        tokens, steps = speculate(paged, tokenizer.encode(args.prompt), args.max_new_tokens, args.draft_tokens)
    print(f"{args.prompt}{tokenizer.decode(tokens)}\n\n{len(tokens)} tokens in {steps} steps")


if __name__ == "__main__":
    main()
