"""The rules of the cache's state machine for prompts that come together, or that have images."""

from itertools import combinations

from hypothesis.stateful import invariant, rule

from tests.kvcache.cache_model import LAYERS, PROMPTS, key_after, keys_of, seeds

IMAGE = range(3, 8)  # the positions of an image's tokens, which have the same ids whatever it shows
SPAN = (3, 9)  # It takes in one token after the image.


def with_media(tokens, image, bidirectional):
    """What each token's keys depend on besides the earlier ones: its id, its image, and all of its span."""
    inputs = [key_after(token, image) if t in IMAGE else token for t, token in enumerate(tokens)]
    if bidirectional:
        inputs[slice(*SPAN)] = [key_after(each, inputs[slice(*SPAN)]) for each in inputs[slice(*SPAN)]]
    return inputs


class PromptRules:
    num_caught_up = 0
    hits_past_media = 0

    @rule(rng=seeds)
    def serve_together(self, rng):
        """Three short-lived requests, of which those step that `catch_up` returns. Any may leave early."""
        namespace = f"together {self.count}"
        prompts = {self.admit_prompt(prompt, namespace): prompt for prompt in [PROMPTS[rng.integers(2)], *PROMPTS[:2]]}
        waiting = list(prompts)
        while waiting:
            if rng.random() < 0.2:
                self.interrupt_the_next_call(rng, 300)
            self.call(lambda: self.cache.catch_up(waiting))
            ready = self.cache.catch_up(waiting)
            assert ready and all(self.cache.num_tokens(name) == cached for name, cached in ready.items())
            for name in waiting:
                if self.cache.num_tokens(name) != len(self.requests[name].tokens):
                    self.start_from_hit(name, prompts[name], namespace)
                    self.num_caught_up += 1
            lens = [min(int(rng.integers(1, 13)), len(prompts[name]) - cached) for name, cached in ready.items()]
            if rng.random() < 0.1 or not self.advance(list(ready), lens, rng):
                waiting.remove(next(iter(ready)))
            waiting[:] = [name for name in waiting if self.cache.num_tokens(name) < len(prompts[name])]
        self.contents_are_the_models()
        self.tables_agree_again_only_at_joints()
        for name in prompts:
            self.drop(name)

    @rule(rng=seeds)
    def serve_media(self, rng):
        """A short-lived request with an image. Its steps may disagree with what it was admitted with."""
        way = self.rules[0]._replace(weights=self.way.weights)
        prompt = [0] * 8 + [int(rng.random() < 0.3)] + [0] * 5
        image = str(rng.choice(["cat", "cat", "dog"]))
        bidirectional = rng.random() < 0.6
        media = {"contents": [(IMAGE.start, IMAGE.stop, image)], "bidirectional_spans": [SPAN] * bidirectional}
        name = self.add(None)
        del self.requests[name]  # The other rules cannot continue it.
        self.call(lambda: self.cache.admit(name, prompt, namespace="media", **media))
        cached = self.cache.num_tokens(name)
        assert self.holds(name, keys_of("media", with_media(prompt, image, bidirectional), way)[:cached])
        assert not (bidirectional and SPAN[0] < cached < SPAN[1])
        self.hits_past_media += cached >= SPAN[1]

        if cached <= SPAN[0] and rng.random() < 0.3:
            bidirectional = not bidirectional
        keys = keys_of("media", with_media(prompt, image, bidirectional), way)
        for end in sorted({int(rng.choice([2, 3, 9, 11])), len(prompt)}):
            if end > cached:
                spans = [[SPAN] * (bidirectional and end >= SPAN[1])]
                if not self.run_step([name], [end - cached], keys[cached:end], way, spans):
                    break
                cached = end
        self.cache.free(name)

    @invariant()
    def tables_agree_again_only_at_joints(self):
        """The search for shared prefixes relies on this."""
        for names in combinations(self.ready(), 2):
            joints = self.cache.core.tables(self.cache.core.find(list(names)), 2).table(0).joints()
            for layer in range(LAYERS):
                first, second = self.cache.get_batch_cache_indices(names, layer)
                for i in range(1, min(len(first), len(second))):
                    if first[i] == second[i] and min(first[i], first[i - 1], second[i - 1]) >= 0:
                        assert first[i - 1] == second[i - 1] or i in joints
