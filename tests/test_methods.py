"""The built-in methods through the commands: each member against the slow, obvious way to get it."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.special import log_softmax, logsumexp

from ensbench import build_network
from ensbench.methods import kfacl, swag
from ensbench.methods.batchens import RankOne
from ensbench.store.published import cifar_normalisation
from tests.helpers import (
    ROOT,
    environment,
    final,
    lively,
    log_of,
    only,
    plain_log_probs,
    save_dataset,
    save_photographs,
)

TRAINED = ("sse", "csgld", "fge", "swag", "vi", "batchens")
TOY = "--dataset toy.npz --model ConvNet"
OWN_NETWORK = """
from torch import nn

class Net(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 6, 4, 4), nn.BatchNorm2d(6), nn.ReLU(True), nn.Conv2d(6, 6, 1, groups=3))
        self.block = nn.TransformerEncoderLayer(6, 2, 8, batch_first=True)
        self.tied, self.twin, self.head = nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, classes)
        self.twin.weight = self.tied.weight

    def forward(self, x):
        x = self.stem(x).flatten(2).mT if x.sum() < 1e30 else None  # cannot be traced
        return self.head(self.twin(self.tied(self.block(x).mean(1))))
"""
LENET = """
from torch import nn

class Net(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.conv, self.norm, self.head = nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.LazyLinear(classes)

    def forward(self, x):
        return self.head(self.norm(self.conv(x)).relu().view(len(x), -1))
"""


def on_test_set(network, meta=None, **statistics):
    statistics = statistics or {key: meta["preprocessing"][key] for key in ("mean", "std")}
    return plain_log_probs(network, np.load("toy.npz")["x_test"], **statistics)


def mixture(members):
    return logsumexp(members, axis=0) - np.log(len(members))


def counting(monkeypatch, module, name):
    calls, original = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *arguments: calls.append(arguments) or original(*arguments))
    return calls


@pytest.mark.parametrize("method", [*TRAINED, "kfacl", "bnnlr"])
def test_a_users_network_on_photographs_with_and_without_augmentation(method, run):
    save_photographs("pets", each=5)
    Path("nets.py").write_text(OWN_NETWORK)
    common = f"{method} --dataset pets --model nets.py:Net --image_size 8 --num_workers 0"
    run(f"train {common} --epochs 2 --lr 0.01")
    own = " --gs_num 2" * (method == "kfacl")
    for flags in ("", "--aug_test"):
        report = run(f"eval {common} {flags} --n_samples 2{own}").err
    plain, augmented = (final(f"pets-nets_Net-{method}{suffix}-2-1") for suffix in ("", "_augment"))
    assert np.isfinite(plain).all()
    assert not np.allclose(plain, augmented)
    fixed = ["stem.1", "block.self_attn", "block.self_attn.out_proj", "block.norm1", "block.norm2", "tied", "twin"]
    layerwise = method in ("vi", "kfacl", "batchens")
    assert log_of(f"pets-nets_Net-{method}-unnamed")[1]["fixed_layers"] == fixed * layerwise
    assert ("2 Linear layers (tied, twin)" in report) == layerwise


@pytest.mark.parametrize("method", ["swag", "vi", "kfacl", "batchens"])
def test_a_lazy_network_that_flattens_grey_images_with_view(method, run):
    save_dataset("toy.npz", channels=1)
    Path("nets.py").write_text(LENET)
    run(f"train {method} --dataset toy.npz --model nets.py:Net --epochs 2")
    run(f"eval {method} --dataset toy.npz --model nets.py:Net --n_samples 2")
    assert log_of(f"toy-nets_Net-{method}-unnamed")[1]["fixed_layers"] == ["norm"] * (method != "swag")


@pytest.mark.parametrize("method", ["swag", "vi", "kfacl --scale 0.05"])
def test_draws_depend_on_the_seed_and_the_member_and_not_on_the_batch_or_the_cache(method, checkpoints, run):
    name = method.split()[0]
    run(f"train {name} {TOY} --epochs 6")

    def ensemble(size, flags=""):
        run(f"eval {method} {TOY} --repeats 1 --n_samples {size} {flags}")
        return final(f"toy-ConvNet-{name}-{size}-1")

    first, both = ensemble(1), ensemble(2)
    assert not np.allclose(first, both, atol=1e-4)
    np.testing.assert_allclose(ensemble(2, "--cache_gb 0 --batch_size 7"), both, atol=1e-5)
    assert not np.allclose(ensemble(1, "--seed 1"), first, atol=1e-4)


@pytest.mark.parametrize("method", ["sse", "csgld", "fge"])
def test_snapshots_are_members_in_numeric_order(method, run):
    save_dataset("toy.npz")
    run(f"train regular {TOY} --epochs 11")
    run(f"train {method} {TOY} --epochs 11 --cycles 11 --batch_size 100")
    run(f"eval {method} {TOY} --n_samples 10")
    network, members = build_network("ConvNet", 4), []
    for number in range(1, 11):
        saved = torch.load(only(f"models/*/toy-*_ConvNet_run_1-{number}.pt"))
        network.load_state_dict(saved["state_dict"])
        members.append(on_test_set(network, saved["meta"]))
    np.testing.assert_allclose(final(f"toy-ConvNet-{method}-10-1"), mixture(members), atol=1e-4, rtol=1e-4)


def test_batch_ensembles_members_are_those_that_it_trained(run):
    save_dataset("toy.npz")
    run(f"train batchens {TOY} --epochs 3 --ensemble_size 3")
    run(f"eval batchens {TOY}")
    saved = torch.load(only("models/toy-BatchEns_ConvNet-*.pt"))
    tiled = RankOne(**saved["meta"]["recipe"]).trained_form(lively("ConvNet", 4), torch.randn(2, 3, 8, 8))
    tiled.load_state_dict(saved["state_dict"])
    members = on_test_set(tiled, saved["meta"]).reshape(3, 150, 4)
    assert not np.allclose(members[0], members[1], atol=1e-2)
    np.testing.assert_allclose(final("toy-ConvNet-batchens-3-1"), mixture(members), atol=1e-4)


def test_swag_at_scale_zero_is_the_mean_with_its_own_batch_norm_which_is_cached(run, monkeypatch):
    save_dataset("toy.npz")
    run(f"train swag {TOY} --epochs 8 --batch_size 50")
    calls = counting(monkeypatch, swag, "estimate_norms")
    seen = counting(monkeypatch, torch.nn.functional, "batch_norm")
    run(f"eval swag {TOY} --scale 0 --n_samples 1 --norm_images 120")
    assert [len(arguments[0]) for arguments in seen if arguments[5] and arguments[0].shape[1] == 32] == [50] * 3

    saved, ((network, _),) = torch.load(only("models/*/toy-SWAG_ConvNet_run_1-1.pt")), calls
    assert {tuple(moments["deviations"].shape[:1]) for moments in saved["state"].values()} == {(4,)}
    torch.testing.assert_close(dict(network.named_parameters()), {k: v["mean"] for k, v in saved["state"].items()})
    assert not torch.allclose(network.features[1].running_mean, saved["state_dict"]["features.1.running_mean"])
    np.testing.assert_allclose(final("toy-ConvNet-swag-1-1"), on_test_set(network, saved["meta"]), atol=1e-4)
    run(f"eval swag {TOY} --scale 0 --n_samples 1 --norm_images 120 --aug_test")
    assert len(calls) == 1

    run(f"eval swag {TOY} --n_samples 2")  # each member must have the very weights that its batch norm was fitted to
    members = [on_test_set(network, saved["meta"]) for network, _ in calls[1:]]
    np.testing.assert_allclose(final("toy-ConvNet-swag-2-1"), mixture(members), atol=1e-4)


def test_published_swag_samples_and_variational_networks_load(run, refuses):
    save_dataset("toy.npz", side=32, train=8, test=12)
    shutil.copy("toy.npz", "CIFAR10.npz")
    Path("models").mkdir()
    networks = [lively("PreResNet110", 4, seed) for seed in range(2)]
    for number, network in enumerate(networks):
        torch.save(network.state_dict(), f"models/CIFAR10-SWAG_PreResNet110_run_1-{number}.pt")
    bayes = build_network("BayesPreResNet110", 4).state_dict()
    torch.save(
        {key: value - 30 for key, value in bayes.items()} | network.state_dict(), "models/CIFAR10-PreResNet110-0.pt"
    )
    members = [on_test_set(network, **cifar_normalisation("PreResNet110", "swag")) for network in networks]
    run("eval swag --dataset CIFAR10.npz")
    np.testing.assert_allclose(final("CIFAR10-PreResNet110-swag-2-1"), mixture(members), rtol=1e-3, atol=1e-3)
    assert "already drawn" in refuses("eval swag --dataset CIFAR10.npz --scale 1")
    run("eval vi --dataset CIFAR10.npz --n_samples 1")
    np.testing.assert_allclose(final("CIFAR10-PreResNet110-vi-1-1"), members[1], rtol=1e-3, atol=1e-3)


def test_kfacl_takes_the_papers_flags_and_fits_once(checkpoints, run, monkeypatch):
    fits = counting(monkeypatch, kfacl, "damped_roots")
    command = f"eval kfacl --file {checkpoints[0]} --data_path data {TOY} --N 2 --seed 1 --logits_dir out"
    run(f"{command} --scale 0")
    saved, network = torch.load(checkpoints[0]), build_network("ConvNet", 4)
    network.load_state_dict(saved["state_dict"])
    np.testing.assert_allclose(final("toy-ConvNet-kfacl-2-1", "out"), on_test_set(network, saved["meta"]), atol=1e-4)
    assert {arguments[1:] for arguments in fits} == {(200, 200 * 5e-4)}

    report = run(f"{command} --test_da --use_validation --scale_search --gs_low -2 --gs_high 2 --gs_num 3").err
    (tuned,) = log_of("toy-ConvNet-kfacl_augment-unnamed")[1]["tuned"]
    for half in tuned["halves"]:
        assert [scale for scale, _ in half["tried"]] == [0, 0.01, 1, 100]
        assert half["scale"] == max(half["tried"], key=lambda pair: pair[1])[0] < 100
    assert f"repeat 1: scale {tuned['halves'][0]['scale']:g} and" in report
    assert len(fits) == 6
    run(f"{command} --scale 0 --wd 15")
    assert fits[-1][2] == 15


def test_kfacl_noise_on_the_last_layer_has_the_spread_that_its_curvature_gives(run):
    """On a linear model the logits' noise is linear too, so one member shows the scale, λ and the data together."""
    arrays = save_dataset("toy.npz", side=1)
    Path("nets.py").write_text("from torch import nn\ndef make(n): return nn.Sequential(nn.Flatten(), nn.Linear(3, n))")
    run("train regular --dataset toy.npz --model nets.py:make --epochs 3 --wd 0.01")
    run("eval kfacl --dataset toy.npz --model nets.py:make --scale 2 --n_samples 400")
    saved = torch.load(only("models/*.pt"))
    weight, bias = (value.numpy() for value in saved["state_dict"].values())
    mean, std = (np.array(saved["meta"]["preprocessing"][key]) for key in ("mean", "std"))
    train, test = (
        np.c_[(arrays[key][:, 0, 0] / 255 - mean) / std, np.ones(len(arrays[key]))] for key in ("x_train", "x_test")
    )
    gradients = np.exp(log_softmax(train @ np.c_[weight, bias].T, 1)) - np.eye(4)[arrays["y_train"]]
    a, g = train.T @ train, gradients.T @ gradients
    ratio, contrast = np.trace(a) / np.trace(g), np.array([1, -1, 0, 0])
    a, g = a + np.sqrt(200 * 0.01 * ratio) * np.eye(4), g + np.sqrt(200 * 0.01 / ratio) * np.eye(4)
    expected = 2**2 * (contrast @ np.linalg.solve(g, contrast)) * np.einsum("ni,ij,nj->n", test, np.linalg.inv(a), test)
    members = np.stack([np.load(path)["log_probs"] for path in Path(".megacache/members").glob("*.npz")])
    assert len(members) == 400
    np.testing.assert_allclose((members @ contrast).var(0), expected, rtol=0.25)


def test_kfacl_presets(run, refuses, checkpoints):
    def scale(preset, dataset, model, augmented):
        return kfacl.KfacLaplace(preset=preset).settle(kfacl.Setting(dataset, model, None), augmented).scale

    assert scale("paper", "cifar10", "PreResNet110", False) == 0.213
    assert scale("paper", "ImageNet", "ResNet50", True) == 2.0
    run(f"eval kfacl {TOY} --preset cifar100-WideResNet28x10-aug --N 1 --repeats 1")
    assert log_of("toy-ConvNet-kfacl-unnamed")[1]["method_options"]["scale"] == 0.004
    assert "unknown preset 'toy-ConvNet'" in refuses(f"eval kfacl {TOY} --preset paper")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("train sse --epochs 3 --cycles 4", "--cycles must be from 1 to --epochs (3)"),
        ("train sse --cycles 0", "--cycles must be"),
        ("train csgld --momentum 0.9", "takes no --momentum"),
        ("train csgld --epochs 4 --sampling_epochs 3", "--sampling_epochs must be"),
        ("train fge --pretraining_epochs 3", "needs --start scratch"),
        ("train fge --low_lr 1", "--low_lr (1) must be"),
        ("train swag --epochs 3 --swa_start 3", "--swa_start must be"),
        ("train vi --wd 0", "positive --wd"),
        ("train batchens --ensemble_size 0", "--ensemble_size must be"),
        ("train sse --run 2 --members 3", "not both"),
        ("train sse --parent_tag x", "does not start from a regular network"),
        ("eval kfacl --scale 1 --scale_search", "only one of"),
        ("eval kfacl --scale nan", "--scale must be"),
        ("eval kfacl --gs_low 2", "in order"),
        ("eval swag --scale -1", "--scale must be"),
        ("eval vi", "Run `ensbench train vi`"),
    ],
)
def test_bad_flags_get_one_line(line, words, refuses):
    save_dataset("toy.npz")
    assert words in refuses(f"{line} {TOY}")


