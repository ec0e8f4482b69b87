"""A real Slurm, whose node has two CPUs and no GPU."""

import re
import shutil
import subprocess
import time
from pathlib import Path

import pytest
import torch

from tests.cluster.conftest import shell
from tests.helpers import ROOT, environment, log_of, same_evaluations, save_dataset, save_photographs, saved_runs, until

pytestmark = pytest.mark.usefixtures("slurm")

# It saves at every epoch, and waits in the third for as long as the file `closed` exists.
METHOD = """
import time
from pathlib import Path

from ensbench import Method
from ensbench.methods.csgld import LangevinCycles
from ensbench.pipeline import training_job

training_job.SECONDS_BETWEEN_SAVES, training_job.MOST_TIME_SPENT_SAVING = 0, float("inf")

class Gate(LangevinCycles):
    name, prefix = "gated", "Gated_"

    def after_epoch(self, run):
        while run.epoch == 3 and Path("closed").exists():
            Path("waiting").touch()
            time.sleep(0.1)
        return super().after_epoch(run)

class Gated(Method):
    name, recipe, members_per_checkpoint = "gated", Gate, 1
"""
WAIT_IN_A_STEP = """
    def after_step(self, run):
        while run.step == 9 and Path("closed").exists():
            time.sleep(0.1)
"""
STUDY = """
datasets = "toy.npz"
models = "ConvNet"
methods = {methods}
networks = 2
train = {{ epochs = 4, lr = 0.01, precision = "float32" }}
eval.n_samples = 2
[slurm]
gpus_per_node = 0
cpus_per_task = 1
"""


@pytest.fixture(autouse=True)
def files(monkeypatch):
    save_dataset("toy.npz", train=100)
    Path("own.py").write_text(METHOD)
    for name, value in environment().items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    yield
    shell("scancel --user=root")


def write_study(methods, more=""):
    Path("s.toml").write_text(STUDY.format(methods=methods) + more)


def drained():
    until(lambda: not shell("squeue --noheader"), 300)


def requeued(number):
    """Lets the job go on once Slurm has ended it."""
    until(lambda: shell(f"squeue --noheader --format=%T --jobs={number}").strip() in ("PENDING", ""), 200)
    Path("closed").unlink()


def pre_empt():
    shell("sbatch --partition=urgent --ntasks=2 --wrap", "sleep 3")


def same_as_here(run, error):
    run("study s.toml --out here --devices cpu")
    torch.testing.assert_close(saved_runs("models"), saved_runs("here/models"), rtol=error, atol=error)
    same_evaluations(".megacache", "here/.megacache", error)


def test_a_study_with_a_job_requeued_midway_ends_as_one_run_here(run):
    write_study(["own.py:Gated", "deepens", "vi"])
    Path("closed").touch()
    submitted = run("study s.toml --slurm").err
    assert re.search(r"submitted train toy ConvNet regular 1,2 as Slurm job \d+", submitted)
    assert "submitted" not in run("study s.toml --slurm").err
    until(Path("waiting").exists)
    status = run("status s.toml").out
    assert re.search(r"report s tables +queued +Slurm job \d+, pending \(Dependency\)", status)
    number = re.search(r"gated 1 +running .* Slurm job (\d+)", status)[1]
    shell(f"scontrol requeue {number}")
    requeued(number)
    drained()
    assert "8 jobs, 8 done" in run("status s.toml").out
    assert "resuming after epoch 2" in next(Path("jobs").glob("train-*gated*/1.out")).read_text()
    assert "DEE" in run("study s.toml --slurm").out
    same_as_here(run, 0)


@pytest.mark.parametrize("cause", ["pre-emption", "time-out"])
def test_a_job_of_two_ranks_is_requeued_by_itself(cause, run):
    write_study(
        ["own.py:Gated"], "ntasks_per_node = 2\n" + "train = { time = 2, signal_delay_s = 40 }" * (cause == "time-out")
    )
    Path("closed").touch()
    number = re.search(r"Slurm job (\d+)", run("study s.toml --slurm").err)[1]
    until(Path("waiting").exists)
    if cause == "pre-emption":
        pre_empt()
    requeued(number)
    drained()
    assert "3 jobs, 3 done" in run("status s.toml").out
    assert "resuming after epoch 2" in next(Path("jobs").glob("train-*/1.out")).read_text()
    assert "2 ranks of cpu" in next(Path("jobs").glob("eval-*/plain.out")).read_text()
    same_as_here(run, 1e-3)


def test_exported_variables_and_special_characters_do_not_change_a_study(run, monkeypatch):
    Path(directory := '100%a \\ it\'s #1 "%x"').mkdir()
    write_study(["onenet"], "partition = 'usual'\nadditional_parameters = { exclusive = false, hold = true }")
    Path("s.toml").write_text('name = "run%j"' + Path("s.toml").read_text())
    exported = {"SBATCH_PARTITION": "none", "SBATCH_JOB_NAME": "other", "SQUEUE_STATES": "CD", "SRUN_OUTPUT": "other"}
    with monkeypatch.context() as patch:
        for name, value in exported.items():
            patch.setenv(name, value)
        numbers = re.findall(r"Slurm job (\d+)", run("study s.toml --slurm --out", directory).err)
        assert "submitted" not in run("study s.toml --slurm --out", directory).err
    shell(f"scontrol release {','.join(numbers)}")
    drained()
    assert "3 jobs, 3 done" in run("status s.toml --out", directory).out
    assert len(list(Path(directory).glob("jobs/*/slurm/*_0_log.out"))) == 3


