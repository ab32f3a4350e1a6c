"""The layers' rules in a form that outlives a process, and the check that a loaded request continues under them."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import lru_cache

from attnmux.configs.base import Config, PositiveSize, Size
from attnmux.errors import InvalidInputError
from attnmux.kvcache.provenance import Provenance, Rule, SpelledDetails
from attnmux.parallel.mapping import StarConfig

_VISIBILITY = frozenset(["attention_mask", "attention_window_size", "attention_chunk_size", "sink_token_length"])
# A layer has these details as attributes, whereas it may get the others anew with each call.
_OF_THE_LAYER = frozenset(["k_scale", "v_scale", "pos_embd_params", "softmax_scale", "logits_soft_cap"])


class LayerRule(Config):
    """A `Rule` whose details are spelled out. Star's sizes are left to the cache's mapping.

    Args:
        varied: The names of what is unknown, because the layer has run in several ways in the cache.
    """

    mask: str
    window: PositiveSize | None
    chunk: PositiveSize | None
    sink_tokens: Size
    details: dict[str, str]
    varied: tuple[str, ...] = ()

    def as_rule(self, star: StarConfig | None) -> Rule:
        """The rule as a provenance has it."""
        details = SpelledDetails(sorted(self.details.items()))
        return Rule(
            mask=self.mask,
            window=self.window,
            chunk=self.chunk,
            sink_tokens=self.sink_tokens,
            star=star,
            details=details,
        )

    def differences(self, rule: Rule) -> dict[str, str]:
        """Words each way in which a rule is known to differ from this one, by the name of what differs."""
        saved = _facts(self, self.details)
        given = _facts(rule, dict(rule.spelled_details))
        if saved == given:
            return {}
        names = (saved.keys() | given.keys()) - set(self.varied)
        if rule.mask == "custom":
            names -= _VISIBILITY
        return {
            name: f"{name} was {saved.get(name, 'the default')}, but here it is {given.get(name, 'the default')}"
            for name in sorted(names)
            if saved.get(name) != given.get(name)
        }

    def conflicts(self, rule: Rule, length: int) -> list[str]:
        """Words the differences that can have changed the keys of a request's first `length` tokens."""
        found = self.differences(rule)
        # A cache drops a window or a chunk that covers its max_seq_len, so two caches may name one layer's differently.
        if _hides_nothing(self.window, length) and _hides_nothing(rule.window, length):
            found.pop("attention_window_size", None)
            found.pop("sink_token_length", None)
        if _hides_nothing(self.chunk, length) and _hides_nothing(rule.chunk, length):
            found.pop("attention_chunk_size", None)
        return list(found.values())

    def check_layer(self, layer_idx: int, rules: Collection[Rule]) -> None:
        """Raises InvalidInputError if there are layers at this index, and each was built otherwise."""
        problems = []
        for rule in rules:
            found = [problem for name, problem in self.differences(rule).items() if name in _OF_THE_LAYER]
            if not found:
                return
            problems = found
        if problems:
            raise InvalidInputError(f"this state comes from another layer {layer_idx}: its {problems[0]}")


def rules_of_layers(layers: object) -> dict[int, set[Rule]]:
    """By index, what some attention layers were built with. It is as much of their rules as `check_layer` compares."""
    if not isinstance(layers, Iterable):
        raise InvalidInputError(f"layers must be a list of attention layers, got {layers!r:.80}")
    rules = defaultdict(set)
    for layer in layers:
        if not all(hasattr(layer, name) for name in ("layer_idx", *_OF_THE_LAYER)):
            raise InvalidInputError(f"layers must hold attnmux's attention layers, got a {type(layer).__name__}")
        details = tuple((name, getattr(layer, name)) for name in _OF_THE_LAYER)
        rules[layer.layer_idx].add(Rule(details=details))
    return rules


@lru_cache(maxsize=256)
def common_rule(rules: frozenset[Rule]) -> LayerRule:
    """What these rules of one layer have in common."""
    # A tree's mask stands in for whatever the layer sees otherwise, so it tells that only if no other rule does.
    rule = min(rules, key=lambda each: each.mask == "custom")
    first = LayerRule(rule.mask, rule.window, rule.chunk, rule.sink_tokens, dict(rule.spelled_details))
    varied = {name for other in rules for name in first.differences(other)}
    if rule.mask == "custom":
        varied |= _VISIBILITY
    return first.model_copy(update={"varied": tuple(sorted(varied))})


def _hides_nothing(window_or_chunk: int | None, length: int) -> bool:
    return window_or_chunk is None or length <= window_or_chunk


def _facts(rule: Rule | LayerRule, details: dict[str, str]) -> dict[str, object]:
    """Everything about a rule that is compared, under the names that a user knows."""
    return {
        **details,
        "attention_mask": str(rule.mask),
        "attention_window_size": rule.window,
        "attention_chunk_size": rule.chunk,
        "sink_token_length": rule.sink_tokens,
    }


@dataclass(frozen=True, eq=False)
class LoadedProvenance(Provenance):
    """What a loaded request's description says of its tokens. That may be less than the prefix cache needs."""

    saved: dict[int, LayerRule]

    def check_any(self, row: int, length: int, layer_idx: int, rules: Collection[Rule]) -> None:
        """Like `check`, for a layer that has followed one of these rules. It raises only if none of them suits."""
        saved = self.saved.get(layer_idx)
        if saved is not None and all(saved.conflicts(rule, length) for rule in rules):
            for rule in rules:
                self.check(row, length, layer_idx, rule)

    def check(self, row: int, length: int, layer_idx: int, rule: Rule) -> None:
        """Raises InvalidInputError if a layer with this rule is known not to have computed so many leading keys."""
        if layer_idx not in self.saved:
            return
        problems = self.saved[layer_idx].conflicts(rule, length)
        if problems:
            raise InvalidInputError(
                f"row {row} was loaded from a state that another rule computed: in layer {layer_idx}, {problems[0]}"
            )
