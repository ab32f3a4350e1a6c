"""Prefills in one process and decodes in another, as a server with separate prefill and decode workers does.

torchrun --nproc-per-node 2 examples/send_context.py "Why is the sky blue?"
"""

import argparse
import os

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer

from attnmux.integrations.transformers import PagedModel

PREFILL_RANK = 0
DECODE_RANK = 1


def prefill(paged: PagedModel, prompt: list[int]) -> None:
    """Computes all but the prompt's last token, from which the other process gets its first logits."""
    paged.ingest({0: prompt[:-1]})
    paged.send(0, DECODE_RANK)
    paged.free(0)


def decode(paged: PagedModel, last_token: int, max_new_tokens: int, stop: int) -> list[int]:
    print(f"rank {DECODE_RANK} received {paged.receive(0, PREFILL_RANK)} tokens")
    output: list[int] = []
    while len(output) < max_new_tokens and stop not in output:
        output.append(int(paged.step({0: output[-1:] or [last_token]}).argmax()))
    return output


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("question", nargs="?", default="Why is the sky blue?")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a chat model's name or folder")
    parser.add_argument("--max-new-tokens", type=int, default=48)
    args = parser.parse_args()
    if os.getenv("WORLD_SIZE") != "2":
        parser.error("start this with torchrun --nproc-per-node 2")

    dist.init_process_group("gloo")
    gpus = torch.cuda.device_count()
    if gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % gpus)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16 if gpus else torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    chat = [{"role": "user", "content": args.question}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    with PagedModel(model.to("cuda" if gpus else "cpu"), max_tokens=len(prompt) + args.max_new_tokens + 16) as paged:
        if dist.get_rank() == PREFILL_RANK:
            prefill(paged, prompt)
        else:
            output = decode(paged, prompt[-1], args.max_new_tokens, tokenizer.eos_token_id)
            print(f"> {args.question}\n{tokenizer.decode(output, skip_special_tokens=True)}")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
