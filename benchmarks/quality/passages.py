"""Passages of natural text with numbers hidden in them, and the questions that ask for those numbers."""

import random
from typing import Any, NamedTuple

# Each has a number that is asked for, so the others' numbers are its distractors.
ANIMALS = ["cat", "dog", "horse", "parrot", "goat", "hamster", "donkey", "turtle", "lizard", "pony", "duck", "sheep"]
_OPENING = "Secrets are hidden in the text below. Remember them.\n\n"
# After a bare space in place of the "#", SmolLM2 gets most first digits wrong even with dense attention.
_STATEMENT = " The number of the {} is #"
_CHARACTERS_PER_TOKEN = 8  # No prose comes near this.
_DEEPEST = 0.95  # The end of a context stays prose, which the continuation follows.


class Probe(NamedTuple):
    """Tokens that follow the context. The model is scored on predicting `answer`."""

    question: list[int]
    answer: list[int]


class Passage(NamedTuple):
    context: list[int]
    continuation: Probe  # the text's own next tokens
    keys: list[Probe]


def make_passage(tokenizer: Any, text: str, index: int, prose_length: int, scored_tokens: int) -> Passage:
    """Takes `prose_length` tokens from a seeded place in the text, and hides the keys at evenly spread depths."""

    def encode(words: str) -> list[int]:
        return tokenizer.encode(words, add_special_tokens=False, verbose=False)

    rng = random.Random(f"{prose_length} {index}")
    prose = encode(_excerpt(text, _CHARACTERS_PER_TOKEN * (prose_length + 1 + scored_tokens), rng))
    animals = rng.sample(ANIMALS, len(ANIMALS))
    numbers = rng.sample(range(1000, 10000), len(animals))
    full_stop = encode(".")[0]
    sentence_ends = [place + 1 for place in range(prose_length) if prose[place] == full_stop]

    context = encode(_OPENING)
    keys = []
    used = 0
    for slot, (animal, number) in enumerate(zip(animals, numbers, strict=True)):
        depth = (slot + rng.random()) / len(animals) * _DEEPEST
        end = min(sentence_ends, key=lambda place: abs(place - depth * prose_length))
        statement = _STATEMENT.format(animal)
        context += prose[used:end]
        context += encode(f"{statement}{number}.")
        keys.append(Probe(encode(f"\n\nAs the text said:{statement}"), encode(str(number))))
        used = end
    context += prose[used:prose_length]

    following = prose[prose_length : prose_length + 1 + scored_tokens]
    return Passage(context, Probe(following[:1], following[1:]), keys)


def _excerpt(text: str, size: int, rng: random.Random) -> str:
    """Returns `size` characters from the start of a random line."""
    starts = [place + 1 for place in range(len(text) - size) if text[place] == "\n"]
    if not starts:
        raise ValueError(f"the text is too short: a passage needs {size} characters after a line break")
    start = rng.choice(starts)
    return text[start : start + size]
