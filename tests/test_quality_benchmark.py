"""The benchmark of loss and retrieval, on a tiny model: its ways of scoring agree where nothing is skipped."""

import re

import pytest
import torch

from benchmarks.quality import report
from benchmarks.quality.passages import ANIMALS, Probe, make_passage
from benchmarks.quality.scoring import Setting, score
from tests.integrations.transformers.models import eager_logits, greedy, tiny

TEXT = "The river runs past the mill. Clouds drift over the hills.\n\n" * 400
LENGTH = 200


class ByteTokenizer:
    def encode(self, text, **options):
        return list(text.encode())


def test_a_passage_has_its_prose_and_holds_every_key_that_is_asked_for():
    passage = make_passage(ByteTokenizer(), TEXT, 0, LENGTH, 6)
    prose = re.sub(r"^Secret.*\n\n| The number of the \w+ is #\d+\.", "", bytes(passage.context).decode())
    assert len(prose) == LENGTH
    assert prose + bytes(passage.continuation.question + passage.continuation.answer).decode() in TEXT
    assert len(passage.continuation.answer) == 6
    assert len(passage.keys) == len(ANIMALS)
    for key in passage.keys:
        assert bytes(key.question + key.answer).partition(b":")[2] + b"." in bytes(passage.context)


def test_a_short_text_is_refused():
    with pytest.raises(ValueError, match="too short"):
        make_passage(ByteTokenizer(), TEXT[:500], 0, LENGTH, 6)


def test_dense_and_a_budget_that_covers_the_row_give_transformers_scores(tmp_path):
    model = tiny("llama", vocab_size=256, max_position_embeddings=1024)
    passage = make_passage(ByteTokenizer(), TEXT, 0, LENGTH, 6)
    question = passage.keys[0].question
    right = greedy(model, passage.context + question, 3)
    passage = passage._replace(keys=[Probe(question, right), Probe(question, [*right[:2], right[2] ^ 1])])
    following = passage.continuation
    logits = eager_logits(model, passage.context + following.question + following.answer[:-1])[-6:]
    loss = float(torch.nn.functional.cross_entropy(logits, torch.tensor(following.answer)))

    settings = map(Setting.parse, ["dense", "decode_tokens=1024", "decode_tokens=128"])
    results = {setting: {0: score(model, passage, setting, tmp_path / "context")} for setting in settings}
    dense, covering, small = report.summarise(results).values()
    for summary in (dense, covering):
        assert summary.loss == pytest.approx(loss, abs=1e-4)
        assert (summary.retrieval, summary.decode_share) == (50, 1)
    assert small.decode_share == pytest.approx(128 / len(passage.context), abs=0.02)
    assert small.loss != pytest.approx(loss, abs=1e-4)
