"""Answers questions about a document with Star attention, in one process or several.

python examples/long_context.py DOCUMENT "question" ["another question" ...]
torchrun --nproc-per-node 4 examples/long_context.py DOCUMENT "question"
"""

import argparse
import os
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer

from attnmux import Mapping, star_partition
from attnmux.integrations.transformers import PagedModel


def split_prompt(tokenizer: Any, document: str, question: str) -> tuple[list[int], list[int]]:
    """The context, which is the same for every question, and the query that follows it."""
    marker = "<the document>"
    text = f"{marker}\n\n{question}"
    if tokenizer.chat_template is not None:
        chat = [{"role": "user", "content": text}]
        text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    before, after = text.split(marker, 1)
    context = tokenizer.encode(before + document, add_special_tokens=tokenizer.chat_template is None)
    return context, tokenizer.encode(after, add_special_tokens=False)


def answer(paged: PagedModel, query: list[int], max_new_tokens: int, stop: int) -> list[int]:
    """Every rank gets the same logits, so all choose the same tokens. The context is left as it was found."""
    context_len = paged.cache.num_tokens(0)
    tokens: list[int] = []
    while len(tokens) < max_new_tokens and stop not in tokens:
        tokens.append(int(paged.step({0: tokens[-1:] or query}).argmax()))
    paged.rewind(0, paged.cache.num_tokens(0) - context_len)
    return tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("document", type=Path)
    parser.add_argument("questions", nargs="+")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument(
        "--block-size", type=int, help="of the blocks and the anchor (default: a quarter of the context)"
    )
    parser.add_argument("--max-new-tokens", type=int, default=48)
    parser.add_argument("--timeout", type=int, default=600, help="seconds to wait for another rank")
    args = parser.parse_args()
    if not args.document.is_file():
        parser.error(f"{args.document} is not a file")

    rank, size, local_rank = (
        int(os.getenv(name, name == "WORLD_SIZE")) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK")
    )
    gpus = torch.cuda.device_count()
    if gpus:
        torch.cuda.set_device(local_rank % gpus)
    if size > 1:
        own_gpu = gpus >= int(os.getenv("LOCAL_WORLD_SIZE", size))  # NCCL cannot share a card
        dist.init_process_group("nccl" if own_gpu else "gloo", timeout=timedelta(seconds=args.timeout))

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16 if gpus else torch.float32)
    document = args.document.read_text(encoding="utf-8")
    contexts, queries = zip(*(split_prompt(tokenizer, document, question) for question in args.questions), strict=True)
    context = contexts[0]
    tail = max(map(len, queries)) + args.max_new_tokens
    if rank == 0 and len(context) + tail > model.config.max_position_embeddings:
        print(f"warning: {len(context)} tokens, but the model was trained on {model.config.max_position_embeddings}")

    star = {"cp_type": "star_attention", "block_size": args.block_size or -(-len(context) // 4)}
    mapping = Mapping(world_size=size, rank=rank, cp_size=size, cp_config=star)
    share = len(star_partition(len(context), mapping))
    with PagedModel(model.to("cuda" if gpus else "cpu"), "STAR", share + tail + 64, mapping) as paged:
        with tqdm(total=share, desc=f"phase 1, rank {rank}", unit="token", position=local_rank) as bar:
            chunk_size = 8192 if gpus else 512
            paged.ingest({0: context}, chunk_size=chunk_size, progress=lambda done, _: bar.update(done - bar.n))
        for question, query in zip(args.questions, queries, strict=True):
            tokens = answer(paged, query, args.max_new_tokens, tokenizer.eos_token_id)
            if rank == 0:
                print(f"\n> {question}\n{tokenizer.decode(tokens, skip_special_tokens=True)}")
    if size > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
