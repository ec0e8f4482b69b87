"""A study file's keys, and reading one."""

import json
import tomllib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cache
from pathlib import Path
from typing import Annotated, Any, get_type_hints

from pydantic import Field, TypeAdapter, ValidationError

from ensbench.errors import EnsbenchError, blaming, choose, reading
from ensbench.options.study import StatusOptions
from ensbench.store.files import check_name

SHIPPED = Path(__file__).parent / "shipped"
MOST_JOBS = 20_000
Count = Annotated[int, Field(ge=1, le=MOST_JOBS)]
Table = dict[str, Any]
HINTS = {
    **dict.fromkeys(("arch", "archs", "architecture", "architectures"), "Did you mean models, at the top of the file?"),
    **dict.fromkeys(("epochs", "lr", "wd", "batch_size", "train_size", "pretrained"), "It belongs under [train]."),
    **dict.fromkeys(("n_samples", "repeats", "cache_gb"), "It belongs under [eval]."),
}


@dataclass(frozen=True, kw_only=True)
class Slurm:
    """Under submitit's names."""

    time: Annotated[int, Field(ge=1)] = 240  # minutes
    nodes: Count = 1
    gpus_per_node: Annotated[int, Field(ge=0)] = 1  # unless `gres` asks for GPUs
    ntasks_per_node: Count | None = None  # ranks: one for each GPU
    cpus_per_task: Count = 4
    mem: str | None = None
    gres: str | None = None
    partition: str | None = None
    account: str | None = None
    qos: str | None = None
    constraint: str | None = None
    exclude: str | None = None
    array_parallelism: Count = 256
    signal_delay_s: Count = 90
    max_num_timeout: Annotated[int, Field(ge=0)] = 100
    setup: tuple[str, ...] = ()
    additional_parameters: dict[str, str | int | bool] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name in ("job-name", "array"):  # by which a submitted job is found in the queue
            if self.additional_options.get(name, False) is not False:
                raise EnsbenchError(f"additional_parameters sets {name}, which a study sets itself: remove it")

    @property
    def additional_options(self) -> dict[str, str | int | bool]:
        """`additional_parameters` under sbatch's spelling of their names."""
        return {name.lstrip("-").replace("_", "-"): value for name, value in self.additional_parameters.items()}

    @property
    def gpus_in_gres(self) -> int:
        asked = [item.split(":") for item in (self.gres or "").split(",")]
        return sum(int(parts[-1]) if parts[-1].isdecimal() else 1 for parts in asked if parts[0] == "gpu")

    @property
    def gpus(self) -> int:
        """On each node."""
        return self.gpus_in_gres or self.gpus_per_node


@dataclass(frozen=True, kw_only=True)
class Override:
    """Settings for the part of the grid that its first three keys pick. An empty one picks all."""

    datasets: tuple[str, ...] = ()
    models: tuple[str, ...] = ()
    methods: tuple[str, ...] = ()
    runs: Count | None = None
    networks: Count | None = None
    without_runs: tuple[int, ...] | None = None
    augment: tuple[bool, ...] | None = None
    skip: bool | None = None
    train: Table = field(default_factory=dict)
    eval: Table = field(default_factory=dict)
    slurm: Table = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Study(Override):
    """The top of a file names the whole grid, and is the first override."""

    name: str = ""
    out: Path = Path()
    models_dir: Path = Path("models")
    logs_dir: Path = Path("logs")
    cache_dir: Path = Path(".megacache")
    data_path: Path = Path("~/data")
    seed: Annotated[int, Field(ge=0)] = 0
    override: tuple[Table, ...] = ()

    def place(self, folder: Path | str) -> Path:
        return self.out.expanduser() / Path(folder).expanduser()

    def overrides(self) -> list[Override]:
        """In the order in which they apply. `[train.sse]` is short for an override of that method."""
        top = Override(**{each.name: getattr(self, each.name) for each in fields(Override)})
        plain: dict[str, Any] = {"train": {}, "eval": {}}
        by_method = []
        for kind in plain:
            for key, value in getattr(self, kind).items():
                if isinstance(value, dict):
                    by_method.append(parse(Override, {"methods": key, kind: value}))
                else:
                    plain[kind][key] = value
        with blaming("[[override]]"):
            listed = [parse(Override, table) for table in self.override]
        return [replace(top, datasets=(), models=(), methods=(), **plain), *by_method, *listed]


def find_study(name: str) -> Path:
    path, shipped = Path(name).expanduser(), sorted(file.stem for file in SHIPPED.glob("*.toml"))
    if path.is_file() or path.suffix or "/" in name:
        return path
    return SHIPPED / f"{choose(name, shipped, 'study', ' or a .toml file')}.toml"


def read_study(path: Path, options: StatusOptions) -> Study:
    with reading(path, "TOML"):
        study = parse(Study, tomllib.loads(path.read_text("utf-8-sig")))
        for key in ("datasets", "models", "methods"):
            if not getattr(study, key):
                raise EnsbenchError(f'names no {key}. Add a line such as {key} = ["…"] above the first [table]')
        name = check_name(study.name or path.stem, "the study's name")
    return replace(study, name=name, out=options.out or study.out, data_path=options.data_path or study.data_path)


def parse[T](kind: type[T], table: Mapping[str, Any]) -> T:
    return kind(**typed(table, types_of(kind)))


def types_of(kind: type, but: Collection[str] = ()) -> dict[str, Any]:
    hints = get_type_hints(kind, include_extras=True)
    return {each.name: hints[each.name] for each in fields(kind) if each.name not in but}


def typed(table: Mapping[str, Any], types: Mapping[str, Any]) -> Table:
    """The table's values as those types. One value serves for a list of one."""
    values = {}
    for written, value in table.items():
        if written not in types and written in HINTS:
            raise EnsbenchError(f"unknown key {written!r} here. {HINTS[written]}")
        key = choose(written, types, "key")
        if key in values:
            raise EnsbenchError(f"{key} is given twice")
        problems = []
        for form in (value, [value]):
            try:
                values[key] = _adapter(types[key]).validate_json(json.dumps(form, default=str), strict=True)
                break
            except ValidationError as problem:
                problems.append(problem.errors()[0]["msg"])
        else:
            wanted = problems[0].removeprefix("Input ") + ", in minutes" * (key == "time")
            raise EnsbenchError(f"{key} is {json.dumps(value, default=str)}: {wanted}")
    return values


_adapter = cache(TypeAdapter)
