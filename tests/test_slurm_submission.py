"""What sbatch and squeue receive, recorded by stand-ins. tests/cluster/ runs a real Slurm."""

import os
import shlex
from pathlib import Path

import pytest

from tests.helpers import save_dataset

STUDY = """
name = "{name}"
datasets = "toy.npz"
models = "ConvNet"
methods = "onenet"
[slurm]
{settings}
"""
COMMANDS = {
    "srun": "",
    "sbatch": """
        number=$(($(ls submitted | wc -l) / 2 + 1))
        cp "$1" "submitted/$number.sh"
        env > "submitted/$number.env"
        name=${SBATCH_JOB_NAME:-$(sed -n "s/^#SBATCH --job-name=//p" "$1" | tr -d "'")}
        printf '%s\\tPENDING\\tNone\\t%s\\n' "$number" "$name" >> queue
        echo "Submitted batch job $number"
    """,
    "squeue": '[ -n "$SQUEUE_STATES$SLURM_CLUSTERS" ] || cat queue',
}


@pytest.fixture(autouse=True)
def install_slurm_commands(monkeypatch):
    save_dataset("toy.npz")
    for directory in ("bin", "submitted"):
        Path(directory).mkdir()
    Path("queue").touch()
    for name, script in COMMANDS.items():
        Path("bin", name).write_text(f"#!/bin/sh\n{script}\n")
        Path("bin", name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path('bin').absolute()}:{os.environ['PATH']}")


def write_study(settings="", name="s"):
    Path("s.toml").write_text(STUDY.format(name=name, settings=settings))


def read_directives(number):
    lines = Path(f"submitted/{number}.sh").read_text().splitlines()
    return dict(shlex.split(line)[1].partition("=")[::2] for line in lines if line.startswith("#SBATCH"))


def test_exported_variables_neither_override_the_study_nor_hide_its_jobs(run, monkeypatch):
    kept = {"SBATCH_ACCOUNT": "lab", "SLURM_CONF": "site.conf"}
    hidden = ["SBATCH_PARTITION", "SBATCH_TIMELIMIT", "SBATCH_JOB_NAME", "SBATCH_MEM_PER_CPU", "SBATCH_QOS"]
    hidden += ["SQUEUE_STATES", "SCANCEL_NAME", "SRUN_CPUS_PER_TASK", "SLURM_CLUSTERS", "SLURM_MEM_PER_NODE"]
    for name, value in (kept | dict.fromkeys(hidden, "1")).items():
        monkeypatch.setenv(name, value)
    write_study("partition = 'gpu'\nmem = '8G'\nadditional_parameters.qos = false")
    assert run("study s.toml --slurm").err.count("submitted") == 3
    assert "submitted" not in run("study s.toml --slurm").err
    received = dict(line.partition("=")[::2] for line in Path("submitted/1.env").read_text().splitlines())
    assert {name: received[name] for name in [*kept, *hidden] if name in received} == kept
    assert all(name in os.environ for name in hidden)


def test_additional_parameters_omit_false_and_keep_the_studys_dependencies(run, refuses):
    write_study("additional_parameters = { exclusive = false, requeue = false, nice = 0, dependency = 'after:9' }")
    run("study s.toml --slurm")
    directives = read_directives(2)
    assert not {"--exclusive", "--requeue"} & directives.keys()
    assert (directives["--nice"], directives["--dependency"]) == ("0", "afterok:1,after:9")
    write_study("additional_parameters.job_name = 'mine'")
    assert "sets job-name, which a study sets itself" in refuses("study s.toml --slurm")


@pytest.mark.parametrize(("name", "output_directory"), [("run%j", "out"), ("s", "50%a/back\\slash")])
def test_slurms_placeholders_in_a_name_or_path_stay_text(name, output_directory, run):
    write_study(name=name)
    run("study s.toml --slurm --out", output_directory)
    output = Path(read_directives(3)["--output"])
    assert not {"%", "\\"} & set(str(output.parent))
    (expected,) = Path(output_directory).glob(f"jobs/report-{name}-*/slurm")
    assert output.parent.samefile(expected)
    assert (expected / "3_submitted.pkl").exists()
    assert "3 queued" in run("status s.toml --out", output_directory).out
