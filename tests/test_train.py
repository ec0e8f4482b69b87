import subprocess
import sys
from copy import deepcopy
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision

from benchmarks import plain_networks
from ensbench import Regular, build_network
from ensbench.data.feed import Feed
from ensbench.data.images import ArrayImages
from ensbench.data.preprocessing import Preprocessing
from ensbench.engine.recipe import Run, Setting
from ensbench.engine.training import Trainer
from tests.helpers import CPU, ROOT, environment, patterned, same_weights, save_dataset, save_photographs

TRAIN = "train regular --dataset toy.npz --model ConvNet"


def files(folder="models"):
    return sorted(Path(folder).rglob("*.pt"))


def test_the_loop_takes_the_steps_of_plain_sgd():
    class Recording(Feed):
        def batches(self, order, sizes, seeds):
            views = list(super().batches(order, sizes, seeds))
            self.seen = [
                (images, labels) for (images,), labels in zip(views, self.labels[order].split(sizes), strict=True)
            ]
            return iter(views)

    feed = Recording(ArrayImages(*patterned(41)), Preprocessing((8, 8), (0.5,) * 3, (0.2,) * 3, flip=True), CPU)
    torch.manual_seed(0)
    network = build_network("ConvNet", 4)
    network.classifier[0].p = network.classifier[3].p = 0
    plain = deepcopy(network)
    next(Trainer(network, Regular(epochs=2, lr=0.01, wd=0.1, batch_size=20), feed, 0, "float32").epochs())
    assert [len(labels) for _, labels in feed.seen] == [20, 21]
    plain_networks.train_epoch(plain, feed.seen, torch.optim.SGD(plain.parameters(), 0.01, 0.9, weight_decay=0.1))
    torch.testing.assert_close(network.state_dict(), plain.state_dict(), rtol=1e-4, atol=1e-5)


def test_schedules():
    def rates(recipe, *steps):
        return [recipe.rate(Run(None, 1, steps_per_epoch=10, step=step)) for step in steps]

    assert rates(Regular(epochs=10, lr=1, wd=0), 0, 50, 70, 90, 99) == pytest.approx([1, 1, 0.505, 0.01, 0.01])
    imagenet = Regular(**Regular.defaults(Setting("ImageNet", "ResNet50", 10)))
    assert rates(imagenet, 299, 300, 600, 1299) == pytest.approx([1, 0.1, 0.01, 1e-4])


@pytest.mark.parametrize(
    ("architecture", "expected"),
    [("VGG16BN", (400, 0.05, 5e-4)), ("PreResNet164", (300, 0.1, 3e-4)), ("WideResNet28x10", (300, 0.1, 5e-4))],
)
def test_the_papers_recipes_are_the_defaults(architecture, expected):
    recipe = Regular(**Regular.defaults(Setting("CIFAR100", architecture, 50_000)))
    assert (recipe.epochs, recipe.lr, recipe.wd, recipe.batch_size, recipe.momentum) == (*expected, 128, 0.9)


def test_members_are_seeded_by_their_number_and_never_trained_twice(checkpoints, run):
    run(f"{TRAIN} --epochs 6 --members 2 --models_dir again")
    assert all(map(same_weights, files("again"), checkpoints, strict=False))
    assert not same_weights(*checkpoints[:2])
    moved = checkpoints[0].rename("models/renamed.pt")
    assert run(f"{TRAIN} --epochs 6 --members 4").err.count("training loss") == 1
    assert len(files()) == 4
    assert torch.load(moved)["meta"]["member"] == 1


def test_seed_epochs_and_train_size_take_effect(checkpoints, run):
    run(f"{TRAIN} --epochs 6 --seed 1 --models_dir seeded")
    assert not any(same_weights(files("seeded")[0], other) for other in checkpoints)
    run(f"{TRAIN} --epochs 2 --train_size 100 --batch_size 25 --models_dir short")
    meta = torch.load(files("short")[0])["meta"]
    assert (meta["train_size"], meta["cost"]["epochs"], meta["cost"]["steps"]) == (100, 2, 8)


def test_eight_launches_share_the_work(checkpoints):
    command = [sys.executable, "-m", "ensbench", *f"{TRAIN} --epochs 6 --members 8 --models_dir shared".split()]
    launches = [subprocess.Popen(command, env=environment(), stderr=subprocess.PIPE, text=True) for _ in range(8)]
    reports = [launch.communicate()[1] for launch in launches]
    assert [launch.returncode for launch in launches] == [0] * 8
    assert "".join(reports).count("training loss") == len(files("shared")) == 8
    assert all(map(same_weights, files("shared"), checkpoints, strict=False))


