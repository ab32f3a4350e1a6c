"""Answers questions about a long document, in one process or several.

python examples/long_context.py DOCUMENT "question" ["another question" ...]
python examples/long_context.py DOCUMENT "question" --attention sparse
python examples/long_context.py DOCUMENT "question" --keep contexts     (a later run reads the context from its file)
torchrun --nproc-per-node 4 examples/long_context.py DOCUMENT "question" --attention exact
"""

import argparse
import hashlib
import os
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer

from attnmux import AttnmuxError, Mapping, SparseParams, star_partition
from attnmux.integrations.transformers import PagedModel

CONTEXT = 0  # the request's id
SPARSE = SparseParams(decode_tokens=2048)  # A prefill_threshold thins out the prefill too; see docs/sparse.md.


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
    context_len = paged.cache.num_tokens(CONTEXT)
    tokens: list[int] = []
    while len(tokens) < max_new_tokens and stop not in tokens:
        tokens.append(int(paged.step({CONTEXT: tokens[-1:] or query}).argmax()))
    paged.rewind(CONTEXT, paged.cache.num_tokens(CONTEXT) - context_len)
    return tokens


def join_ranks(timeout: int) -> tuple[int, int]:
    """Picks this process's GPU, and joins the others if torchrun started several. Gives its rank and their number."""
    size = int(os.getenv("WORLD_SIZE", "1"))
    gpus = torch.cuda.device_count()
    if gpus:
        torch.cuda.set_device(int(os.getenv("LOCAL_RANK", "0")) % gpus)
    if size == 1:
        return 0, 1
    own_gpu = gpus >= int(os.getenv("LOCAL_WORLD_SIZE", size))  # NCCL cannot share a card.
    dist.init_process_group("nccl" if own_gpu else "gloo", timeout=timedelta(seconds=timeout))
    return dist.get_rank(), size


def paged_options(attention: str, length: int, block_size: int | None, rank: int, size: int) -> dict[str, Any]:
    """The keywords of `PagedModel`, with a `max_tokens` that holds this rank's share of a context of `length`."""
    if attention == "star":
        config = {"cp_type": "star_attention", "block_size": block_size or -(-length // 4)}
        mapping = Mapping(world_size=size, rank=rank, cp_size=size, cp_config=config)
        return {"backend": "STAR", "mapping": mapping, "max_tokens": len(star_partition(length, mapping))}
    if attention == "exact":
        config = {"cp_type": "exact", "block_size": block_size or 256}
        mapping = Mapping(world_size=size, rank=rank, cp_size=size, cp_config=config)
        return {"mapping": mapping, "max_tokens": length // size + config["block_size"]}
    if attention == "sparse":
        return {"sparse": SPARSE, "max_tokens": length}
    return {"max_tokens": length}


def compute(paged: PagedModel, context: list[int], rank: int) -> None:
    with tqdm(desc=f"context, rank {rank}", unit="token", position=rank) as bar:

        def show(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        paged.ingest({CONTEXT: context}, chunk_size=8192 if torch.cuda.is_available() else 512, progress=show)


def load_or_compute(paged: PagedModel, context: list[int], rank: int, path: Path) -> None:
    """Computing is a joint effort, so the ranks load only if each of them has its file."""
    has_file = [path.exists()]
    if dist.is_initialized():
        has_file *= dist.get_world_size()
        dist.all_gather_object(has_file, path.exists())
    if all(has_file):
        print(f"loaded {paged.load(CONTEXT, path)} tokens from {path}")
        return
    compute(paged, context, rank)
    path.parent.mkdir(parents=True, exist_ok=True)
    paged.save(CONTEXT, path)


def read_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("document", type=Path)
    parser.add_argument("questions", nargs="+")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--attention", choices=["star", "exact", "dense", "sparse"], default="star")
    parser.add_argument("--block-size", type=int, help="default: a quarter of the context for star, and 256 for exact")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keeps the context in a file there, for later runs")
    parser.add_argument("--max-new-tokens", type=int, default=48)
    parser.add_argument("--timeout", type=int, default=600, help="seconds to wait for another rank")
    args = parser.parse_args()
    if not args.document.is_file():
        parser.error(f"{args.document} is not a file")
    if args.attention in ("dense", "sparse") and os.getenv("WORLD_SIZE", "1") != "1":
        parser.error("several processes need --attention star or exact")
    return args


def main() -> None:
    args = read_arguments()
    rank, size = join_ranks(args.timeout)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(
        args.model, dtype=torch.bfloat16 if device == "cuda" else torch.float32
    )
    document = args.document.read_text(encoding="utf-8")
    contexts, queries = zip(*(split_prompt(tokenizer, document, question) for question in args.questions), strict=True)
    context = contexts[0]
    tail = max(map(len, queries)) + args.max_new_tokens
    if rank == 0 and len(context) + tail > model.config.max_position_embeddings:
        print(f"warning: {len(context)} tokens, but the model was trained on {model.config.max_position_embeddings}")

    options = paged_options(args.attention, len(context), args.block_size, rank, size)
    options["max_tokens"] += tail + 64
    with PagedModel(model.to(device), **options) as paged:
        if args.keep is None:
            compute(paged, context, rank)
        else:  # The name covers all that the context depends on, so an edited document gets a new file.
            facts = [args.model, args.attention, args.block_size, rank, size, context]
            digest = hashlib.sha256(repr(facts).encode())
            load_or_compute(paged, context, rank, args.keep / f"{digest.hexdigest()[:16]}.safetensors")
        for question, query in zip(args.questions, queries, strict=True):
            tokens = answer(paged, query, args.max_new_tokens, tokenizer.eos_token_id)
            if rank == 0:
                print(f"\n> {question}\n{tokenizer.decode(tokens, skip_special_tokens=True)}")
    if size > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    try:
        main()
    except AttnmuxError as error:
        raise SystemExit(f"error: {error}") from None
