"""Hides a five-digit pass key at many depths, and asks for it: densely, under Star, and in blocks with no anchor.

python -m benchmarks.passkey [--context 1024] [--depths 20] [--output FILE]
"""

import argparse
import json
import random
from pathlib import Path
from typing import Any

from tqdm import tqdm
from transformers import AutoTokenizer

from attnmux import Mapping
from attnmux.integrations.transformers import PagedModel
from examples.generate import DEFAULT_MODEL, load_model
from examples.long_context import split_prompt

OPENING = "A pass key is hidden in the text below. Find it and remember it.\n\n"
FILLER = [
    "The river runs past the old mill.",
    "Clouds drift over the hills.",
    "A farmer walks along the road.",
    "The bread is still warm.",
    "Birds gather on the roof.",
    "Evening comes slowly in summer.",
]


def make_case(tokenizer: Any, length: int, depth: float, rng: random.Random) -> tuple[list[int], list[int], str]:
    """A context of exactly `length` tokens, the query, and the key."""
    key = str(rng.randrange(10000, 100000))
    opening, query = split_prompt(tokenizer, OPENING, "What is the pass key?")
    needle = tokenizer.encode(f" The pass key is {key}. Remember it: {key} is the pass key.", add_special_tokens=False)
    room, sentences = length - len(opening) - len(needle), list[list[int]]()
    while sum(map(len, sentences)) < room:
        sentences.append(tokenizer.encode(" " + rng.choice(FILLER), add_special_tokens=False))
    sentences.insert(round(depth * (len(sentences) - 1)), needle)
    context = [*opening, *(token for sentence in sentences for token in sentence)][:length]
    return context, query + tokenizer.encode("The pass key is", add_special_tokens=False), key


def finds_key(paged: PagedModel, tokenizer: Any, context: list[int], query: list[int], key: str) -> bool:
    """Whether greedy decoding would continue with the key. One step checks all its tokens."""
    expected = tokenizer.encode(f" {key}", add_special_tokens=False)
    paged.ingest({0: context})
    logits = paged.step({0: query + expected[:-1]}, all_logits=True)
    paged.free(0)
    return logits[-len(expected) :].argmax(-1).tolist() == expected


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--context", type=int, default=1024, help="tokens")
    parser.add_argument("--block-size", type=int, default=256)
    parser.add_argument("--depths", type=int, default=20)
    parser.add_argument("--output", type=Path, default=Path("results/passkey.json"))
    args = parser.parse_args()

    tokenizer, model, rng = AutoTokenizer.from_pretrained(args.model), load_model(args.model), random.Random(0)
    depths = [i / max(args.depths - 1, 1) for i in range(args.depths)]
    cases = [make_case(tokenizer, args.context, depth, rng) for depth in depths]
    found = {}
    for name, anchor in {"dense": None, "star": args.block_size, "no anchor": 0}.items():
        mapping = (
            None if anchor is None else Mapping(cp_config={"block_size": args.block_size, "cp_anchor_size": anchor})
        )
        with PagedModel(model, "AUTO" if anchor is None else "STAR", args.context + 256, mapping) as paged:
            found[name] = [finds_key(paged, tokenizer, *case) for case in tqdm(cases, desc=name)]

    accuracy = {name: round(100 * sum(hits) / len(hits), 1) for name, hits in found.items()}
    settings = {
        "model": args.model,
        "context": args.context,
        "block_size": args.block_size,
        "device": str(model.device),
    }
    args.output.parent.mkdir(parents=True, exist_ok=True)
    args.output.write_text(json.dumps({**settings, "depths": depths, "found": found, "percent": accuracy}) + "\n")
    print("| Attention | Found | Percent | By depth, first to last |\n|---|---|---|---|")
    for name, hits in found.items():
        marks = "".join("+" if hit else "-" for hit in hits)
        print(f"| {name} | {sum(hits)} of {len(hits)} | {accuracy[name]:.0f} | `{marks}` |")


if __name__ == "__main__":
    main()
