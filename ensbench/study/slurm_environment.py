"""The environment and the directory that Slurm's commands get, so that only the study file configures a job."""

import os
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

lazy from submitit.helpers import clean_env

from ensbench.errors import EnsbenchError
from ensbench.hashing import digest

CONNECTION_PREFIXES = ("SLURM_CONF", "SLURM_JWT")
# submitit removes the variables of sbatch, of srun and of an enclosing allocation. These filter other commands' jobs.
FILTER_PREFIXES = ("SQUEUE_", "SCANCEL_", "SACCT_", "SCONTROL_")
MEMORY_OPTIONS = ("mem", "mem-per-cpu", "mem-per-gpu")
# sbatch prefers a variable to the script's directive. These hold a site's defaults, and remain unless the study sets
# one of the listed options.
SITE_DEFAULTS = {
    **{f"SBATCH_{name.upper()}": (name,) for name in ("account", "partition", "qos", "reservation", "constraint")},
    **dict.fromkeys(("SBATCH_MEM_PER_NODE", "SBATCH_MEM_PER_CPU", "SBATCH_MEM_PER_GPU"), MEMORY_OPTIONS),
    "SBATCH_WCKEY": ("wckey",),
    "SBATCH_CONTAINER": ("container",),
}
# Slurm and submitit expand %j and the like in a path, and submitit has no escape. A backslash stops Slurm's expansion.
SPECIAL_CHARACTER = re.compile(r"[%\\\n]")


@contextmanager
def isolate_environment(study_options: Collection[str] = ()) -> Iterator[None]:
    """Hide Slurm's variables. `study_options` are the long names of the sbatch options that the study sets."""
    defaults = {name for name, options in SITE_DEFAULTS.items() if set(options).isdisjoint(study_options)}
    kept = {
        name: value for name, value in os.environ.items() if name in defaults or name.startswith(CONNECTION_PREFIXES)
    }
    with clean_env([name for name in os.environ if name.startswith(FILTER_PREFIXES)]):
        os.environ.update(kept)
        yield


def get_literal_path(directory: Path) -> Path:
    """A path to `directory` that Slurm and submitit take literally: the directory's own, or a new symbolic link."""
    directory = directory.absolute()
    if not SPECIAL_CHARACTER.search(str(directory)):
        return directory
    ancestor = next(parent for parent in directory.parents if not SPECIAL_CHARACTER.search(str(parent)))
    for base in (ancestor, Path.home()):  # which the nodes share, as they do `directory`
        if base != base.parent and os.access(base, os.W_OK) and not SPECIAL_CHARACTER.search(str(base)):
            link = base / ".ensbench-slurm" / digest(str(directory))
            for parent in (directory, link.parent):
                parent.mkdir(parents=True, exist_ok=True)
            if not link.is_symlink():
                link.symlink_to(directory)
            return link
    raise EnsbenchError(
        f"{directory}: Slurm cannot write to a path with % or \\, and neither {ancestor} nor the home directory can "
        "hold a link to it. Give another --out"
    )
