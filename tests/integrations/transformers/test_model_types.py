"""A sample of the table of all model types is tried again, and the script that writes it notices faults."""

import re

import pytest
import transformers

from attnmux import UnsupportedError
from attnmux.integrations.transformers import PagedModel
from tests import model_table
from tests.model_table import MODEL_TYPES, Verdict, generated_part, try_type

# Some of these run and some are refused, for many different causes.
CHOSEN = ["bloom", "deepseek_v32", "doge", "exaone", "git", "got_ocr2", "marian", "minimax", "roberta", "rwkv", "zaya"]
SAMPLE = sorted({*MODEL_TYPES[::12], *CHOSEN}.intersection(MODEL_TYPES))


def is_the_pages_version():
    return f"Transformers {transformers.__version__} " in generated_part()


def stated_outcomes():
    """What the page's two tables say of each type."""
    tables = generated_part().split("|---|---|")[1:]
    return [
        {
            model_type: outcome
            for outcome, listed in re.findall(r"^\| (.*) \| (`.*`) \|$", table, re.MULTILINE)
            for model_type in re.findall(r"`(.*?)`", listed)
        }
        for table in tables
    ]


@pytest.mark.parametrize("model_type", SAMPLE)
def test_a_type_runs_or_is_refused_as_the_page_says(model_type):
    trial = try_type(model_type)
    assert [outcome for outcome in trial if outcome.verdict is Verdict.FAULT] == []
    if is_the_pages_version():
        paged, plain = stated_outcomes()
        assert str(trial.paged) == paged[model_type]
        assert str(trial.plain) == plain.get(model_type, "Runs")


def test_the_page_lists_as_many_types_as_it_counts():
    paged, _ = stated_outcomes()
    num_running = list(paged.values()).count("Runs")
    assert f"has {len(paged)} causal model types, and `PagedModel` runs {num_running} " in generated_part()
    if is_the_pages_version():
        assert sorted(paged) == MODEL_TYPES


def test_wrong_logits_are_a_fault(monkeypatch):
    step = PagedModel.step
    monkeypatch.setattr(PagedModel, "step", lambda *args, **kwargs: step(*args, **kwargs) + 2e-4)
    assert try_type("llama").paged.verdict is Verdict.FAULT


@pytest.mark.parametrize("error", [UnsupportedError("'Mask' object is not subscriptable"), TypeError("no")])
def test_a_refusal_without_a_cause_is_a_fault(error, monkeypatch):
    def refuse(*args, **kwargs):
        raise error

    monkeypatch.setattr(model_table, "PagedModel", refuse)
    assert try_type("llama").paged.verdict is Verdict.FAULT
