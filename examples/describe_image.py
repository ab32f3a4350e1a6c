"""Asks a vision-language model about a picture. The questions share the picture's pages.

python examples/describe_image.py photo.jpg "What is in the picture?" "What colours does it have?"

It needs Pillow.
"""

import argparse
from collections.abc import Collection
from typing import Any

import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from attnmux import AttnmuxError
from attnmux.integrations.transformers import PagedModel

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
CHUNK_TOKENS = 512


def prepare(processor: Any, image: Image.Image, question: str) -> Any:
    """The processor's tensors for one prompt: its `input_ids`, the pixels, and whatever else the model takes."""
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}]
    text = processor.apply_chat_template(chat, add_generation_prompt=True)
    return processor(text=text, images=[image], return_tensors="pt")


def answer(paged: PagedModel, inputs: Any, max_new_tokens: int, stop: Collection[int]) -> tuple[list[int], int]:
    """The greedy answer, and how many of the prompt's tokens were cached already."""
    prompt = inputs["input_ids"][0].tolist()
    num_cached = paged.admit(0, prompt, media=inputs)
    for start in range(num_cached, len(prompt), CHUNK_TOKENS):
        logits = paged.step({0: prompt[start : start + CHUNK_TOKENS]})
    output = [int(logits.argmax())]
    while len(output) < max_new_tokens and output[-1] not in stop:
        output.append(int(paged.step({0: output[-1:]}).argmax()))
    paged.free(0)
    return output, num_cached


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("image", help="a picture's file")
    parser.add_argument("questions", nargs="*", default=["Describe the picture."])
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a hub name or a folder (default: %(default)s)")
    parser.add_argument("--max-new-tokens", type=int, default=48)
    args = parser.parse_args()
    if args.max_new_tokens < 1:
        parser.error("--max-new-tokens must be at least 1")
    try:
        image = Image.open(args.image).convert("RGB")
    except OSError as error:
        parser.error(f"cannot read the picture: {error}")

    device = "cuda" if torch.cuda.is_available() else "cpu"
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    model = AutoModelForImageTextToText.from_pretrained(args.model, dtype=dtype).to(device)
    processor = AutoProcessor.from_pretrained(args.model)
    ends = model.generation_config.eos_token_id
    stop = ends if isinstance(ends, list) else [ends]
    with PagedModel(model, max_tokens=8192, enable_block_reuse=True) as paged:
        for question in args.questions:
            inputs = prepare(processor, image, question)
            output, num_cached = answer(paged, inputs, args.max_new_tokens, stop)
            print(f"> {question} ({num_cached} of {inputs['input_ids'].shape[1]} tokens were cached)")
            print(processor.decode(output, skip_special_tokens=True).strip(), end="\n\n")


if __name__ == "__main__":
    try:
        main()
    except AttnmuxError as error:
        raise SystemExit(f"error: {error}") from None
