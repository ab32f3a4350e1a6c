"""Scores passages of a text under dense, Star and sparse attention: the loss on what follows, and hidden numbers.

python -m benchmarks.quality BOOK.txt [--passages 16] [--plot FILE.png]

Scores and computed contexts are kept in --folder, so a run that is stopped, or given more settings, goes on from there.
"""

import argparse
import hashlib
import json
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.quality import report
from benchmarks.quality.passages import make_passage
from benchmarks.quality.scoring import Scores, Setting, score

SCORED_TOKENS = 64
SETTINGS = [
    *(Setting(star_block=size) for size in (512, 1024)),
    *(Setting(prefill_threshold=threshold) for threshold in (0.02, 0.1)),
    *(Setting(decode_tokens=tokens) for tokens in (512, 1024, 2048)),
    *(Setting(prefill_threshold=0.02, decode_tokens=tokens) for tokens in (1024, 2048)),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path, help="a book's worth of prose")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--context", type=int, default=4096, help="tokens of prose, besides the hidden numbers")
    parser.add_argument("--passages", type=int, default=16)
    parser.add_argument("--settings", nargs="+", type=Setting.parse, default=SETTINGS, help="as the table names them")
    parser.add_argument("--folder", type=Path, default=Path("results/quality"))
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    text = args.text.read_text(encoding="utf-8")
    digest = hashlib.sha256(repr([args.model, dtype, args.context, text]).encode())
    folder = args.folder / digest.hexdigest()[:12]
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype).to(device)

    results: report.Results = {setting: {} for setting in [Setting(), *args.settings]}
    for index in range(args.passages):
        passage = make_passage(tokenizer, text, index, args.context, SCORED_TOKENS)
        for setting, by_passage in results.items():
            kept = folder / f"{index} {setting.name}.json"
            if not kept.exists():
                context = folder / f"{index} {setting._replace(decode_tokens=None).name}.safetensors"
                kept.write_text(json.dumps(score(model, passage, setting, context)._asdict()))
                print(kept.stem, kept.read_text(), flush=True)
            by_passage[index] = Scores(**json.loads(kept.read_text()))

    summaries = report.summarise(results)
    print(report.table(summaries))
    if args.plot:
        report.plot(summaries, args.plot)


if __name__ == "__main__":
    main()
