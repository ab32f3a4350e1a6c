"""Tries every causal model type of the installed Transformers at a tiny size, and writes the table of its page.

    python -m tests.model_table            # all types; rewrites the table in docs/transformers.md
    python -m tests.model_table gpt2 mamba # only prints what happens to these

It fails if a model gives wrong logits, raises anything but UnsupportedError, or is refused without a real cause.
"""

import argparse
import re
import sys
import warnings
from collections import defaultdict
from enum import Enum
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from attnmux import UnsupportedError
from attnmux.integrations.transformers import PagedModel
from tests.integrations.transformers.life_cycle import check_life_cycle
from tests.integrations.transformers.models import assert_logits, eager_logits, random_tokens
from tests.integrations.transformers.shrink import tiny_model

PAGE = Path(__file__).parent.parent / "docs" / "model_types.md"
MODEL_TYPES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
# A refusal that quotes one of Python's own errors tells what broke, and not why.
PYTHON_ERROR = re.compile(r"[a-z]Error\b|object (is not|has no)")


class Verdict(Enum):
    RUNS = "runs"
    REFUSED = "refused"
    UNTRIED = "not tried"
    FAULT = "FAULT"


class Outcome(NamedTuple):
    verdict: Verdict
    reason: str = ""


class Trial(NamedTuple):
    """What happened to one model type on each of the two ways in."""

    paged: Outcome
    plain: Outcome


def try_type(model_type):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            model = tiny_model(model_type)
            eager_logits(model, random_tokens(8))
        except Exception as error:
            untried = Outcome(Verdict.UNTRIED, _why_untried(error))
            return Trial(untried, untried)
        return Trial(paged=_judge(_check_paged, model), plain=_judge(partial(_check_plain, model_type), model))


def _why_untried(error):
    if isinstance(error, ImportError):
        return "it needs another package"
    return "Transformers itself does not run its shrunken default configuration on token ids"


def _judge(check, model):
    try:
        check(model)
    except UnsupportedError as refusal:
        reason = str(refusal).removeprefix(f"PagedModel cannot run {type(model).__name__}: ")
        reason = reason.replace(type(model).__name__, "the model")
        return Outcome(Verdict.FAULT if PYTHON_ERROR.search(reason) else Verdict.REFUSED, reason)
    except AssertionError:
        return Outcome(Verdict.FAULT, "it differs from Transformers' eager attention")
    except Exception as error:
        return Outcome(Verdict.FAULT, f"{error!r:.200}")
    return Outcome(Verdict.RUNS)


def _check_paged(model):
    try:
        PagedModel(model, max_tokens=64, enable_block_reuse=True).detach()
    except UnsupportedError as refusal:
        if "enable_block_reuse" not in str(refusal):
            raise
        check_life_cycle(model, enable_block_reuse=False)
    else:
        check_life_cycle(model)


@torch.no_grad()
def _check_plain(model_type, model):
    """Compares a batch in which one row is padded on the left."""
    ids = torch.tensor([random_tokens(24, 0), [0] * 5 + random_tokens(19, 1)])
    is_real = ids != 0

    def logits_of(each):
        return each(ids, attention_mask=is_real.long(), use_cache=False).logits[is_real]

    actual = logits_of(tiny_model(model_type, attn_implementation="attnmux"))
    try:
        assert_logits(actual, logits_of(model))
    except AssertionError:
        # A padding token sees no key. Eager attention gives it a mean, and SDPA gives 0 as we do. A few models let
        # that reach real tokens.
        assert_logits(actual, logits_of(tiny_model(model_type, attn_implementation="sdpa")))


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
            print(f"{model_type:28}{way:7}{outcome.verdict.value:11}{outcome.reason}", flush=True)
    faulty = [name for name, trial in trials.items() if any(outcome.verdict is Verdict.FAULT for outcome in trial)]
    if faulty:
        sys.exit(f"faults: {' '.join(faulty)}")


if __name__ == "__main__":
    main()
