"""Tries every causal model type of the installed Transformers at a tiny size, and writes the page's tables.

    python -m tests.model_table             # tries all types, and rewrites the tables in docs/transformers.md
    python -m tests.model_table gpt2 mamba  # only prints what happens to these

It fails if a model gives wrong logits, raises anything but UnsupportedError, or is refused without a real cause.
"""

import argparse
import re
import sys
import warnings
from collections import defaultdict
from contextlib import contextmanager
from enum import Enum
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest.mock import Mock

import torch
import transformers
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from attnmux import UnsupportedError
from attnmux.integrations.transformers import PagedModel
from tests.integrations.transformers.life_cycle import check_life_cycle
from tests.integrations.transformers.models import assert_logits, eager_logits, random_tokens
from tests.integrations.transformers.shrink import tiny_model

PAGE = Path(__file__).parent.parent / "docs" / "transformers.md"
START = "<!-- `python -m tests.model_table` writes the text from here -->"
END = "<!-- to here. -->"
MODEL_TYPES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
# A refusal that quotes one of Python's own errors tells what broke, and not why.
PYTHON_ERROR = re.compile(r"[a-z]Error\b|object (is not|has no)")


class Verdict(Enum):
    RUNS = "Runs"
    UNUSED = "Has no effect"
    REFUSED = "Refused"
    UNTRIED = "Not tried"
    FAULT = "FAULT"


class Outcome(NamedTuple):
    verdict: Verdict
    reason: str = ""

    def __str__(self):
        return f"{self.verdict.value}: {self.reason}" if self.reason else self.verdict.value


class Trial(NamedTuple):
    """What happened to one model type on each of the two ways in."""

    paged: Outcome
    plain: Outcome


def try_type(model_type):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            model = tiny_model(model_type)
        except Exception as error:
            untried = Outcome(Verdict.UNTRIED, _why_not_built(error))
            return Trial(untried, untried)
        paged = _judge(_check_paged, model)
        if not _takes_token_ids(model):
            return Trial(paged, plain=Outcome(Verdict.UNTRIED, "it does not run on token ids alone"))
        return Trial(paged, plain=_judge(partial(_check_plain, model_type), model))


def _why_not_built(error):
    if isinstance(error, ImportError):
        return "it needs a package that is not installed"
    return "the script cannot shrink its configuration"


def _takes_token_ids(model):
    try:
        eager_logits(model, random_tokens(7))
    except (ValueError, RuntimeError):
        return False
    return True


def _judge(check, model):
    try:
        return check(model)
    except UnsupportedError as refusal:
        reason = _without_names(str(refusal), model)
        return Outcome(Verdict.FAULT if PYTHON_ERROR.search(reason) else Verdict.REFUSED, reason)
    except AssertionError:
        return Outcome(Verdict.FAULT, "it differs from Transformers' eager attention")
    except Exception as error:
        return Outcome(Verdict.FAULT, f"{error!r:.200}")


def _without_names(refusal, model):
    """The reason alone, so that the models that have one cause share a row."""
    reason = re.sub(r"^\S+ cannot run \S+: ", "", refusal)
    for module in model.modules():
        reason = re.sub(rf"^{type(module).__name__}\b", "a layer", reason)
    return reason


def _check_paged(model):
    try:
        PagedModel(model, max_tokens=64, enable_block_reuse=True).detach()
    except UnsupportedError as refusal:
        if "enable_block_reuse" not in str(refusal):
            raise
        check_life_cycle(model, enable_block_reuse=False)
    else:
        check_life_cycle(model)
    return Outcome(Verdict.RUNS)


@torch.no_grad()
def _check_plain(model_type, model):
    """Compares a batch in which one row is padded on the left."""
    ids = torch.tensor([random_tokens(24, 0), [0] * 5 + random_tokens(19, 1)])
    is_real = ids != 0

    def logits_of(each):
        return each(ids, attention_mask=is_real.long(), use_cache=False).logits[is_real]

    try:
        twin = tiny_model(model_type, attn_implementation="attnmux")
    except KeyError:
        return Outcome(Verdict.REFUSED, "Transformers looks the name up in a table of the model's own")
    with _spying_on_attention() as attention:
        actual = logits_of(twin)
    try:
        assert_logits(actual, logits_of(model))
    except AssertionError:
        # A padding token sees no key. Eager attention gives it a mean, and SDPA gives 0 as we do. A few models let
        # that reach real tokens.
        assert_logits(actual, logits_of(tiny_model(model_type, attn_implementation="sdpa")))
    if not attention.called:
        return Outcome(Verdict.UNUSED, "the model calls no attention function")
    return Outcome(Verdict.RUNS)


@contextmanager
def _spying_on_attention():
    spy = Mock(wraps=ALL_ATTENTION_FUNCTIONS["attnmux"])
    ALL_ATTENTION_FUNCTIONS["attnmux"] = spy  # This hides the registered function until it is deleted.
    try:
        yield spy
    finally:
        del ALL_ATTENTION_FUNCTIONS["attnmux"]


def render(trials):
    """The generated part of the page."""
    paged = {model_type: trial.paged for model_type, trial in trials.items()}
    plain = {model_type: trial.plain for model_type, trial in trials.items()}
    plain_exceptions = {name: outcome for name, outcome in plain.items() if outcome.verdict is not Verdict.RUNS}
    paragraphs = [
        f"Transformers {transformers.__version__} has {len(trials)} causal model types, "
        f"and `PagedModel` runs {_count_running(paged)} of them.",
        _table("`PagedModel`", paged),
        f'`attn_implementation="attnmux"` runs {_count_running(plain)}, which are all but these.',
        _table('`attn_implementation="attnmux"`', plain_exceptions),
    ]
    return "\n\n".join(paragraphs)


def _count_running(outcomes):
    return sum(outcome.verdict is Verdict.RUNS for outcome in outcomes.values())


def _table(title, outcomes):
    types_by_outcome = defaultdict(list)
    for model_type, outcome in outcomes.items():
        types_by_outcome[outcome].append(f"`{model_type}`")
    lines = [f"| {title} | Model types |", "|---|---|"]
    for outcome in sorted(types_by_outcome, key=lambda each: (list(Verdict).index(each.verdict), each.reason)):
        lines.append(f"| {outcome} | {', '.join(types_by_outcome[outcome])} |")
    return "\n".join(lines)


def generated_part():
    """What the page holds between the two markers."""
    return PAGE.read_text(encoding="utf-8").split(START)[1].split(END)[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model_types", nargs="*", metavar="TYPE", help="the types to try; the default is all")
    chosen = parser.parse_args().model_types
    for model_type in chosen:
        if model_type not in MODEL_TYPES:
            parser.error(f"Transformers has no causal model type {model_type!r}")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)

    trials = {}
    for model_type in chosen or MODEL_TYPES:
        trials[model_type] = try_type(model_type)
        for way, outcome in trials[model_type]._asdict().items():
            print(f"{model_type:28}{way:7}{outcome}", flush=True)
    faulty = [name for name, trial in trials.items() if any(outcome.verdict is Verdict.FAULT for outcome in trial)]
    if faulty:
        sys.exit(f"faults: {' '.join(faulty)}")
    if not chosen:
        page = PAGE.read_text(encoding="utf-8")
        PAGE.write_text(page.replace(START + generated_part(), f"{START}\n\n{render(trials)}\n\n"), encoding="utf-8")


if __name__ == "__main__":
    main()
