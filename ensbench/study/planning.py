"""From a study to its jobs, each after those that it needs."""

import os
from dataclasses import asdict, fields, replace
from glob import escape
from itertools import product
from typing import Any

from ensbench import __version__
from ensbench.engine.recipe import Recipe, Setting
from ensbench.errors import EnsbenchError, blaming
from ensbench.hashing import digest
from ensbench.options.benchmark import EvalOptions, ImageOptions, TrainOptions
from ensbench.pipeline.training_plan import resolve_recipe
from ensbench.store.files import check_name
from ensbench.study.file import MOST_JOBS, Study, Table
from ensbench.study.grid import Grid
from ensbench.study.jobs import Evaluation, Job, Report, Training

# These change no result, or say where things are.
NOT_SETTINGS = ("method", "dataset", "model", "data_path", "num_workers", "models_dir", "logs_dir", "cache_dir")


def plan_jobs(study: Study) -> list[Job]:
    """Training comes first, and the report last."""
    planner = _Planner(Grid(study))
    grid, evaluations = planner.grid, []
    for cell in product(grid.data, grid.models, grid.specs):
        if not grid.setting(*cell, "skip"):
            with blaming(" ".join(cell)):
                evaluations += planner.evaluations(*cell)
        if len(evaluations) + sum(map(len, planner.trainings.values())) > MOST_JOBS:
            raise EnsbenchError(f"has more than {MOST_JOBS:,} jobs: split it into several studies")
    if not evaluations:
        raise EnsbenchError("skips everything")
    report = Report(
        **planner.group("report", study.name, settings=[(job.folder.name, job.label) for job in evaluations]),
        sources={},
        context=[__version__],
        label="tables",
        needs=tuple(evaluations),
        slurm=grid.report_slurm(),
        logs_dir=study.place(study.logs_dir),
        reports_dir=study.place("reports") / study.name,
    )
    trainings = [runs[number] for runs in planner.trainings.values() for number in sorted(runs)]
    return [*sorted(trainings, key=lambda job: bool(job.needs)), *evaluations, report]


class _Planner:
    def __init__(self, grid: Grid) -> None:
        self.grid, self.study = grid, grid.study
        self.trainings: dict[tuple[str, str, str], dict[int, Training]] = {}

    def group(self, *words: str, settings: object) -> dict[str, Any]:
        return {"group": " ".join(words), "folder": self.study.place("jobs") / "-".join([*words, digest(settings)[:8]])}

    def _common(self, dataset: str, model: str, method: str) -> dict[str, Any]:
        grid, study = self.grid, self.study
        specs = {"method": grid.specs.get(method, method), "dataset": grid.data[dataset].spec}
        spec = next(spec for spec, name in zip(study.models, grid.models, strict=True) if name == model)
        return specs | {"model": spec, "data_path": study.data_path, "seed": study.seed}

    def _read(self, options: TrainOptions | EvalOptions, dataset: str, model: str, own_code: str) -> dict[str, Any]:
        sources = {
            ("data", options.dataset): self.grid.data[dataset].stamp,
            ("model", options.model): self.grid.models[model].source_digest,
            ("method", options.method): own_code,
        }
        folder, version = (
            (options.models_dir, "") if isinstance(options, TrainOptions) else (options.logs_dir, __version__)
        )
        context = [os.path.relpath(folder, self.study.place("jobs")), version]
        return {"sources": {key: stamp for key, stamp in sources.items() if stamp}, "context": context}

    def evaluations(self, dataset: str, model: str, method: str) -> list[Evaluation]:
        grid, study, cell = self.grid, self.study, (dataset, model, method)
        found, (flags, own) = grid.found[method], grid.flags(*cell, "eval")
        found.method(**own)  # checks them now
        runs = grid.runs(*cell, from_regular=self._recipe(*cell)[2].starts_from_regular)
        needs = self._trainings(*cell, runs)
        places: Table = {"logs_dir": study.place(study.logs_dir), "cache_dir": study.place(study.cache_dir)}
        flags = flags if found.method.pools_runs else {"repeats": len(runs)} | flags
        options = EvalOptions(**self._common(*cell) | flags, **places, fname=study.name)
        identity = self.group("eval", *cell, settings=[_settings(options), own, needs[0].folder.name, runs])
        identity |= self._read(options, dataset, model, found.source_digest)
        return [
            Evaluation(
                **identity,
                label="augmented" if augment else "plain",
                needs=needs,
                slurm=grid.slurm(*cell, "eval"),
                options=replace(options, aug_test=augment),
                own=own,
            )
            for augment in sorted(set(grid.setting(*cell, "augment")))
        ]

    def _recipe(self, dataset: str, model: str, method: str) -> tuple[TrainOptions, dict[str, Any], Recipe]:
        flags, own = self.grid.flags(dataset, model, method, "train")
        models_dir = self.study.place(self.study.models_dir)
        options = TrainOptions(**self._common(dataset, model, method) | flags, models_dir=models_dir)
        if (options.train_size or 0) > (examples := self.grid.data[dataset].examples):
            raise EnsbenchError(f"train_size is {options.train_size}, but there are only {examples} training images")
        check_name(options.tag or "none", "the tag")
        setting = Setting(dataset, model, options.train_size or examples, options.pretrained)
        return options, own, resolve_recipe(self.grid.found[method].method.recipe, setting, options, own)

    def _trainings(self, dataset: str, model: str, method: str, runs: list[int]) -> tuple[Training, ...]:
        options, own, recipe = self._recipe(dataset, model, method)
        parents = self._trainings(dataset, model, "regular", runs) if recipe.starts_from_regular else ()
        settings = [_settings(options), asdict(recipe), [parent.folder.name for parent in parents[:1]]]
        identity = self.group("train", dataset, model, recipe.name, settings=settings)
        identity |= self._read(options, dataset, model, self.grid.found[method].recipe_digest)
        known, slurm = self.trainings.setdefault((dataset, model, recipe.name), {}), self.grid.slurm
        common = {**identity, "slurm": slurm(dataset, model, method, "train"), "epochs": recipe.epochs, "own": own}
        for place, run in enumerate(runs):
            pattern = escape(f"{dataset}-{recipe.prefix}{model}-") + f"*-seed{options.seed}-{run}"
            job = Training(
                **common,
                label=str(run),
                needs=parents[place : place + 1],
                options=replace(options, run=run),
                pattern=pattern + ".pt" * (not recipe.snapshots),
            )
            known.setdefault(run, job)
        return tuple(known[run] for run in runs)


def _settings(options: ImageOptions) -> dict[str, Any]:
    """Without defaults, so that a new flag in a later release does not rename every job."""
    changed = (each.name for each in fields(options) if getattr(options, each.name) != each.default)
    return {name: getattr(options, name) for name in changed if name not in NOT_SETTINGS}