def test_divergence_stops_the_run_and_leaves_no_checkpoint(checkpoints, refuses):
    assert "member 1: training diverged in epoch" in refuses(f"{TRAIN} --lr 1e12 --models_dir wild")
    assert not files("wild")


def test_a_tag_never_covers_two_recipes(checkpoints, run, refuses):
    run(f"{TRAIN} --epochs 1 --tag mine")
    assert "another recipe" in refuses(f"{TRAIN} --epochs 2 --tag mine")
    assert "already has the tag 'mine'" in refuses(f"{TRAIN} --epochs 1 --tag other")
    assert "toy-ConvNet-mine-seed0-2.pt" in run(f"{TRAIN} --epochs 1 --members 2").err


def test_a_skipped_first_step_leaves_no_momentum(monkeypatch):
    monkeypatch.setattr(torch, "empty_like", torch.ones_like)  # what uninitialised memory might hold
    network, scaler = torch.nn.Linear(5, 5), torch.amp.GradScaler("cpu")
    before = network.weight.detach().clone()
    (optimizer,) = Regular(epochs=1, lr=1, wd=0).optimizers(Run(network, 1, 1))
    for gradient in (torch.inf, 0):
        scaler.scale(gradient * network(torch.ones(5)).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    assert torch.equal(network.weight, before)


def test_pretrained_keeps_the_body_and_the_librarys_normalisation(run, refuses, monkeypatch):
    published = torchvision.models.resnet18().state_dict()
    monkeypatch.setattr(torchvision.models.WeightsEnum, "get_state_dict", lambda *_, **__: published)
    save_dataset("toy.npz", train=8, channels=1)
    run(
        "train regular --dataset toy.npz --model torchvision:resnet18 --pretrained --epochs 1 --lr 1e-9 --image_size 32"
    )
    saved = torch.load(files()[0])
    torch.testing.assert_close(saved["state_dict"]["layer2.0.conv1.weight"], published["layer2.0.conv1.weight"])
    assert saved["state_dict"]["fc.weight"].shape == (4, 512)
    assert saved["meta"]["preprocessing"]["mean"] == (0.485, 0.456, 0.406)
    assert "no pretrained weights" in refuses(f"{TRAIN} --pretrained")


def test_a_users_network_is_checked_before_training(checkpoints, refuses):
    Path("mine.py").write_text(
        "from torch import nn\ndef make(n): return nn.Sequential(nn.Flatten(), nn.Linear(192, 9))"
    )
    assert "gives [2, 9] for 2 images, but the data have 4" in refuses(
        "train regular --dataset toy.npz --model mine.py:make"
    )


@pytest.mark.parametrize(
    ("script", "flags", "name"),
    [
        ("train_cifar.sh", "--dataset toy.npz --arch ConvNet --method regular", "toy-ConvNet-"),
        ("train_imagenet.sh", "--method=regular --data_path . --image_size 32", "ImageNet-ResNet50-"),
    ],
)
def test_shell_scripts_pass_their_flags_on(script, flags, name, run):
    save_dataset("toy.npz")
    save_photographs(".")
    command = [
        "bash",
        ROOT / "train" / script,
        *flags.split(),
        "--epochs",
        "1",
        "--lr",
        "0.001",
        "--models_dir",
        "my nets",
    ]
    subprocess.run(command, env=environment(), check=True)
    assert files("my nets")[0].name.startswith(name)
    dataset = "toy.npz" if name.startswith("toy") else "ImageNet"
    run(f"eval onenet --dataset {dataset} --data_path . --models_dir", "my nets")
    assert np.load(f".megacache/logits_{name}onenet-{100 if name.startswith('toy') else 50}-1.npy").ndim == 2


def test_a_users_data_are_flipped_only_on_request(run):
    save_dataset("toy.npz", train=8, test=8)
    assert "never mirrors" in run(f"{TRAIN} --dry_run").err
    assert "augmentation mirrors" in run(f"{TRAIN} --epochs 1 --flip yes --tag flipped").err
    assert "augmentation mirrors" in run("eval onenet --dataset toy.npz --aug_test --n_samples 2").err
    assert "tag flipped were trained with flips; give --flip yes" in run(f"{TRAIN} --epochs 1 --dry_run").err


def test_a_recipe_keeps_the_id_that_a_release_stored(run):
    meta = torch.load(ROOT / "tests/format_1/Digits-tiny_make-old-seed0-1.pt")["meta"]
    flags = [word for key, value in meta["recipe"].items() for word in (f"--{key}", value)]
    model = f"{ROOT}/tests/format_1/tiny.py:make"
    output = run(
        f"train regular --dataset Digits --dry_run --train_size {meta['train_size']} --model", model, *flags
    ).err
    assert f"tag {meta['recipe_id'][:8]}" in output
