"""Beam search. The beams share the prompt's pages, and a reorder copies no history.

python examples/beam_search.py "The three largest planets are" --beams 4
"""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from attnmux.integrations.transformers import PagedModel


def beam_search(paged: PagedModel, prompt: list[int], width: int, new_tokens: int) -> list[tuple[list[int], float]]:
    """The `width` likeliest continuations found, best first, with their log-probabilities. All have equal length."""
    ids = list(range(width))
    logits = paged.step({0: prompt})
    for beam in ids[1:]:
        paged.fork(0, beam)
    beams: list[list[int]] = [[]]
    scores = torch.zeros(1, device=logits.device)
    while True:
        scores, best = (scores[:, None] + logits.float().log_softmax(-1)).flatten().topk(width)
        choices = [divmod(index, logits.shape[1]) for index in best.tolist()]
        beams = [[*beams[parent], token] for parent, token in choices]
        if len(beams[0]) >= new_tokens:
            break
        paged.reorder(ids, [parent for parent, _ in choices])
        logits = paged.step({beam: beams[beam][-1:] for beam in ids})
    for beam in ids:
        paged.free(beam)
    return list(zip(beams, scores.tolist(), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prompt", nargs="?", default="The three largest planets are")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--backend", default="AUTO")
    parser.add_argument("--beams", type=int, default=4)
    parser.add_argument("--max-new-tokens", type=int, default=16)
    args = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype).to(device)
    with PagedModel(model, args.backend, max_tokens=8192) as paged:
        for tokens, score in beam_search(paged, tokenizer.encode(args.prompt), args.beams, args.max_new_tokens):
            print(f"{score:7.2f}  {args.prompt + tokenizer.decode(tokens)!r}")


if __name__ == "__main__":
    main()
