"""What identifies an experiment, so that only the same one, repeated or extended, replaces its results."""

import json
from typing import Any

import pandas as pd

from ensbench.hashing import digest

# The keys of a log's details that are not settings: its members, and what was measured or follows from the others.
MEMBER_KEYS = ("checkpoints", "members", "files")
RESULT_KEYS = (
    *("format_version", "package_version", "repeats", "tuned", "log_probs", "caveats"),
    *("member_precisions", "inference_cost", "seconds", "test_source"),
)


class Experiment:
    """The settings, members and scored (repeat, n_samples) pairs of a log."""

    def __init__(self, details: dict[str, Any], curves: pd.DataFrame) -> None:
        details = json.loads(json.dumps(details))  # as a stored log has them, with lists in place of tuples
        self.settings = {key: value for key, value in details.items() if key not in (*MEMBER_KEYS, *RESULT_KEYS)}
        if self.settings.get("precision") == "auto":  # which is checked against float32, and is float32 on a CPU
            self.settings["precision"] = "float32"
        self.members: Any = next((details[key] for key in MEMBER_KEYS if key in details), [])
        self.sizes = set(curves[["repeat", "n_samples"]].drop_duplicates().itertuples(index=False, name=None))

    @property
    def short_id(self) -> str:
        return digest(self.settings, list(self.members), sorted(self.sizes))[:8]

    def includes(self, other: Experiment) -> bool:
        """Whether this is `other` again, possibly with more members, samples or repeats."""
        if isinstance(self.members, dict):  # checkpoints, whose order follows from the seed
            includes_members = set(other.members) <= set(self.members)
        else:
            includes_members = self.members[: len(other.members)] == other.members
        # A log without details says nothing of its experiment.
        same_settings = bool(other.settings) and _includes_settings(self.settings, other.settings)
        return same_settings and includes_members and other.sizes <= self.sizes


def _includes_settings(current: Any, stored: Any) -> bool:
    """A key that only `current` has was not recorded by the release that wrote `stored`."""
    if isinstance(current, dict) and isinstance(stored, dict):
        return all(key in current and _includes_settings(current[key], value) for key, value in stored.items())
    return current == stored
