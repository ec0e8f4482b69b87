"""Study files: reading, planning, running here, and their status."""

import shutil
from pathlib import Path

import psutil
import pytest

from ensbench.engine.ranks import Ranks
from ensbench.options.study import StatusOptions
from ensbench.study.file import Slurm, find_study, read_study
from ensbench.study.planning import plan_jobs
from ensbench.study.running import run_job
from ensbench.study.slurm import _parameters
from tests.helpers import CPU, log_of, only, same_evaluations, save_dataset, saved_runs, start, until

SMALL = """
datasets = ["toy.npz"]
models = ["ConvNet"]
methods = ["deepens", "vi", "sse"]
networks = 2

[train]
epochs = 2
[eval]
n_samples = 2
"""
GATED = """
import os, time
from pathlib import Path
from ensbench import Method, Regular

class Gate(Regular):
    name, prefix = "gated", "Gated_"

    def after_epoch(self, run):
        with open("epochs.txt", "a") as file:
            print(os.getpid(), file=file)
        while Path("closed").exists():
            time.sleep(0.02)
        return False

class Gated(Method):
    name, recipe = "gated", Gate
"""


@pytest.fixture
def small():
    save_dataset("toy.npz", train=40)
    (path := Path("small.toml")).write_text(SMALL)
    return path


def jobs_of(name):
    return {job.name: job for job in plan_jobs(read_study(find_study(name), StatusOptions(study=name)))}


def ran(result):
    return sorted(line.split("] ")[1].split(":")[0] for line in result.err.splitlines() if line.startswith("["))


def test_a_study_gives_what_the_commands_give_and_then_has_nothing_to_do(small, run):
    first = run("study small.toml --devices cpu,cpu")
    assert len(ran(first)) == 8
    for method, members in (("deepens", 2), ("vi", 1), ("sse", 1)):
        flags = f"{method} --dataset toy.npz --model ConvNet --models_dir plain --devices cpu"
        run(f"train {flags} --epochs 2 --members {members}")
        run(f"eval {flags} --n_samples 2 --fname small --logs_dir plain --cache_dir plain")
    for path in Path(".megacache").glob("*.npy"):
        shutil.copy(path, "logs")
    same_evaluations("logs", "plain", 0)
    assert only("toy-ConvNet-dee.png").parent == Path("reports/small")
    again = run("study small.toml")
    assert (ran(again), again.out, "DEE" in first.out) == ([], first.out, True)
    assert "8 jobs, 8 done" in (status := run("status small.toml").out)
    assert (
        "training loss" in Path(next(line for line in status.splitlines() if " vi 1 " in line).split()[-1]).read_text()
    )


def test_only_what_a_change_touches_runs_again(small, run):
    run(command := "study small.toml --devices cpu")
    report = "report small tables"
    Path("logs/toy-ConvNet-sse-small.csv").unlink()
    assert ran(run(command)) == ["eval toy ConvNet sse plain", report]
    small.write_text(SMALL.replace("networks = 2", "networks = 3"))
    assert ran(run(command)) == ["eval toy ConvNet deepens plain", report, "train toy ConvNet regular 3"]
    small.write_text(SMALL + "[train.vi]\nbeta = 1")
    assert ran(run(command)) == [
        *("eval toy ConvNet deepens plain", "eval toy ConvNet vi plain", report, "train toy ConvNet vi 1")
    ]
    assert log_of("toy-ConvNet-vi-small")[1]["recipe"]["beta"] == 1
    assert len(log_of("toy-ConvNet-deepens-small")[1]["checkpoints"]) == 2
    save_dataset("toy.npz", train=40, seed=7)  # another test set
    assert [name.split()[0] for name in ran(run(command))] == ["eval"] * 3 + ["report"]
    save_dataset("toy.npz", train=44)
    assert len(ran(run(command))) == 8


def test_runs_that_were_trained_by_hand_count_as_done(small, run):
    run("train vi --dataset toy.npz --model ConvNet --epochs 2 --tag mine")
    run("train sse --dataset toy.npz --model ConvNet --epochs 3")
    assert "2 done, 6 waiting; 4 of 8 epochs left" in run("study small.toml --dry_run").out
    assert not Path("jobs").exists()
    trained = [name for name in ran(run("study small.toml")) if name.startswith("train")]
    assert trained == ["train toy ConvNet regular 2", "train toy ConvNet sse 1"]


