"""Sort logs into comparisons, and name what must be told apart."""

import os
import re
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from operator import attrgetter

from ensbench.errors import EnsbenchError, blaming
from ensbench.report.baselines import choose_baseline, get_base_fname
from ensbench.report.comparisons import Comparison
from ensbench.report.entries import Entry, printable
from ensbench.report.style import rank
from ensbench.store.logs import Log

DATA_KEYS = ("test_labels", "test_data", "train_data")


def group_logs(
    logs: Sequence[Log], candidates: Sequence[Log], metric: str, augmented_baseline: bool
) -> list[Comparison]:
    """`candidates` are the logs among which baselines are sought."""
    distinct = _distinct([*logs, *candidates])
    logs, candidates = (list(dict.fromkeys(distinct[log] for log in some)) for some in (logs, candidates))

    @cache
    def as_baseline(log: Log) -> Entry:
        with blaming(log.name):
            (entry := Entry(log)).dee(entry, metric)  # refuses one that lacks a size or the metric
        return entry

    groups: dict[tuple, tuple[list[Log], dict[bool, Entry]]] = {}
    for log in logs:
        augmented, baseline, problem = log.augmented, None, ""
        try:
            baseline = as_baseline(choose_baseline(log, candidates, augmented=augmented and augmented_baseline))
            anchor: object = _plain_twin(baseline, candidates)
        except EnsbenchError as refusal:
            anchor, problem = (log.details.get("test_labels"), log.details.get("train_data")), printable(str(refusal))
        key = (log.dataset.lower(), log.plain_architecture.lower(), problem, anchor)
        members, baselines = groups.setdefault(key, ([], {}))
        members.append(log)
        if baseline:
            baselines[augmented] = baseline
    comparisons = []
    for (_, _, problem, _), (members, baselines) in groups.items():
        names = (members[0].dataset, members[0].plain_architecture)
        title, stem = printable(" ".join(names)), "-".join(map(_file_safe, names))
        for part in _split_by_data(members):
            comparisons.append(Comparison(title, stem, _entries(part), baselines, problem, metric))
    return _named_apart(sorted(comparisons, key=lambda each: (each.title, each.problem)))


def _split_by_data(logs: list[Log]) -> list[list[Log]]:
    """Separates logs of different test or training data, where no baseline's details have done so."""
    keys = [key for key in DATA_KEYS if len({log.details.get(key) for log in logs} - {None}) > 1]
    parts: dict[tuple, list[Log]] = {}
    for log in logs:
        parts.setdefault(tuple(map(log.details.get, keys)), []).append(log)
    return list(parts.values())


def _plain_twin(baseline: Entry, candidates: Sequence[Log]) -> Log:
    """What is measured against an augmented deep ensemble stands with the plain one of its fname."""
    if baseline.augmented:
        with suppress(EnsbenchError):
            fname = get_base_fname(baseline.log)
            same_fname = [log for log in candidates if get_base_fname(log) == fname]
            return choose_baseline(choose_baseline(baseline.log, same_fname), candidates)
    return baseline.log


def _distinct(logs: Sequence[Log]) -> dict[Log, Log]:
    """Each log's stand-in. Copies count once, and where two folders hold different logs of one name, fnames say so."""
    firsts: dict[str, Log] = {}
    clashing = {(log.dataset, log.fname) for log in logs if _differ(firsts.setdefault(log.name, log), log)}
    common = os.path.commonpath([os.path.abspath(log.file.parent) for log in logs])  # noqa: PTH100
    kept: dict[str, Log] = {}
    stand_ins = {}
    for log in logs:
        clashes, folder = (log.dataset, log.fname) in clashing, os.path.relpath(log.file.parent, common)
        named = replace(log, fname=f"{log.fname} in {folder}".strip()) if clashes else log
        stand_ins[log] = kept.setdefault(named.name, named)
        if _differ(stand_ins[log], log):
            raise EnsbenchError(f"{stand_ins[log].file} and {log.file} differ, yet are the same log by name")
    return stand_ins


def _differ(first: Log, second: Log) -> bool:
    return first.curves is not second.curves and not first.curves.equals(second.curves)


def _entries(logs: list[Log]) -> list[Entry]:
    families: dict[str, list[Log]] = {}
    for log in logs:
        families.setdefault(log.family, []).append(log)
    entries = [Entry(log, _variant(log, family)) for family in families.values() for log in family]
    return sorted(entries, key=lambda entry: (entry.augmented, rank(entry.family), entry.variant))


def _variant(log: Log, family: list[Log]) -> str:
    """Nothing, if the family is one experiment without augmentation and with it."""

    def varies(trait: Callable[[Log], object]) -> bool:
        return any(trait(other) != trait(family[0]) for other in family)

    def is_ambiguous(traits: list[Callable[[Log], str]]) -> bool:
        return len({(other.method, *(trait(other) for trait in traits)) for other in family}) < len(family)

    recipes = {other.details.get("recipe_id") for other in family} - {None}
    retuned = varies(get_base_fname) and varies(lambda other: other.details.get("method_options"))
    if not is_ambiguous([]) and len(recipes) < 2 and not retuned:
        return ""
    traits: list[Callable[[Log], str]] = [attrgetter("dataset"), attrgetter("architecture"), get_base_fname]
    if len(set(map(get_base_fname, family))) < len(recipes) or is_ambiguous(traits):
        traits.append(lambda other: other.details.get("tag") or "")
    if is_ambiguous(traits):
        traits += [partial(_format_option, name) for name in log.details.get("method_options", {})]
    if is_ambiguous(traits):  # only the suffix of the file name differs
        traits[traits.index(get_base_fname)] = attrgetter("fname")
    return ", ".join(trait(log) for trait in traits if trait(log) and varies(trait))


def _format_option(name: str, log: Log) -> str:
    value = log.details.get("method_options", {}).get(name)
    return "" if value is None else f"{name}={value}"


def _file_safe(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]", "_", name).lstrip("-")[:80] or "_"


def _describe_test_set(comparison: Comparison) -> str:
    details = [entry.log.details for entry in (*comparison.baselines.values(), *comparison.entries)]
    for key in ("test_source", "test_data", "test_labels"):
        if value := next((each[key] for each in details if each.get(key)), None):
            return value if key == "test_source" else f"test set {value[:8]}"
    return ""


def _get_test_digests(comparisons: Sequence[Comparison], key: str) -> set[object]:
    return {entry.log.details.get(key) for comparison in comparisons for entry in comparison.entries} - {None}


def _named_apart(comparisons: list[Comparison]) -> list[Comparison]:
    by_title: dict[str, list[Comparison]] = {}
    for comparison in comparisons:
        by_title.setdefault(comparison.title, []).append(comparison)
    for group in (group for group in by_title.values() if len(group) > 1):
        has_several_test_sets = any(len(_get_test_digests(group, key)) > 1 for key in ("test_data", "test_labels"))
        for each in group:
            fname = each.baseline.log.fname if each.baseline else "no baseline"
            qualifier = ", ".join(filter(None, (_describe_test_set(each) * has_several_test_sets, fname)))
            each.title, each.stem = f"{each.title} ({printable(qualifier)})", f"{each.stem}-{_file_safe(fname)}"
    title_counts: Counter[str] = Counter()
    taken = set()
    for each in comparisons:
        title_counts[each.title] += 1
        each.title += f" {title_counts[each.title]}" * (title_counts[each.title] > 1)  # titles are the overview's keys
        while each.stem.lower() in taken:
            each.stem += "_"
        taken.add(each.stem.lower())
    return comparisons
