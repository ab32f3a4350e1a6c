"""Speech to text with Whisper. Each 30 seconds of a PCM WAV file is one request, with a cross cache filled once.

python examples/transcribe.py speech.wav
"""

import argparse
import wave
from typing import Any

import numpy as np
import torch
from transformers import AutoProcessor, WhisperForConditionalGeneration

from attnmux.integrations.transformers import PagedModel

BATCH = 8


def read_wav(path: str, rate: int) -> np.ndarray:
    """Mono samples from -1 to 1, at the given rate."""
    with wave.open(path) as file:
        channels, width, source_rate, frames, *_ = file.getparams()
        raw = np.frombuffer(file.readframes(frames), np.uint8).reshape(-1, width)
    if not len(raw):
        raise wave.Error("it holds no samples")
    wide = np.zeros((len(raw), 4), np.uint8)
    wide[:, 4 - width :] = raw ^ 0x80 if width == 1 else raw  # only 8-bit samples are unsigned
    samples = wide.view("<i4").reshape(-1, channels).mean(1) / 2**31
    count = max(round(len(samples) * rate / source_rate), 1)
    return (np.fft.irfft(np.fft.rfft(samples), count) * count / len(samples)).astype(np.float32)


def transcribe(paged: PagedModel, features: torch.Tensor, prompt: list[int], max_new_tokens: int) -> list[list[int]]:
    """Greedy tokens for each of a batch of `[mel bins, frames]` features."""
    rules: Any = paged.model.generation_config
    paged.encode(dict(enumerate(features)))
    outputs: list[list[int]] = [[] for _ in features]
    batch = dict.fromkeys(range(len(features)), prompt)
    banned = [*rules.suppress_tokens, *rules.begin_suppress_tokens]
    while batch:
        logits = paged.step(batch)
        logits[:, banned] = -torch.inf
        banned = rules.suppress_tokens
        for request, token in zip(list(batch), logits.argmax(-1).tolist(), strict=True):
            if token != rules.eos_token_id:
                outputs[request].append(token)
                batch[request] = [token]
            if token == rules.eos_token_id or len(outputs[request]) >= max_new_tokens:
                del batch[request]
                paged.free(request)
    return outputs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file")
    parser.add_argument("--model", default="openai/whisper-tiny")
    parser.add_argument("--backend", default="AUTO")
    parser.add_argument("--language", default="en")
    args = parser.parse_args()

    processor = AutoProcessor.from_pretrained(args.model)
    extractor = processor.feature_extractor
    tokenizer = processor.tokenizer
    try:
        samples = read_wav(args.file, extractor.sampling_rate)
    except (OSError, EOFError, wave.Error) as error:
        parser.error(f"cannot read {args.file} as a PCM WAV file: {error}")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    model = WhisperForConditionalGeneration.from_pretrained(args.model, dtype=dtype).to(device)
    if model.generation_config.is_multilingual:
        tokenizer.set_prefix_tokens(language=args.language, task="transcribe")
    prompt = tokenizer.prefix_tokens
    limit = model.config.max_target_positions

    clips = [samples[start : start + extractor.n_samples] for start in range(0, len(samples), extractor.n_samples)]
    with PagedModel(model, args.backend, max_tokens=BATCH * limit, max_encoder_tokens=BATCH * 1504) as paged:
        for first in range(0, len(clips), BATCH):
            inputs = extractor(clips[first : first + BATCH], sampling_rate=extractor.sampling_rate, return_tensors="pt")
            for tokens in transcribe(paged, inputs.input_features, prompt, limit - len(prompt)):
                print(tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False).strip())


if __name__ == "__main__":
    main()
