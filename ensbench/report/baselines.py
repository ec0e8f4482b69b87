"""Which deep ensemble a log may be measured against."""

import re
from collections.abc import Sequence
from glob import escape
from pathlib import Path

from ensbench.errors import EnsbenchError
from ensbench.report.entries import Entry, get_member_digests
from ensbench.store.log_rows import get_split_settings
from ensbench.store.logs import AUGMENTED, Log, read_logs

BASELINE, DEFAULT_FNAME = "deepens", "unnamed"


def mismatch(log: Log, baseline: Log) -> str | None:
    """Why their details forbid a comparison. What either does not record is taken on trust."""
    causes = {"test_labels": "another test set", "test_data": "another test set", "train_data": "other training data"}
    if (log.details.get("training"), log.architecture) == (baseline.details.get("training"), baseline.architecture):
        causes["recipe_id"] = "another recipe"  # a briefly trained baseline would flatter the method
        if _input(log) and _input(baseline) and _input(log) != _input(baseline):
            return "another image size or normalisation"
    for key, cause in causes.items():
        if log.details.get(key) and baseline.details.get(key) and log.details[key] != baseline.details[key]:
            return cause
    splits, baseline_splits = get_split_settings(log.details), get_split_settings(baseline.details)
    if splits and baseline_splits and splits != baseline_splits:
        flags = "--splits {} --seed {}"
        return f"other cross-validation splits ({flags.format(*baseline_splits)}, not {flags.format(*splits)})"
    return None


def _input(log: Log) -> list[list[float]]:
    preprocessing = log.details.get("preprocessing", {})
    return [list(preprocessing[key]) for key in ("size", "mean", "std") if key in preprocessing]


def choose_baseline(log: Log, candidates: Sequence[Log], *, augmented: bool = False) -> Log:
    """The best compatible deep ensemble of the log's data set and architecture. `log.curves` is not read."""
    fitting = [
        other
        for other in candidates
        if other.architecture == other.plain_architecture
        and log.dataset.lower() in ("", other.dataset.lower())
        and log.plain_architecture.lower() in ("", other.architecture.lower())
    ]
    method = BASELINE + AUGMENTED * augmented
    if not (fitting := [other for other in fitting if other.method == method]):
        wanted = " ".join(filter(None, (log.dataset, log.plain_architecture)))
        raise EnsbenchError(f"found no {method} log{f' of {wanted}' if wanted else ''}; {_remedy(log, augmented)}")
    comparable = [other for other in fitting if not mismatch(log, other)]
    if not comparable:
        raise EnsbenchError(f"the baseline {fitting[0].name} has {mismatch(log, fitting[0])}")
    fname = get_base_fname(log)
    if log.dataset and log.architecture and (fname != DEFAULT_FNAME or _have_different_data(comparable)):
        same_fname = [other for other in comparable if get_base_fname(other) == fname]
        if not all(any(_is_partial_run(own, other) for other in comparable) for own in same_fname):
            comparable = same_fname
    if len(comparable) == 1:
        return comparable[0]
    best = _select_best_baselines(comparable, log)
    if _have_different_data(comparable) or len(set(map(get_base_fname, best))) > 1:
        names = ", ".join(other.name for other in comparable[:4]) + ", …" * (len(comparable) > 4)
        remedy = "choose by --dataset, --model and --fname, or name one log's file in --baseline"
        raise EnsbenchError(f"several baselines fit ({names}); {remedy}")
    return max(best, key=_get_best_ll)


def _select_best_baselines(baselines: Sequence[Log], log: Log) -> list[Log]:
    """Those that no rule tells apart. Size decides only within a recipe, since brief training gives many networks."""

    def is_superseded(baseline: Log, other: Log) -> bool:
        recipe_id = baseline.details.get("recipe_id")
        same_recipe = recipe_id and recipe_id == other.details.get("recipe_id")
        return _get_size(baseline) < _get_size(other) if same_recipe else _is_partial_run(baseline, other)

    def rank_baseline(baseline: Log) -> tuple[bool, ...]:
        same_seed = baseline.details.get("seed") == log.details.get("seed")
        return get_base_fname(baseline) == get_base_fname(log), not Entry(baseline).has_old_scoring, same_seed

    largest = [baseline for baseline in baselines if not any(is_superseded(baseline, other) for other in baselines)]
    own_members = get_member_digests(log)
    related = [baseline for baseline in largest if get_member_digests(baseline) & own_members] or largest
    size = _get_size(max(related, key=_get_best_ll))
    ranks = {baseline: rank_baseline(baseline) for baseline in related if _get_size(baseline) == size}
    return [baseline for baseline, rank in ranks.items() if rank == max(ranks.values())]


def _get_best_ll(baseline: Log) -> float:
    """A stronger baseline gives a lower DEE, so preferring it never flatters a method."""
    return Entry(baseline).scores("ll")["mean"].max()


def get_base_fname(log: Log) -> str:
    """The fname without the suffix that `write_log` gives a further experiment of the same name."""
    return re.sub(r"-[0-9a-f]{8}(?=$| in )", "", log.fname)


def _get_size(baseline: Log) -> tuple[int, int]:
    """Its network count and its repeat count."""
    return int(baseline.curves["n_samples"].max()), baseline.curves["repeat"].nunique()


def _is_partial_run(baseline: Log, other: Log) -> bool:
    """Whether `other` is a larger evaluation of the same networks."""
    members = get_member_digests(baseline)
    return bool(members) and members <= get_member_digests(other) and _get_size(baseline) < _get_size(other)


def _have_different_data(baselines: Sequence[Log]) -> bool:
    """Whether they differ in what the method's log does not record, so that no score can choose among them."""
    names = {(baseline.dataset.lower(), baseline.architecture.lower()) for baseline in baselines}
    digests = ({baseline.details.get(key) for baseline in baselines} - {None} for key in ("test_data", "train_data"))
    return len(names) > 1 or any(len(values) > 1 for values in digests)


def _remedy(log: Log, augmented: bool) -> str:
    if log.details.get("task") == "regression":
        return f"run `ensbench regress` on that table with `--method {BASELINE}`"
    flag, name = " --aug_test" * augmented, BASELINE + AUGMENTED * augmented
    command = f"`ensbench eval {BASELINE}{flag}` on networks from `ensbench train regular --members 10`"
    if "files" in log.details:
        command = f"`ensbench score FILES --name {name} --repeats 5` on a deep ensemble's predictions"
    return f"run {command}, with that --dataset and --model"


def baseline_in_folder(log: Log, folder: Path) -> Log:
    pattern = escape(f"{log.dataset}-{log.plain_architecture}-{BASELINE}-") + "*.c[sv][sv]"
    return choose_baseline(log, [found for path in sorted(folder.glob(pattern)) for found in read_logs(path)])
