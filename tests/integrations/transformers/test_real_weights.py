"""Published checkpoints give Transformers' greedy tokens, and the examples run as commands."""

import sys
from pathlib import Path

import pytest
import torch
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoModelForSpeechSeq2Seq,
    AutoProcessor,
    AutoTokenizer,
)

from attnmux.integrations.transformers import PagedModel
from benchmarks import record_qkv
from examples import generate, long_context, transcribe
from tests.integrations.transformers.models import greedy, tiny

# espeak-ng -v en-us -s 140 "Hello, how are you?", resampled to 11,025 Hz
SPEECH = str(Path(__file__).with_name("speech.wav"))


def test_gpt2():
    name = "openai-community/gpt2"
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
        AutoTokenizer.from_pretrained(name),
    )
    prompts = [tokenizer.encode(text) for text in ("Hello", "In the middle of the night, the old lighthouse keeper")]
    expected = [greedy(model, prompt, 8) for prompt in prompts]
    with PagedModel(model, max_tokens=128) as paged:
        assert generate.generate(paged, prompts, 8, budget=6) == expected


def test_t5():
    name = "google-t5/t5-small"
    model, tokenizer = (
        AutoModelForSeq2SeqLM.from_pretrained(name, dtype=torch.float32),
        AutoTokenizer.from_pretrained(name),
    )
    texts = [
        "translate English to German: The house is small.",
        "translate English to French: I like to read long books.",
    ]
    sources = [tokenizer.encode(text) for text in texts]
    expected = [
        model.generate(torch.tensor([source]), max_new_tokens=10, do_sample=False)[0].tolist() for source in sources
    ]
    outputs = [[model.config.decoder_start_token_id] for _ in sources]
    with PagedModel(model, max_tokens=128) as paged:
        paged.encode(dict(enumerate(sources)))
        while batch := {i: tokens[-1:] for i, tokens in enumerate(outputs) if len(tokens) < len(expected[i])}:
            for i, token in zip(batch, paged.step(batch).argmax(-1).tolist(), strict=True):
                outputs[i].append(token)
    assert outputs == expected


def test_whisper():
    name = "openai/whisper-tiny"
    model, processor = (
        AutoModelForSpeechSeq2Seq.from_pretrained(name, dtype=torch.float32),
        AutoProcessor.from_pretrained(name),
    )
    features = processor(transcribe.read_wav(SPEECH, 16000), sampling_rate=16000, return_tensors="pt").input_features
    expected = model.generate(features, language="en", task="transcribe", max_new_tokens=16).tolist()
    processor.tokenizer.set_prefix_tokens(language="en", task="transcribe")
    with PagedModel(model, max_tokens=64, max_encoder_tokens=1504) as paged:
        assert transcribe.transcribe(paged, features, processor.tokenizer.prefix_tokens, 16) == expected


@pytest.fixture
def command(monkeypatch, capsys):
    def run(module, *arguments):
        monkeypatch.setattr(sys, "argv", [module.__file__, *map(str, arguments)])
        module.main()
        return capsys.readouterr().out

    return run


def test_transcribe_command(command):
    assert "how are you" in command(transcribe, SPEECH).lower()


@pytest.mark.parametrize("backend", ["AUTO", "STAR"])
def test_random_weights_need_only_a_configuration(command, tmp_path, backend):
    tiny("llama", head_dim=64, max_position_embeddings=1024).config.save_pretrained(tmp_path)
    output = command(generate, "--random-weights", "--model", tmp_path, "--backend", backend, "--max-new-tokens", 3)
    assert f"backend {backend}" in output
    assert "12 tokens" in output


def test_long_context_command(command, tmp_path):
    document = tmp_path / "notes.txt"
    document.write_text("The garden is quiet. " * 8 + "The cat is called Biscuit. " + "Rain falls on the roof. " * 8)
    assert "Biscuit" in command(long_context, document, "What is the cat called?", "--max-new-tokens", 10)


def test_recorded_tensors_match_the_oracle(command, tmp_path, monkeypatch):
    monkeypatch.setattr(record_qkv, "TOKENS", 60)
    command(record_qkv, "record", tmp_path / "qkv.pt")
    assert "layer 29" in command(record_qkv, "check", tmp_path / "qkv.pt")
