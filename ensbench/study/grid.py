"""The settings of each data set, model and method of a study, once its overrides have applied."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count, islice
from typing import Any

from ensbench.data.catalog import BUILT_IN, describe_dataset
from ensbench.errors import EnsbenchError, blaming, choose
from ensbench.methods.catalog import METHODS, Found, find_method
from ensbench.nets.catalog import find_architecture
from ensbench.options.benchmark import EvalOptions, TrainOptions
from ensbench.study.file import Override, Slurm, Study, Table, parse, typed, types_of

DEFAULTS = {"runs": 1, "networks": 10, "without_runs": (), "augment": (False,), "skip": False}
KINDS = ("train", "eval", "report")
# Flags that a study sets itself, and the keys that they follow from.
SET_BY_THE_STUDY = {
    **{"method": "methods", "dataset": "datasets", "model": "models", "aug_test": "augment", "fname": "name"},
    **dict.fromkeys(("members", "run", "checkpoints", "parent_tag"), "runs"),
    **{key: key for key in ("models_dir", "logs_dir", "cache_dir", "data_path")},
}


@dataclass(frozen=True)
class Data:
    spec: str
    name: str
    examples: int
    stamp: str


class Grid:
    def __init__(self, study: Study) -> None:
        self.study, self.overrides = study, study.overrides()
        self.data = _distinct(study.datasets, lambda spec: Data(spec, *describe_dataset(spec, study.data_path)))
        self.models = _distinct(study.models, find_architecture)
        specs = METHODS if [spec.lower() for spec in study.methods] == ["all"] else study.methods
        if "regular" in specs:
            raise EnsbenchError("regular is a recipe. Name a method that uses it, such as deepens")
        listed = [(spec, find_method(spec)) for spec in specs]
        self.specs = {found.method.name: spec for spec, found in listed}
        if len(self.specs) < len(specs):
            raise EnsbenchError("two of the methods have the same name")
        # An override may name a built-in method that the study leaves out.
        self.found = {name: Found(method) for name, method in METHODS.items()} | {"regular": find_method("deepens")}
        self.found |= {found.method.name: found for _, found in listed}
        self.picks = [self._picked(override) for override in self.overrides]

    def _picked(self, override: Override) -> tuple[list[str], list[str], list[str]]:
        """Checks all its keys, even if it applies to nothing."""
        data = {spec: name for name, each in self.data.items() for spec in (name, each.spec)}
        data = dict(zip(BUILT_IN, BUILT_IN, strict=True)) | data
        named = {spec: name for name, spec in self.specs.items()} | {name: name for name in self.found}
        methods = [named[choose(name, named, "method")] for name in override.methods]
        for kind in ("train", "eval"):
            self._check_flags(override, kind, methods or list(self.found))
        self._slurm(override)
        if methods == ["regular"] and any((override.runs, override.networks, override.skip, override.eval)):
            raise EnsbenchError("regular is a recipe: to set runs, networks, skip or eval, name a method")
        if methods == ["deepens"] and override.runs:
            raise EnsbenchError("the key for the size of deepens is networks, and not runs")
        picked = (
            [data[choose(name, data, "data set")] for name in override.datasets],
            [name if name in self.models else find_architecture(name).name for name in override.models],
            methods,
        )
        for names, known in zip(picked, (self.data, self.models), strict=False):
            if names and not known.keys() & names:
                warnings.warn(f"an override is for {', '.join(names)}, which the study does not have", stacklevel=2)
        return picked

    def _types(self, kind: str, method: str) -> dict[str, Any]:
        own = self.found[method].method
        common, extra = (TrainOptions, own.recipe) if kind == "train" else (EvalOptions, own)
        return types_of(extra) | types_of(common, but=[*SET_BY_THE_STUDY, "devices", "dry_run"])

    def _check_flags(self, override: Override, kind: str, methods: list[str]) -> None:
        table = getattr(override, kind)
        with blaming(f"[{kind}]" + f" of {', '.join(override.methods)}" * bool(override.methods)):
            for key in table.keys() & SET_BY_THE_STUDY:
                raise EnsbenchError(f"{key} follows from the key {SET_BY_THE_STUDY[key]}, at the top of the file")
            types = {key: value for name in methods for key, value in self._types(kind, name).items()}
            _check_not_stray(table.keys() - types)
            typed(table, types)

    @staticmethod
    def _slurm(override: Override) -> dict[str, Table]:
        """`[slurm]` and each of `[slurm.train]`, `[slurm.eval]` and `[slurm.report]`."""
        with blaming("[slurm]"):
            _check_not_stray(override.slurm.keys() - set(KINDS))
            common = typed(override.slurm, types_of(Slurm) | dict.fromkeys(KINDS, Table))
            return {kind: typed(common.pop(kind, {}), types_of(Slurm)) for kind in KINDS} | {"": common}

    def _applying(self, dataset: str, model: str, method: str, kind: str) -> Iterator[Override]:
        """Methods that share a recipe share their training, and so its overrides."""

        def identity(name: str) -> str:
            return self.found[name].method.recipe.name if kind == "train" else name

        for override, (datasets, models, methods) in zip(self.overrides, self.picks, strict=True):
            picked = not methods or identity(method) in map(identity, methods)
            if picked and dataset in (datasets or [dataset]) and model in (models or [model]):
                yield override

    def setting(self, dataset: str, model: str, method: str, key: str) -> Any:
        kind = "train" if key == "without_runs" else "eval"
        values = [getattr(override, key) for override in self._applying(dataset, model, method, kind)]
        return next((value for value in reversed(values) if value is not None), DEFAULTS[key])

    def runs(self, dataset: str, model: str, method: str, *, from_regular: bool) -> list[int]:
        """The numbers of the training runs that the method is evaluated on."""
        trainings = [method, "regular"] if from_regular else [method]
        left_out = {run for name in trainings for run in self.setting(dataset, model, name, "without_runs")}
        wanted = self.setting(dataset, model, method, "networks" if method == "deepens" else "runs")
        return list(islice((run for run in count(1) if run not in left_out), wanted))

    def flags(self, dataset: str, model: str, method: str, kind: str) -> tuple[Table, Table]:
        """Those of the command, and those of the method or recipe."""
        types = self._types(kind, method)
        flags: Table = {}
        for override in self._applying(dataset, model, method, kind):
            own = {key: value for key, value in getattr(override, kind).items() if key.lower() in map(str.lower, types)}
            flags |= typed(own, types)
        common = types_of(TrainOptions if kind == "train" else EvalOptions)
        return {key: flags.pop(key) for key in list(flags) if key in common}, flags

    def slurm(self, dataset: str, model: str, method: str, kind: str) -> Slurm:
        merged: Table = {}
        for tables in map(self._slurm, self._applying(dataset, model, method, kind)):
            merged |= tables[""] | tables[kind]
        return parse(Slurm, merged)

    def report_slurm(self) -> Slurm:
        tables = self._slurm(self.overrides[0])
        small = {"nodes": 1, "gpus_per_node": 0, "gres": None, "ntasks_per_node": 1, "cpus_per_task": 1}
        return parse(Slurm, tables[""] | small | tables["report"])


def _check_not_stray(keys: set[str]) -> None:
    """In TOML, a line that is added at the end of a file falls into its last table."""
    for key in keys & types_of(Study).keys():
        raise EnsbenchError(f"{key} belongs at the top of the file, above the first [table], or in an [[override]]")


def _distinct(specs: tuple[str, ...], find: Callable[[str], Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for each in map(find, specs):
        if found.setdefault(each.name, each) is not each:
            raise EnsbenchError(f"{each.name} is named twice, and the files of one would replace the other's")
    return found