def test_failures_leave_the_queue_and_are_told_apart(run, refuses):
    write_study(["own.py:Gated", "sse"], "[[override]]\nmethods = 'sse'\ntrain.lr = 1e30")
    Path("closed").touch()
    number = re.search(r"gated 1 as Slurm job (\d+)", run("study s.toml --slurm").err)[1]
    until(Path("waiting").exists)
    shell(f"scancel {number}")
    drained()
    status = run("status s.toml").out
    assert "1 failed, 1 NaN, 3 blocked" in status
    assert "CANCELLED" in Path(re.search(r"was killed or cancelled; see (\S+)", status)[1]).read_text()
    write_study(["sse"], "partition = 'none'")
    assert "invalid partition" in refuses("study s.toml --slurm")


def test_a_cancelled_task_stops_just_what_needs_it_and_an_edit_withdraws_old_evaluations(run):
    hold = "train.additional_parameters.hold = true\n"
    write_study(["vi"], hold + "[[override]]\nruns = 2")
    first = run("study s.toml --slurm").err
    regular, vi_1, vi_2 = re.findall(r"submitted train .* job (\d+)", first)
    shell(f"scancel {regular}_1")
    shell(f"scontrol release {regular}_0,{vi_1}")
    until(lambda: re.search(r"vi 1 +done", run("status s.toml").out), 200)
    assert re.search(r"regular 2 +failed +was killed or cancelled", run("status s.toml").out)
    write_study(["vi"], "[[override]]\neval.n_samples = 3")
    run("study s.toml --slurm")
    subprocess.run(["scontrol", "release", vi_2])
    drained()
    assert "4 jobs, 4 done" in run("status s.toml").out
    assert (len(saved_runs("models")), log_of("toy-ConvNet-vi-s")[0]["n_samples"].max()) == (2, 3)

    write_study(["deepens"], hold)
    old = re.search(r"submitted eval .* job (\d+)", run("study s.toml --slurm").err)[1]
    write_study(["deepens"], "[[override]]\nnetworks = 1")
    second = run("study s.toml --slurm").err
    assert f"cancelled Slurm jobs {old} " in second
    shell(second.partition("To end them: ")[2].splitlines()[0])
    drained()


@pytest.mark.parametrize("cause", ["pre-emption", "time-out"])
def test_a_job_whose_workers_decode_files_is_requeued_once(cause, run):
    save_photographs("toy", each=100)
    Path("own.py").write_text(METHOD.replace("    def after_epoch", WAIT_IN_A_STEP + "    def after_epoch"))
    text = (
        STUDY.format(methods=["own.py:Gated"])
        .replace("toy.npz", "./toy")
        .replace("cpus_per_task = 1", "cpus_per_task = 2")
    )
    Path("s.toml").write_text(text + "train.time = 2" * (cause == "time-out"))
    Path("closed").touch()
    number = re.search(r"Slurm job (\d+)", run("study s.toml --slurm").err)[1]
    until(lambda: list(Path().rglob("*.resume")))
    if cause == "pre-emption":
        time.sleep(3)  # for the epoch in which it waits
        pre_empt()
    requeued(number)
    drained()
    assert "3 jobs, 3 done" in run("status s.toml").out
    output = "".join(path.read_text() for path in Path("jobs").glob("train-*/**/*.out"))
    assert (output.count("Calling checkpoint method"), output.count("resuming after")) == (cause == "time-out", 1)


@pytest.mark.parametrize("cause", ["pre-emption", "time-out"])
def test_the_sbatch_template_is_requeued_and_resumes(cause, run):
    text = (ROOT / "utils" / "imagenet.sbatch").read_text()
    Path("job.sbatch").write_text(text.replace("#SBATCH --gpus-per-node=4\n", ""))
    flags = "own.py:Gated --dataset toy.npz --arch ConvNet --epochs 4 --lr 0.01 --precision float32"
    Path("closed").touch()
    resources = f"--nodes=1 --cpus-per-task=2 --time={3 if cause == 'time-out' else 60} --export=ALL,RANKS_PER_NODE=2"
    number = shell(f"sbatch --parsable {resources} job.sbatch {flags}").strip()
    until(Path("waiting").exists)
    if cause == "pre-emption":
        pre_empt()
    requeued(number)
    drained()
    assert re.search(r"(?s)2 ranks of cpu.*resuming after epoch 2", Path(f"slurm-{number}.out").read_text())
    shutil.move("models", "slurm")
    run(f"train {flags}")
    torch.testing.assert_close(saved_runs("slurm"), saved_runs("models"), rtol=1e-3, atol=1e-3)
