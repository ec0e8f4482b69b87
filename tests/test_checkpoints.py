"""Other people's checkpoints. The published ones are imitated from their description."""

import argparse
import errno
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from safetensors.torch import save_file

from benchmarks import plain_networks
from ensbench.store.discovery import find_checkpoints
from ensbench.store.files import atomic_write
from ensbench.store.pooling import pool
from ensbench.store.published import cifar_normalisation
from tests.helpers import final, lively, log_of, plain_log_probs, save_dataset, save_photographs
from tests.torch_files import save_sequential

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
CIFAR = (0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.2010)
FLAGS = "--model ConvNet --image_size 8 --mean 0.5 0.4 0.3 --std 0.2"


@pytest.mark.parametrize(
    ("model", "wrapper", "statistics"), [("VGG16BN", None, IMAGENET), ("PreResNet110", "model_state", CIFAR)]
)
def test_published_cifar_checkpoints_are_normalised_as_they_were_trained(model, wrapper, statistics, run):
    data, network = save_dataset("CIFAR10.npz", train=0, test=10, side=32, classes=10), lively(model, 10)
    weights = network.state_dict()
    content = {wrapper: weights, "epoch": 3, "lr": np.float64(0.1)} if wrapper else weights
    save_sequential(content, f"models/CIFAR10-{model}-cn-004-1563-1.pt")
    save_sequential(weights | {"fc.wlog_sigma": torch.zeros(1)}, f"models/CIFAR10-{model}-variational.pt")
    for other in (f"CIFAR10-Bayes{model}-1.pt", f"CIFAR10-SSE_{model}_run_1-1.pt", f"CIFAR100-{model}-1.pt", "a.npz"):
        Path("models", other).write_text("never opened")
    assert "from the paper's release" in run("eval deepens --dataset CIFAR10.npz").err
    expected = plain_log_probs(network, data["x_test"], *statistics)
    np.testing.assert_allclose(final(f"CIFAR10-{model}-deepens-1-1"), expected, rtol=1e-4, atol=1e-4)


def test_published_snapshots_have_their_own_normalisation():
    assert cifar_normalisation("VGG16BN", "csgld")["mean"] == (0.5071, 0.4867, 0.4408)
    assert cifar_normalisation("PreResNet110", "fge")["mean"] == IMAGENET[0]
    assert cifar_normalisation("WideResNet28x10", "swag")["mean"] == CIFAR[0]


def plain_on_folder(network, folder, transform):
    return plain_networks.predict(
        network, torch.utils.data.DataLoader(torchvision.datasets.ImageFolder(folder, transform))
    )


def test_published_imagenet_checkpoints(run):
    save_photographs("imagenet/raw-data", splits=["val"], each=1)
    network = lively("ResNet50", 2)
    weights = {f"module.{key}": value for key, value in network.state_dict().items()}
    save_sequential({"state_dict": weights, "arch": "resnet50"}, "models/ImageNet-ResNet50-cn-008--156-1.pth.tar")
    run("eval deepens --dataset ImageNet --data_path .")
    transform = torchvision.models.ResNet50_Weights.IMAGENET1K_V1.transforms()
    expected = plain_on_folder(network, "imagenet/raw-data/val", transform)
    np.testing.assert_allclose(final("ImageNet-ResNet50-deepens-1-1"), expected, rtol=1e-4, atol=1e-4)
    assert log_of("ImageNet-ResNet50-deepens-unnamed")[1]["splits"] == 2


def test_timm_says_how_images_are_prepared(run):
    import timm

    save_photographs(".", splits=["pets"], each=2)
    network = lively("timm:resnet10t", 2)
    save_file(network.state_dict(), "best.safetensors")
    assert (
        "images, from timm"
        in run("eval deepens --dataset pets --model timm:resnet10t --checkpoints best.safetensors").err
    )
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    expected = plain_on_folder(network, "pets", transform)
    np.testing.assert_allclose(final("pets-timm_resnet10t-deepens-1-1"), expected, atol=1e-4)


