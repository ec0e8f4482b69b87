"""Sort checkpoints into the runs that may stand in one evaluation."""

from collections import Counter
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from ensbench.errors import EnsbenchError
from ensbench.store.discovery import Checkpoint
from ensbench.terminal import counted, say


def pool(checkpoints: Sequence[Checkpoint], tag: str | None) -> list[list[Checkpoint]]:
    """The runs of the one recipe that `tag` picks, each with its checkpoints in order. Copies count once."""
    distinct: dict[str, Checkpoint] = {}
    for checkpoint in sorted(_choose_recipe(checkpoints, tag), key=lambda checkpoint: checkpoint.place):
        if distinct.setdefault(checkpoint.digest, checkpoint) is not checkpoint:
            say(f"{checkpoint.path} has the same weights as {distinct[checkpoint.digest].path}, and counts once")
    descriptions = Counter(checkpoint.selection_description for checkpoint in distinct.values())
    for description in filter(None, descriptions):
        say(f"the weights of {counted(descriptions[description], 'checkpoint')} come from {description}")
    return [list(run) for _, run in groupby(distinct.values(), key=lambda checkpoint: checkpoint.place[0])]


def finished(checkpoints: Sequence[Checkpoint]) -> list[Checkpoint]:
    """Without the snapshots of runs that are still going, were killed, or diverged."""
    runs = {checkpoint: (checkpoint.recipe_id, checkpoint.place[0]) for checkpoint in checkpoints}
    ended = {run for checkpoint, run in runs.items() if checkpoint.meta is None or checkpoint.meta.final}
    for folder in dict.fromkeys(checkpoint.path.parent for checkpoint, run in runs.items() if run not in ended):
        say(f"skipped {folder} (its training has not finished)")
    return [checkpoint for checkpoint, run in runs.items() if run in ended]


def _choose_recipe(checkpoints: Sequence[Checkpoint], tag: str | None) -> list[Checkpoint]:
    groups: dict[str, list[Checkpoint]] = {}
    for checkpoint in checkpoints:
        groups.setdefault(checkpoint.recipe_id, []).append(checkpoint)
    chosen = [group for group in groups.values() if any(tag in (None, checkpoint.tag) for checkpoint in group)]
    if len(chosen) == 1:
        return chosen[0]
    problem = "come from different recipes or data, and are never pooled" if chosen else f"have no tag {tag!r}"
    traits = [_traits(group[0]) for group in groups.values()]
    descriptions = []
    for group, own in zip(groups.values(), traits, strict=True):
        differing = [key for key in own if any(other.get(key, own[key]) != own[key] for other in traits)]
        words = ", ".join(f"{key} {own[key]}" for key in differing or ["epochs"]) if own else "no metadata"
        descriptions.append(f"{group[0].tag} ({counted(len(group), 'file')}: {words})")
    architecture = checkpoints[0].name.architecture
    raise EnsbenchError(f"the {architecture} checkpoints {problem}. Choose a --tag: {'; '.join(descriptions)}")


def _traits(checkpoint: Checkpoint) -> dict[str, Any]:
    if (meta := checkpoint.meta) is None:
        return {}
    data = {"train_size": meta.train_size, "data": meta.train_data[:8], **meta.preprocessing.get_identifying_fields()}
    model = {"pretrained": meta.pretrained, "model code": meta.model_source[:8]}
    return {**meta.recipe, **data, **model, "model arguments": meta.model_arguments}
