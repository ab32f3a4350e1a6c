"""The table and the plot of a run."""

import math
import statistics
from pathlib import Path
from typing import NamedTuple

from benchmarks.quality.scoring import Scores, Setting

Results = dict[Setting, dict[int, Scores]]  # by setting and passage


class Summary(NamedTuple):
    """One setting's means. The extra loss and the retrieval are in percent."""

    loss: float
    extra_loss: float  # over dense attention's on the same passages
    extra_loss_error: float  # its standard error
    retrieval: float
    prefill_share: float
    decode_share: float


def summarise(results: Results) -> dict[Setting, Summary]:
    passages = list(results[Setting()])
    dense = [results[Setting()][passage].loss for passage in passages]
    summaries = {}
    for setting, by_passage in results.items():
        scores = [by_passage[passage] for passage in passages]
        extra = [100 * (each.loss - loss) / statistics.mean(dense) for each, loss in zip(scores, dense, strict=True)]
        summaries[setting] = Summary(
            loss=statistics.mean(each.loss for each in scores),
            extra_loss=statistics.mean(extra),
            extra_loss_error=statistics.stdev(extra) / math.sqrt(len(extra)) if len(extra) > 1 else math.nan,
            retrieval=100 * statistics.mean(found for each in scores for found in each.found),
            prefill_share=statistics.mean(each.prefill_share for each in scores),
            decode_share=statistics.mean(each.decode_share for each in scores),
        )
    return summaries


def table(summaries: dict[Setting, Summary]) -> str:
    lines = [
        "| Attention | Keys read in prefill | In decode | Loss | Over dense | Retrieval |",
        "|---|--:|--:|--:|--:|--:|",
    ]
    for setting, each in summaries.items():
        lines.append(
            f"| {setting.name} | {each.prefill_share:.0%} | {each.decode_share:.0%} | {each.loss:.3f} "
            f"| {each.extra_loss:+.1f}% ± {each.extra_loss_error:.1f} | {each.retrieval:.1f}% |"
        )
    return "\n".join(lines)


def plot(summaries: dict[Setting, Summary], path: Path) -> None:
    """Needs matplotlib. Settings that thin out both phases are only in the table."""
    import matplotlib.pyplot as plt

    lines = {
        "star_block": ("Star, by block size", "#999999"),
        "prefill_threshold": ("Sparse prefill, by threshold", "#0072b2"),
        "decode_tokens": ("Sparse decode, by tokens", "#009e73"),
    }
    dense = summaries[Setting()]
    figure, (loss_axes, retrieval_axes) = plt.subplots(1, 2, figsize=(10, 3.8), layout="constrained")
    for axes, measure in ((loss_axes, "extra_loss"), (retrieval_axes, "retrieval")):
        axes.axhline(getattr(dense, measure), color="black", linestyle=":", label="Dense")
        for field, (label, colour) in lines.items():
            points = sorted(
                (100 * min(each.prefill_share, each.decode_share), getattr(each, measure), getattr(setting, field))
                for setting, each in summaries.items()
                if setting != Setting() and setting == Setting(**{field: getattr(setting, field)})
            )
            axes.plot([point[0] for point in points], [point[1] for point in points], "o-", color=colour, label=label)
            for share, height, value in points:
                axes.annotate(value, (share, height), (4, 4), textcoords="offset points", color=colour, fontsize=8)
        axes.set(xlabel="Keys read in that phase, % of dense", xlim=(0, 100))
        axes.spines[["top", "right"]].set_visible(False)
    loss_axes.set_ylabel("Loss over dense, %")
    retrieval_axes.set_ylabel("Keys retrieved, %")
    loss_axes.legend(frameon=False)
    figure.savefig(path, dpi=130)