def test_own_files_under_any_names_need_flags_and_no_training_data(run, refuses):
    data = save_dataset("toy.npz", train=0)
    networks = [lively("ConvNet", 4, seed) for seed in range(3)]
    save_file(networks[0].state_dict(), "a.weights")
    torch.save({"model": networks[1].state_dict(), "args": argparse.Namespace(lr=1), "meta": {"by": "mmcv"}}, "b")
    torch.save({"state_dict": {f"net._orig_mod.{k}": v for k, v in networks[2].state_dict().items()}}, "c.ckpt")
    command = "eval deepens --dataset toy.npz --checkpoints a.weights b c.ckpt"
    assert "a.weights: does not say which architecture it is" in refuses(command)
    assert "Give --image_size, --mean, --std" in refuses(f"{command} --model ConvNet")
    assert "images, from flags: 8x8, mean 0.5 0.4 0.3, std 0.2 0.2 0.2" in run(f"{command} {FLAGS}").err
    expected = np.exp([plain_log_probs(each, data["x_test"], (0.5, 0.4, 0.3), (0.2,) * 3) for each in networks]).mean(0)
    np.testing.assert_allclose(np.exp(final("toy-ConvNet-deepens-3-1")), expected, atol=1e-6)


def test_a_papers_architecture_under_another_name_gets_no_guessed_normalisation(refuses):
    save_dataset("toy.npz")
    torch.save(lively("PreResNet110", 4).state_dict(), "mine.pt")
    assert "Give --image_size" in refuses("eval onenet --dataset toy.npz --model PreResNet110 --checkpoints mine.pt")


def test_bad_checkpoints_are_named_with_the_cause(checkpoints, refuses):
    weights = lively("ConvNet", 4).state_dict()
    torch.save(lively("ConvNet", 7).state_dict(), "seven.pt")
    torch.save({"fc.weight": torch.zeros(2)}, "other.pt")
    torch.save(weights | {"features.0.weight": weights["features.0.weight"] * np.nan}, "nan.pt")
    torch.save(lively("ConvNet", 4), "module.pt")
    torch.save(weights | {"features.0.wlog_sigma": torch.zeros(1)}, "vi.pt")
    later = torch.load(checkpoints[0])
    later["meta"]["format_version"] = 99
    torch.save(later, "later.pt")
    Path("empty.pt").touch()
    for name, cause in {
        "gone.pt": "no such file",
        "empty.pt": "cannot be read as a checkpoint",
        "seven.pt": "has 7 classes, but the data have 4",
        "other.pt": "is not a ConvNet",
        "nan.pt": "NaN",
        "module.pt": "holds pickled code",
        "vi.pt": "comes from vi training",
        "later.pt": "from a later ensbench",
    }.items():
        message = refuses(f"eval deepens --dataset toy.npz {FLAGS} --checkpoints {name}")
        assert message.startswith(f"{name}: ")
        assert cause in message
    checkpoints[1].write_bytes(checkpoints[1].read_bytes()[:5000])
    assert f"{checkpoints[1].name}: cannot be read" in refuses("eval deepens --dataset toy.npz")
    assert not Path("logs").exists()


def test_other_classes_or_another_order_are_refused(checkpoints, refuses):
    data = dict(np.load("toy.npz"))
    np.savez("toy.npz", **data, class_names=list("1023"))
    assert "has '1' as class 1, but toy has it as 0" in refuses("eval deepens --dataset toy.npz")
    save_dataset("toy.npz", classes=6)
    assert "has 4 classes, but toy has 6" in refuses("eval deepens --dataset toy.npz")


def test_published_snapshots_come_in_numeric_order_run_by_run():
    for run, snapshot in [(2, 1), (1, 10), (1, 9), (10, 1), (1, 1)]:
        torch.save({"w": torch.tensor([run, snapshot])}, f"CIFAR10-SSE_VGG16BN_run_{run}-{snapshot}.pt")
    runs = pool(find_checkpoints(Path(), "CIFAR10", "sse"), tag=None)
    assert [[each.path.stem.partition("_run_")[2] for each in run] for run in runs] == [
        ["1-1", "1-9", "1-10"],
        ["2-1"],
        ["10-1"],
    ]


def test_a_failed_write_leaves_the_old_file_and_names_it():
    def fill_the_disk():
        with atomic_write(Path("kept")) as file:
            file.write(b"half")
            raise OSError(errno.ENOSPC, "No space left on device")

    Path("kept").write_text("whole")
    with pytest.raises(OSError, match="kept"):
        fill_the_disk()
    assert {path.name: path.read_text() for path in Path().iterdir()} == {"kept": "whole"}