def test_a_nan_blocks_only_what_needs_it_and_an_unsuitable_method_is_skipped(small, run):
    Path("nets.py").write_text("from torch.nn import *\ndef flat(n): return Sequential(Flatten(), Linear(192, n))")
    text = SMALL.replace('"vi"', '"dropout"').replace("ConvNet", "nets.py:flat")
    small.write_text(text + "[train.sse]\nlr = 1e30")
    assert "1 job failed, such as train toy nets_flat sse 1, which kept 2" in run("study small.toml", expect=1).err
    rows = {" ".join(line.split()[:5]): line for line in run("status small.toml").out.splitlines()}
    assert " NaN " in rows["train toy nets_flat sse 1"]
    assert "diverged" in rows["train toy nets_flat sse 1"]
    assert "blocked" in rows["eval toy nets_flat sse plain"]
    assert "skipped" in rows["eval toy nets_flat dropout plain"]
    assert " done " in rows["eval toy nets_flat deepens plain"]
    small.write_text(text)
    assert "sse" in run("study small.toml").out


def test_a_job_that_waited_refuses_missing_needs_and_changed_code(small):
    text = "from torch.nn import *\ndef flat(n): return Sequential(Flatten(), Linear(192, n), Identity())"
    Path("nets.py").write_text(text)
    small.write_text(SMALL.replace("ConvNet", "nets.py:flat"))
    jobs = jobs_of("small.toml")

    def message(name):
        record = run_job(jobs[name.replace(" ", " toy nets_flat ", 1)], Ranks(CPU))
        return record.state, record.message

    assert message("train regular 1") == ("done", "")
    assert message("eval deepens plain") == ("failed", "needs train toy nets_flat regular 2, which is not done")
    Path("nets.py").write_text(text.replace("Identity", "Tanh"))
    assert "nets.py:flat has changed" in message("train regular 2")[1]
    Path("nets.py").write_text(text)
    save_dataset("toy.npz", train=44)
    assert "toy.npz has changed" in message("train regular 2")[1]


def test_the_report_takes_up_a_baseline_that_comes_later(small, run):
    small.write_text(SMALL.replace('"deepens", "vi", "sse"', '"dropout"'))
    assert "with no DEE" in run("study small.toml").out
    run("eval deepens --dataset toy.npz")
    assert "against toy-ConvNet-deepens-unnamed" in run("study small.toml").out


@pytest.mark.parametrize(
    ("gres", "gpus"), [(None, 2), ("gpu", 1), ("gpu:a100", 1), ("tmp:9,gpu:a100:4", 4), ("tmp:9", 2)]
)
def test_a_slurm_job_has_a_rank_for_each_gpu(gres, gpus):
    parameters = _parameters(Slurm(gres=gres, gpus_per_node=2), [])
    assert (parameters["ntasks_per_node"], parameters["gpus_per_node"]) == (gpus, 2 if gpus == 2 else None)


def gated(runs):
    Path("own.py").write_text(GATED)
    Path("small.toml").write_text(
        SMALL.replace('"deepens", "vi", "sse"', '"own.py:Gated"').replace("networks = 2", f"runs = {runs}")
    )
    Path("closed").touch()
    Path("epochs.txt").touch()


def epochs():
    return Path("epochs.txt").read_text().split()


def test_two_launches_share_a_study_and_a_killed_job_is_run_again(small, run):
    gated(3)
    launches = [start("-m", "ensbench", "study", small, "--devices", "cpu") for _ in range(2)]
    until(lambda: len(epochs()) == 2)
    assert "2 running, 3 waiting" in run("status small.toml").out
    worker = psutil.Process(int(epochs()[0]))
    victim, survivor = launches if launches[0].pid in [each.pid for each in worker.parents()] else launches[::-1]
    victim.kill()
    victim.communicate()
    assert "was killed or cancelled" in until(lambda: (out := run("status small.toml").out).count("1 running") and out)
    Path("closed").unlink()
    assert "with no DEE: found no deepens log" in survivor.communicate(timeout=60)[0]
    assert (survivor.returncode, len(epochs()), len(saved_runs("models"))) == (0, 3 * 2 + 1, 3)


def test_a_worker_that_dies_fails_its_job_alone(small):
    gated(2)
    launch = start("-m", "ensbench", "study", small, "--devices", "cpu")
    psutil.Process(int(until(epochs)[0])).kill()
    Path("closed").unlink()
    output = launch.communicate(timeout=60)[0]
    assert (launch.returncode, "failed; was killed by SIGKILL" in output, len(saved_runs("models"))) == (1, True, 1)


def test_the_papers_grids_need_no_data_to_be_planned(run):
    jobs = jobs_of("cifar100")
    assert jobs["train CIFAR100 VGG16BN regular 100"].epochs == 400
    assert [need.name for need in jobs["train CIFAR100 PreResNet110 vi 3"].needs] == [
        "train CIFAR100 PreResNet110 regular 3"
    ]
    assert not jobs["train CIFAR100 VGG16BN fge 1"].needs
    assert len(jobs["eval CIFAR100 PreResNet164 kfacl augmented"].needs) == 5
    assert {name.split()[2] for name in jobs if " dropout " in name} == {"VGG16BN", "WideResNet28x10do"}
    assert all(list(jobs).index(need.name) < place for place, job in enumerate(jobs.values()) for need in job.needs)
    assert len(jobs_of("cifar10")) == len(jobs)
    assert jobs_of("cifar10-fast")["train CIFAR10 FastNet regular 100"].epochs == 36
    assert f"{50 * 130 + 50 * 45 + 5 * 98 + 5 * 45:,} epochs left" in run("study imagenet --dry_run").out
    assert jobs_of("imagenet")["train ImageNet ResNet50 sse 1"].slurm.gpus_per_node == 4


