"""The kinds of attention that are compared, and one passage's scores under one of them."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

import attnmux
from attnmux.integrations.transformers import PagedModel
from benchmarks.quality.passages import Passage, Probe

_CONTEXT = 0  # the request that holds it; the probes are its forks
_ROOM_FOR_PROBES = 1024


class Setting(NamedTuple):
    """All None is dense attention."""

    star_block: int | None = None
    prefill_threshold: float | None = None
    decode_tokens: int | None = None

    @classmethod
    def parse(cls, text: str) -> "Setting":
        """Reads what `name` gives, such as "dense" or "prefill_threshold=0.1,decode_tokens=1024"."""
        if text == "dense":
            return cls()
        fields = dict(part.split("=") for part in text.split(","))
        return cls(**{key: float(value) if "." in value else int(value) for key, value in fields.items()})

    @property
    def name(self) -> str:
        return ",".join(f"{key}={value}" for key, value in self._asdict().items() if value is not None) or "dense"

    def attach(self, model: Any, max_tokens: int) -> PagedModel:
        options: dict[str, Any] = {}
        if self.star_block is not None:
            options |= {"backend": "STAR", "mapping": attnmux.Mapping(cp_config={"block_size": self.star_block})}
        if self.prefill_threshold is not None or self.decode_tokens is not None:
            options["sparse"] = attnmux.SparseParams(
                prefill_threshold=self.prefill_threshold, decode_tokens=self.decode_tokens
            )
        return PagedModel(model, max_tokens=max_tokens, **options)


class Scores(NamedTuple):
    loss: float  # the mean over the continuation's tokens, in nats
    found: list[bool]  # for each key, whether greedy decoding would give all its digits
    prefill_share: float  # of the keys that dense attention reads
    decode_share: float


def score(model: Any, passage: Passage, setting: Setting, saved_context: Path) -> Scores:
    """Settings that differ only in decode have the same `saved_context`, so its prefill runs once."""
    with setting.attach(model, len(passage.context) + _ROOM_FOR_PROBES) as paged:
        if saved_context.exists():
            with attnmux.open_states(saved_context) as saved:
                paged.cache.load(_CONTEXT, saved.states["context"])
                prefill_share = saved.notes["share"]
        else:
            prefill_share = _prefill(paged, passage.context, setting)
            states = {"context": paged.cache.export(_CONTEXT, lazy=True)}
            attnmux.save_states(saved_context, states, {"share": prefill_share})

        probes = [passage.continuation, *passage.keys]
        for request_id in range(1, 1 + len(probes)):
            paged.fork(_CONTEXT, request_id)
        if setting.decode_tokens is None:
            logits = _all_at_once(paged, probes)
            decode_share = 1.0
        else:
            logits = _token_by_token(paged, probes)
            decode_share = attnmux.keys_read(paged.cache).decode
    loss = torch.nn.functional.cross_entropy(logits[0].float().cpu(), torch.tensor(passage.continuation.answer))
    found = [each.argmax(-1).tolist() == key.answer for each, key in zip(logits[1:], passage.keys, strict=True)]
    return Scores(float(loss), found, prefill_share, decode_share)


def _prefill(paged: PagedModel, context: list[int], setting: Setting) -> float:
    """Gives the share of the keys that were read."""
    paged.ingest({_CONTEXT: context})
    if setting.prefill_threshold:
        return attnmux.keys_read(paged.cache).prefill
    if setting.star_block is None:
        return 1.0
    positions = np.arange(len(context))
    anchor = np.where(positions < setting.star_block, 0, setting.star_block)
    return float((anchor + positions % setting.star_block + 1).sum() / (positions + 1).sum())


def _all_at_once(paged: PagedModel, probes: list[Probe]) -> list[torch.Tensor]:
    """Each probe's logits for its answer. Rows this short see every key, as dense decode does."""
    rows = {request_id: probe.question + probe.answer[:-1] for request_id, probe in enumerate(probes, 1)}
    logits = paged.step(rows, all_logits=True).split(list(map(len, rows.values())))
    return [each[-len(probe.answer) :] for each, probe in zip(logits, probes, strict=True)]


def _token_by_token(paged: PagedModel, probes: list[Probe]) -> list[torch.Tensor]:
    """The same, with every token of an answer predicted by a decode step."""
    by_request = dict(enumerate(probes, 1))
    paged.step({request_id: probe.question[:-1] for request_id, probe in by_request.items() if probe.question[:-1]})
    fed = {request_id: probe.question[-1:] + probe.answer[:-1] for request_id, probe in by_request.items()}
    logits: dict[int, list[torch.Tensor]] = {request_id: [] for request_id in fed}
    for index in range(max(map(len, fed.values()))):
        rows = {request_id: [tokens[index]] for request_id, tokens in fed.items() if index < len(tokens)}
        for request_id, each in zip(rows, paged.step(rows), strict=True):
            logits[request_id].append(each)
    return [torch.stack(each) for each in logits.values()]
