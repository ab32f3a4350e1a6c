"""examples/describe_image.py on a published checkpoint."""

import sys

import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

NEW_TOKENS = 6


@pytest.mark.slow
def test_smolvlm_gives_transformers_greedy_tokens(tmp_path, monkeypatch, capsys):
    from PIL import Image, ImageDraw

    from examples import describe_image

    image = Image.new("RGB", (96, 96), "white")
    ImageDraw.Draw(image).ellipse((16, 16, 80, 80), fill="red")
    image.save(tmp_path / "circle.png")
    name = describe_image.DEFAULT_MODEL
    model = AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    # By default the picture would be enlarged and cut into 17 tiles.
    processor = AutoProcessor.from_pretrained(name, do_image_splitting=False)
    inputs = describe_image.prepare(processor, image, "What colour is the circle?")
    generated = model.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False)
    expected = generated[0, inputs["input_ids"].shape[1] :].tolist()
    assert "red" in processor.decode(expected).lower()

    monkeypatch.setattr(describe_image, "CHUNK_TOKENS", 32)
    monkeypatch.setattr(AutoProcessor, "from_pretrained", lambda name: processor)
    monkeypatch.setattr(sys, "argv", ["", str(tmp_path / "circle.png"), *["What colour is the circle?"] * 2])
    answers = []
    answer = describe_image.answer
    monkeypatch.setattr(describe_image, "answer", lambda *args: answers.append(answer(*args)) or answers[-1])
    sys.argv += ["--max-new-tokens", str(NEW_TOKENS)]
    describe_image.main()
    assert answers == [(expected, 0), (expected, 80)]
    assert "red" in capsys.readouterr().out.lower()