@pytest.mark.parametrize(
    ("script", "last", "method"),
    [("fge", [], "fge"), ("swag", [], "swag"), ("sse_mcmc", ["SSE"], "sse"), ("sse_mcmc", ["cSGLD"], "csgld")],
)
def test_scripts_take_the_papers_positional_arguments(script, last, method, run):
    save_dataset("toy.npz")
    arguments = ["toy.npz", "ConvNet", "3", "my weights", "data", *last, "--epochs", "2"]
    subprocess.run(["bash", ROOT / "train" / f"train_{script}.sh", *arguments], env=environment(), check=True)
    meta = torch.load(only("my weights/*/toy-*_ConvNet_run_3-1.pt"))["meta"]
    assert (meta["training"], meta["member"], meta["recipe"]["epochs"]) == (method, 3, 2)
    assert "members: 2 in" in run(f"eval {method} --dataset toy.npz --n_samples 2 --models_dir", "my weights").err


@pytest.mark.parametrize(
    "line", ["sse_mcmc CIFAR10 VGG16BN 1 a b SGLD", "sse_mcmc CIFAR10", "fge CIFAR10 VGG16BN 1 --lr 1"]
)
def test_scripts_refuse_an_unknown_method_or_too_few_arguments(line):
    script, *arguments = line.split()
    result = subprocess.run(["bash", ROOT / "train" / f"train_{script}.sh", *arguments], capture_output=True, text=True)
    assert (result.returncode, result.stderr.split()[:4]) == (
        2,
        ["usage:", "bash", f"train/train_{script}.sh", "DATASET"],
    )
