"""What an evaluation tells of itself: before it starts, and in the JSON file beside its log."""

from collections import Counter
from dataclasses import asdict
from math import isfinite
from pathlib import Path
from statistics import fmean
from typing import Any

from torch.utils._pytree import tree_all

from ensbench import __version__
from ensbench.engine.devices import device_name
from ensbench.pipeline.lineup import Member
from ensbench.pipeline.members import Predictions
from ensbench.pipeline.sources import Sources
from ensbench.scoring.splits import default_splits, labels_digest
from ensbench.terminal import counted, say

MOST_CLASSES_PRINTED = 12


def repeat_record(predictions: Predictions, members: list[Member]) -> dict[str, list[str]]:
    checkpoints = list(dict.fromkeys(member.checkpoint for member in members))
    firsts = {checkpoint.place[0]: checkpoint.digest for checkpoint in reversed(checkpoints)}
    return {
        "checkpoints": [checkpoint.digest for checkpoint in checkpoints],
        "runs": [firsts[checkpoint.place[0]] for checkpoint in checkpoints],
        "cache_keys": [predictions.keys[member] for member in members],
    }


def tuned_records(predictions: Predictions, members: list[Member]) -> list[dict[str, Any]]:
    """Prints and returns what was chosen for each checkpoint of a repeat, on each half of the test set."""
    records = []
    for member in (member for member in members if member.number == 0):
        halves = [
            {key: value for key, value in predictions.tuned(member, part).items() if tree_all(_is_plain, value)}
            for part in range(len(predictions.sources.parts))
        ]
        records.append({"repeat": member.repeat, "checkpoint": member.checkpoint.digest, "halves": halves})
        for key in (key for key in halves[0] if all(isinstance(half.get(key), int | float) for half in halves)):
            values = " and ".join(f"{half[key]:.3g}" for half in halves)
            say(f"  repeat {member.repeat}: {key} {values}, each tuned on the other half of the test set")
    return records


def _is_plain(value: object) -> bool:
    return isinstance(value, str | int | None) or (isinstance(value, float) and isfinite(value))


def announce(name: str, sources: Sources, lineup: list[list[Member]]) -> None:
    options, classes = sources.options, sources.dataset.classes
    checkpoints = len({member.checkpoint.path for members in lineup for member in members})
    sizes = " to ".join(map(str, sorted({min(map(len, lineup)), max(map(len, lineup))})))
    repeats = counted(len(lineup), "repeat")
    if len(lineup) < options.repeats:
        repeats += f" ({options.repeats} would need more checkpoints)"
    say(f"{name} {sources.architecture.name} on {sources.dataset.name} ({counted(len(sources.dataset.test), 'image')})")
    say(f"  members: {sizes} in each of {repeats}, from {counted(checkpoints, 'checkpoint')}")
    say(f"  images, from {sources.origin}: {sources.preprocessing}")
    named = [f"{number} {name}" if name != str(number) else name for number, name in enumerate(classes)]
    shown = named if len(named) <= MOST_CLASSES_PRINTED else [*named[: MOST_CLASSES_PRINTED - 1], "…", named[-1]]
    say(f"  class order: {', '.join(shown)}")


def log_details(sources: Sources, lineup: list[list[Member]], predictions: Predictions) -> dict[str, Any]:
    options, meta, test = sources.options, sources.meta, sources.dataset.test
    return {
        "package_version": __version__,
        "seed": options.seed,
        "splits": default_splits(sources.dataset.name),
        "method_options": asdict(sources.method),
        "method_source": sources.method_digest,
        "aug_test": options.aug_test,
        "model_source": sources.architecture.source_digest,
        "precision": sources.precision_mode,
        "member_precisions": dict(Counter(predictions.precisions.values())),
        "preprocessing": asdict(sources.preprocessing),
        "test_source": Path(*Path(options.dataset).parts[-2:]).as_posix(),
        "test_size": len(test),
        "test_data": test.digest,
        "test_labels": labels_digest(test.labels),
        "training": sources.method.recipe.name,
        **{key: getattr(meta, key, None) for key in ("recipe", "recipe_id", "tag", "train_data", "train_size")},
        "checkpoints": {
            checkpoint.digest: {"file": checkpoint.path.name, "training_cost": checkpoint.meta and checkpoint.meta.cost}
            for checkpoint in dict.fromkeys(member.checkpoint for members in lineup for member in members)
        },
        "inference_cost": {
            "seconds_per_member": round(fmean(predictions.seconds.values()), 6),
            "device": device_name(sources.device),
        },
    }
