"""Passages of natural text with numbers hidden in them, and the questions that ask for those numbers."""

import random
from typing import Any, NamedTuple

ASKED_KEYS = 8
_THINGS = (
    *("garden", "library", "bridge", "castle", "market", "forest", "kitchen", "station"),
    *("museum", "theatre", "factory", "school"),
)  # The keys of those that are not asked for are further distractors.
_OPENING = "Secret numbers are hidden in the text below. Remember them.\n\n"
_CHARACTERS_PER_TOKEN = 8  # No prose comes near this.


class Probe(NamedTuple):
    """Tokens that follow the context. The model is scored on predicting `answer`."""

    question: list[int]
    answer: list[int]


class Passage(NamedTuple):
    context: list[int]
    continuation: Probe  # the text's own next tokens
    keys: list[Probe]


def make_passage(tokenizer: Any, text: str, index: int, length: int, scored_tokens: int) -> Passage:
    """A context of exactly `length` tokens from a seeded place in the text. Its keys lie at evenly spread depths."""

    def encode(words: str) -> list[int]:
        return tokenizer.encode(words, add_special_tokens=False)

    rng = random.Random(index)
    size = _CHARACTERS_PER_TOKEN * (length + scored_tokens)
    start = text.index("\n\n", rng.randrange(len(text) - 2 * size)) + 2
    prose = encode(text[start : start + size])
    things = rng.sample(_THINGS, len(_THINGS))
    numbers = rng.sample(range(1000, 10000), len(things))
    needles = [encode(f" The secret number of the {t} is {n}.") for t, n in zip(things, numbers, strict=True)]

    context = encode(_OPENING)
    prose_length = length - len(context) - sum(map(len, needles))
    full_stop = encode(".")[0]
    sentence_ends = [place + 1 for place in range(prose_length) if prose[place] == full_stop]
    used = 0
    for slot, needle in enumerate(needles):
        depth = (slot + rng.random()) / len(needles) * 0.95  # The end stays prose, for the continuation's sake.
        end = min(sentence_ends, key=lambda place: abs(place - depth * prose_length))
        context += prose[used:end] + needle
        used = end
    context += prose[used:prose_length]

    keys = [
        Probe(encode(f"\n\nAs the text said: The secret number of the {things[slot]} is "), encode(str(numbers[slot])))
        for slot in sorted(rng.sample(range(len(things)), ASKED_KEYS))
    ]
    following = prose[prose_length : prose_length + 1 + scored_tokens]
    return Passage(context, Probe(following[:1], following[1:]), keys)