def test_overrides_apply_in_order_and_a_recipe_is_shared(small):
    small.write_text(
        SMALL.replace('["deepens", "vi", "sse"]', '["dropout", "vi", "kfacl"]').replace(
            '["ConvNet"]', '["ConvNet", "vgg16"]'
        )
        + """kfacl.wd = 3
        [train.kfacl]
        lr = 1
        [[override]]
        models = "VGG16"
        methods = "regular"
        without_runs = 1
        train = { epochs = 7, image_size = 32 }
        [[override]]
        datasets = "CIFAR10"
        skip = true
        """
    )
    with pytest.warns(UserWarning, match="an override is for CIFAR10"):
        jobs = jobs_of("small.toml")
    regular, vgg = jobs["train toy ConvNet regular 1"], jobs["train toy VGG16 regular 2"]
    assert (regular.epochs, repr(regular.options.lr), vgg.epochs, vgg.options.image_size) == (2, "1.0", 7, (32,))
    assert jobs["eval toy ConvNet dropout plain"].needs == jobs["train toy ConvNet vi 1"].needs == (regular,)
    assert (jobs["train toy VGG16 vi 2"].needs, jobs["train toy VGG16 vi 2"].options.lr) == ((vgg,), None)
    assert (jobs["eval toy VGG16 kfacl plain"].own, jobs["eval toy VGG16 dropout plain"].own) == ({"wd": 3.0}, {})


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("networks", "netwroks", "unknown key 'netwroks'. Did you mean networks?"),
        ("epochs", "epohcs", "[train]: unknown key 'epohcs'. Did you mean epochs?"),
        ("epochs", "vi.cycles", "[train] of vi: unknown key 'cycles'"),
        ("epochs", "sgw.epochs", "unknown method 'sgw'"),
        ("epochs", "members", "members follows from the key runs"),
        ("epochs = 2", 'epochs = "2"', 'epochs is "2": should be a valid integer'),
        ("epochs = 2", "epochs = 0", "--epochs must be at least 1"),
        ("epochs = 2", "sse.cycles = -1", "toy ConvNet sse: --cycles must be from 1"),
        ("epochs = 2", "networks = 2", "belongs at the top of the file"),
        ("networks = 2", "networks = 1_000_000", "should be less than or equal to 20000"),
        ("networks = 2", "runs = 20_000", "more than 20,000 jobs"),
        ('"vi"', '"swga"', "Did you mean swag?"),
        ('"vi"', '"SSE"', "the same name"),
        ('models = ["ConvNet"]', "", "names no models"),
        ("[eval]", "[slurm]\npartiton = 'a'\n[eval]", "[slurm]: unknown key 'partiton'. Did you mean partition?"),
        ("[eval]", "[[override]]\nmodels = 'ConvNot'\n[eval]", "Did you mean ConvNet?"),
        ("[eval]", "[[override]]\nskip = true\n[eval]", "skips everything"),
        ("networks = 2", "lr = 2", "It belongs under [train]"),
        ("epochs = 2", "train_size = 41", "only 40 training images"),
        ("[eval]", "[slurm]\ntime = '4:00:00'\n[eval]", "in minutes"),
        ("[eval]", "[[override]]\nmethods = 'deepens'\nruns = 5\n[eval]", "is networks"),
        ("[eval]", "[[override]]\nmethods = 'regular'\nnetworks = 5\n[eval]", "regular is a recipe"),
        ("[eval]", "[eval", "cannot be read as TOML"),
    ],
)
def test_a_mistake_in_a_file_is_refused_before_anything_runs(old, new, words, small, refuses):
    small.write_text(SMALL.replace(old, new))
    message = refuses("study small.toml")
    assert message.startswith("small.toml: ")
    assert words in message
    assert sorted(map(str, Path().iterdir())) == ["small.toml", "toy.npz"]


def test_a_file_from_windows_gives_the_same_jobs(small):
    Path("saved.toml").write_text('name = "small"' + SMALL, "utf-8-sig", newline="\r\n")
    assert [job.folder for job in jobs_of("saved.toml").values()] == [
        job.folder for job in jobs_of(small.name).values()
    ]


def test_slurm_must_be_there(small, refuses, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert "needs Slurm's sbatch" in refuses("study small.toml --slurm")
