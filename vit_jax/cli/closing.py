"""What a command says last about a head."""

import logging
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from vit_jax.errors import UserError

if TYPE_CHECKING:
    from vit_jax.weights import Weights

log = logging.getLogger(__name__)


def run_scores(
    summary: Mapping[str, Any], workdir: Any, images: str = "held-out images", top5: bool = False
) -> str:
    """`scores` of a finished run, or "" if it scored no classifier. It reads the run's evaluation.json."""
    from vit_jax import measures
    from vit_jax.analysis import caveats
    from vit_jax.runtime.workdir import Workdir

    if "eval/count" not in summary or not any(f"eval/{name}" in summary for name in measures.MEASURES):
        if "validation/probe" not in summary:
            return ""
        return (
            f"The best probe scored {summary['validation/accuracy']:.2%} on the validation images that chose"
            " it. For a held-out score, set data.test_split, or use `vit-jax eval --protocol=linear`."
        )
    try:
        return scores(caveats.of_run(summary, Workdir(workdir).read_evaluation()), images, top5)
    except (UserError, LookupError, TypeError, AttributeError, ValueError, ArithmeticError):
        log.warning(f"{Workdir(workdir).evaluation} is damaged, so nothing is said about single classes.")
        return scores(caveats.of_run(summary, {}), images, top5)


def scores(result: Mapping[str, Any], images: str = "images", top5: bool = False) -> str:
    """The accuracy and whatever it hides, in a few lines. `result` is as `eval --json` gives it."""
    from vit_jax import measures
    from vit_jax.analysis import caveats

    if "accuracy" not in result:
        first, *others = (
            f"{measure.title[0].upper()}{measure.title[1:]}: {measure.shown(result[name])}"
            for name, measure in measures.MEASURES.items()
            if name in result
        )
        return ". ".join([f"{first} on {result['count']:,} {images}", *others]) + "."
    intervals = {
        name: f" (95% interval: {low:.1%} to {high:.1%})"
        for name, (low, high) in caveats.intervals(result).items()
    }
    lines = [
        f"Accuracy: {result['accuracy']:.2%} of {result['count']:,} {images}{intervals.get('accuracy', '')}."
    ]
    if top5 and "top5" in result and not 0 < len(result.get("per_class", ())) <= 5:  # Else it is always 100%.
        lines[0] += f" Top-5: {result['top5']:.2%}."
    f1 = f" Macro F1: {result['macro_f1']:.2%}." if "macro_f1" in result else ""
    if "map" in result:
        lines.append(
            f"mAP: {result['map']:.2%}.{f1} The accuracy asks only if an image has its likeliest label."
        )
    elif "balanced_accuracy" in result and caveats.is_uneven(result):
        lines.append(
            f"Balanced accuracy: {result['balanced_accuracy']:.2%}{intervals.get('balanced_accuracy', '')},"
            f" as the classes are uneven.{f1}"
        )
    return "\n".join([*lines, *caveats.about_classes(result)])


def against_fitted_head(summary: Mapping[str, Any]) -> str:
    """Whether training improved on the head that it began with, or "" if it had none."""
    from vit_jax import measures

    began = summary.get("fit", {}).get("scores", {})
    for prefix, images in (("validation", "validation"), ("eval", "test")):
        if began and (key := f"{prefix}/{summary['fit']['metric']}") in began and key in summary:
            title, shown = measures.of(key).title, measures.of(key).shown
            last = summary.get("last", summary)[key]
            return f"Training took the {images} {title} from {shown(began[key])} to {shown(last)}."
    return ""


def say_frequencies(weights: "Weights") -> None:
    """On stderr, so that a list of predictions stays one."""
    if weights.frequencies and (sentence := weights.frequencies.describe(weights.sigmoid)):
        log.info(sentence)


def try_next(*commands: str) -> str:
    """Each command is what follows `vit-jax`, with users' text already quoted."""
    return "Try next:" + "".join(f"\n  vit-jax {command}" for command in commands)
