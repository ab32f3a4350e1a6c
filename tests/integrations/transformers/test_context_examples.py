"""The examples that keep, send and divide a context give SmolLM2's greedy tokens, in processes of their own."""

import sys

import pytest

from examples import generate, long_context
from tests.integrations.transformers.models import greedy
from tests.test_examples import ROOT, run_python

pytestmark = pytest.mark.slow

DOCUMENT = "The garden is quiet. " * 8 + "The cat is called Biscuit. " + "Rain falls on the roof. " * 8
QUESTION = "What is the cat called?"
NEW_TOKENS = 8
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2]


def greedy_text(smollm, prompt):
    model, tokenizer = smollm
    return tokenizer.decode(greedy(model, prompt, NEW_TOKENS), skip_special_tokens=True)


@pytest.fixture
def asking(tmp_path, smollm):
    """The example's command, and what it should print last."""
    (tmp_path / "notes.txt").write_text(DOCUMENT)
    context, query = long_context.split_prompt(smollm[1], DOCUMENT, QUESTION)
    command = [long_context.__file__, tmp_path / "notes.txt", QUESTION, "--max-new-tokens", NEW_TOKENS]
    return list(map(str, command)), f"> {QUESTION}\n{greedy_text(smollm, context + query)}\n"


def test_a_new_process_answers_from_the_kept_context(asking, tmp_path, monkeypatch, capsys):
    command, expected = asking
    command += ["--attention", "dense", "--keep", str(tmp_path / "contexts")]
    monkeypatch.setattr(sys, "argv", command)
    long_context.main()
    first = capsys.readouterr().out
    assert first.endswith(expected)
    assert "loaded" not in first
    later = run_python(*command, device="cpu")
    assert later.endswith(expected)
    assert "loaded" in later


def test_sparse_attention_finds_the_answer(asking, monkeypatch, capsys):
    sparse = long_context.SPARSE.model_copy(
        update={"decode_tokens": 112, "prefill_threshold": 0.02, "dense_prompt_tokens": 16}
    )
    monkeypatch.setattr(long_context, "SPARSE", sparse)
    monkeypatch.setattr(sys, "argv", [*asking[0], "--attention", "sparse"])
    long_context.main()
    assert "Biscuit" in capsys.readouterr().out


def test_two_ranks_give_the_exact_answer_and_each_keeps_its_share(asking, tmp_path):
    command, expected = asking
    command += ["--attention", "exact", "--block-size", 16, "--keep", tmp_path / "contexts"]
    assert run_python(*TORCHRUN, *command, device="cpu").endswith(expected)
    later = run_python(*TORCHRUN, *command, device="cpu")
    assert expected in later
    assert later.count("loaded") == 2


def test_one_process_prefills_and_another_decodes(smollm):
    prompt = generate.tokenize(smollm[1], QUESTION)
    script = ROOT / "examples" / "send_context.py"
    output = run_python(*TORCHRUN, script, QUESTION, "--max-new-tokens", NEW_TOKENS, device="cpu")
    assert f"received {len(prompt) - 1} tokens" in output
    assert output.endswith(f"{greedy_text(smollm, prompt)}\n")
