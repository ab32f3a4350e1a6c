"""One routine that takes any decoder through packed prefill, chunks, decode, a fork, a swap and prefix reuse."""

from typing import NamedTuple

import torch

from attnmux.integrations.transformers import PagedModel
from tests.integrations.transformers.models import assert_logits, eager_logits, random_tokens

NEW_TOKENS = 12  # the most that any request brings after its prompt


class Prompt(NamedTuple):
    """Token ids, and the processor's other tensors if there is a picture."""

    tokens: list
    media: dict | None = None


TEXT_PROMPTS = (Prompt(random_tokens(37, 0)), Prompt(random_tokens(21, 1)), Prompt(random_tokens(7, 2)))


def text_logits(reference, tokens, media):
    return eager_logits(reference, tokens, **(media or {}))


class Requests:
    """Feeds each request its planned tokens, and compares every step with one pass over all of them."""

    def __init__(self, paged, planned, expected):
        self.paged = paged
        self.planned = planned
        self.expected = expected
        self.done = {}

    def admit(self, request, prompt):
        media = {} if prompt.media is None else {"media": prompt.media}
        self.done[request] = self.paged.admit(request, prompt.tokens, **media)
        return self.done[request]

    def fork(self, parent, child):
        self.paged.fork(parent, child)
        self.done[child] = self.done[parent]

    def step(self, counts, all_logits=False):
        tokens = {}
        expected = []
        for request, count in counts.items():
            start = self.done[request]
            tokens[request] = self.planned[request][start : start + count]
            first_kept = start if all_logits else start + count - 1
            expected.append(self.expected[request][first_kept : start + count])
            self.done[request] += count
        assert_logits(self.paged.step(tokens, all_logits=all_logits), torch.cat(expected))

    def decode(self, *requests):
        self.step(dict.fromkeys(requests, 1))


def check_life_cycle(model, reference=None, *, prompts=TEXT_PROMPTS, logits_of=text_logits, cut=3, **options):
    """Compares `model` on pages with Transformers' eager logits, and returns the `eager_reason`.

    Args:
        model: The model to attach.
        reference: Its float32 twin on the CPU, if it is not that itself.
        prompts: Three prompts. The first must be longer than a page.
        logits_of: Gives the logits of all tokens as `logits_of(reference, tokens, media)`. The tokens run past the
            prompt's.
        cut: Where the second prompt is cut into two chunks.
        **options: Keywords of `PagedModel`.
    """
    reference = model if reference is None else reference
    first, second, third = prompts
    prompt_of = {"first": first, "second": second, "third": third, "fork": first}
    planned = {}
    for seed, (request, prompt) in enumerate(prompt_of.items()):
        planned[request] = prompt.tokens + _harmless_tokens(prompt, seed)
    fork_point = len(first.tokens) + 2
    planned["fork"][:fork_point] = planned["first"][:fork_point]
    expected = {request: logits_of(reference, planned[request], prompt_of[request].media) for request in planned}
    planned["again"] = planned["first"]
    expected["again"] = expected["first"]

    page_size = 4 if model.device.type == "cpu" else 16
    options = {"max_tokens": 1024, "tokens_per_block": page_size, "enable_block_reuse": True, **options}
    with PagedModel(model, **options) as paged:
        requests = Requests(paged, planned, expected)
        for request in ("first", "second", "third"):
            assert requests.admit(request, prompt_of[request]) == 0
        requests.step({"first": len(first.tokens), "second": cut}, all_logits=True)
        # This step has a decode row, a chunk and a new prompt, in the slowest order.
        requests.step({"first": 1, "second": len(second.tokens) - cut, "third": len(third.tokens)})
        requests.decode("third", "first", "second")

        requests.fork("first", "fork")
        requests.decode("fork", "first")
        requests.step({"first": 2, "fork": 3})

        paged.swap_out("second")
        requests.decode("first", "third", "fork")
        num_reused = requests.admit("again", first)
        assert (num_reused > 0) == options["enable_block_reuse"]
        requests.step({"third": 1, "again": len(first.tokens) - num_reused})
        paged.swap_in("second")
        requests.decode("second", "again", "fork", "first", "third")

        paged.free("first")
        requests.decode("fork", "again", "second")
        paged.cache.check_integrity()
        return paged.eager_reason


def _harmless_tokens(prompt, seed):
    """Tokens to follow a prompt. After a picture they are none that the prompt repeats, as it does its placeholder."""
    candidates = random_tokens(8 * NEW_TOKENS, 50 + seed)
    if prompt.media is not None:
        candidates = [token for token in candidates if prompt.tokens.count(token) < 2]
    return candidates[:NEW_TOKENS]
