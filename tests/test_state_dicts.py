"""Finding a network's weights under other libraries' containers and wrappers, and reading each file once."""

import os
import pickle
import weakref
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.optim.swa_utils import AveragedModel

from ensbench import EnsbenchError
from ensbench.pipeline.loading import fitted_weights
from ensbench.store import checkpoints as checkpoint_files
from ensbench.store import discovery
from ensbench.store.discovery import given_checkpoints
from ensbench.store.weights import weights_digest
from tests.helpers import final, lively, log_of, plain_log_probs, save_dataset
from tests.torch_files import save_sequential

EVALUATE = "eval deepens --dataset toy.npz --model ConvNet --image_size 8 --mean 0.5 --std 0.2 --repeats 1"


def add_prefix(prefix, weights):
    return {prefix + key: value for key, value in weights.items()}


def wrap_features(name, weights):
    return {key.replace("features.", f"features.{name}."): value for key, value in weights.items()}


def build_wrapped_contents(network, other):
    """`network`'s weights as various training scripts save them. `other` has the same keys and other values."""
    weights, class_weights = network.state_dict(), {"criterion.weight": torch.ones(4)}
    optimizer = {"state": {0: {"momentum_buffer": torch.zeros(3)}}, "param_groups": [{"params": [0]}]}
    with_recomputation = nn.ModuleDict({name: checkpoint_wrapper(child) for name, child in network.named_children()})
    return [
        wrap_features("_orig_mod", weights),
        add_prefix("module._orig_mod.", wrap_features("module", weights)),
        add_prefix("_fsdp_wrapped_module.", wrap_features("_fsdp_wrapped_module", weights)),
        dict(with_recomputation.named_parameters()) | dict(with_recomputation.named_buffers()),
        AveragedModel(network).state_dict(),
        weights | class_weights | {"features.0.total_ops": torch.zeros(1), "val_acc.correct": torch.tensor(3)},
        {"state_dict": add_prefix("model.", weights) | class_weights, "hyper_parameters": {"root": Path("/data")}},
        {"state_dict": add_prefix("model.", weights) | add_prefix("alias.", weights)},
        {"network": weights, "optimizer": optimizer, "model": {"name": "ConvNet"}},
        {"state": {"model": weights, "optimizers": [optimizer]}},
        {**weights, "epoch": 3, "best_acc": torch.tensor(0.9)},
        [weights, optimizer],
        {"student": weights, "teacher": other | {"features.99.weight": torch.ones(1)}},
        {"student": weights, "teacher": other | {"features.0.weight": torch.ones(1)}},
        {"state_dict": other, "state_dict_ema": add_prefix("module.", weights)},
        {"model": other, "model_ema": AveragedModel(network).state_dict()},
        {"model": weights, "model_ema": None, "ema": other},
        {"model": weights, "model_ema": {"shadow_params": list(other.values())}},
    ]


def test_every_wrapped_copy_loads_and_counts_once_under_the_digest_of_the_clean_file(run):
    data, network = save_dataset("toy.npz", train=0, test=20), lively("ConvNet", 4)
    contents = build_wrapped_contents(network, lively("ConvNet", 4, seed=1).state_dict())
    paths = [Path(f"{index}.pt") for index in range(len(contents))]
    for content, path in zip(contents, paths, strict=True):
        torch.save(content, path)
    for checkpoint in given_checkpoints(paths, "regular"):
        loaded = fitted_weights(checkpoint, network, "ConvNet", 4)
        torch.testing.assert_close(loaded, network.state_dict(), rtol=0, atol=0)
    assert run(f"{EVALUATE} --checkpoints", *paths).err.count("counts once") == len(paths) - 1
    assert list(log_of("toy-ConvNet-deepens-unnamed")[1]["checkpoints"]) == [weights_digest(network.state_dict())]
    expected = plain_log_probs(network, data["x_test"], (0.5,) * 3, (0.2,) * 3)
    np.testing.assert_allclose(final("toy-ConvNet-deepens-1-1"), expected, atol=1e-5)


@pytest.mark.parametrize("keys", [("state_dict", "state_dict_ema"), ("model", "model_ema", "state_dict_ema")])
def test_the_moving_average_is_chosen_as_by_timm_and_printed(keys, run):
    from timm.models import load_state_dict

    save_dataset("toy.npz", train=0, test=20)
    torch.save({key: lively("ConvNet", 4, seed).state_dict() for seed, key in enumerate(keys)}, "best.pth")
    output = run(f"{EVALUATE} --checkpoints best.pth").err
    assert f"come from state_dict_ema (the moving average, as timm loads it); not used: {keys[0]}" in output
    assert list(log_of("toy-ConvNet-deepens-unnamed")[1]["checkpoints"]) == [
        weights_digest(load_state_dict("best.pth"))
    ]


def test_an_ambiguous_file_is_refused_until_a_key_is_given(run, refuses):
    save_dataset("toy.npz", train=0, test=20)
    student, teacher = (lively("ConvNet", 4, seed).state_dict() for seed in range(2))
    for content, names in (
        ({"student": student, "teacher": teacher}, "student and teacher"),
        (student | add_prefix("ema.", teacher), "the top level and ema"),
        (student | add_prefix("module.", teacher), "the top level and module"),
        ({"state_dict": add_prefix("model.", student) | add_prefix("teacher.", teacher)}, "and state_dict.teacher"),
    ):
        torch.save(content, "both.pt")
        assert f"{names}: choose with --checkpoints FILE:KEY" in refuses(f"{EVALUATE} --checkpoints both.pt")
    assert "it has state_dict" in refuses(f"{EVALUATE} --checkpoints both.pt:teacher")
    run(f"{EVALUATE} --checkpoints both.pt:state_dict.teacher")
    assert list(log_of("toy-ConvNet-deepens-unnamed")[1]["checkpoints"]) == [weights_digest(teacher)]


@pytest.mark.parametrize("extra_key", ["features.99.weight", "head.weight"])
def test_a_larger_network_is_not_truncated_to_fit(extra_key):
    network = lively("ConvNet", 4)
    torch.save({"state_dict": add_prefix("model.", network.state_dict() | {extra_key: torch.ones(1)})}, "larger.pt")
    with pytest.raises(EnsbenchError, match=f"has an extra {extra_key}"):
        fitted_weights(given_checkpoints([Path("larger.pt")], "regular")[0], network, "ConvNet", 4)


def test_a_network_keeps_its_own_submodule_named_module():
    network = nn.ModuleDict({"module": nn.Linear(2, 2), "loss": nn.Linear(2, 2)})
    save_file(add_prefix("module.", network.state_dict()), "own.safetensors")
    loaded = fitted_weights(given_checkpoints([Path("own.safetensors")], "regular")[0], network, "own", 2)
    torch.testing.assert_close(loaded, network.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("retained_count", [4, 1])
def test_a_file_is_read_once_and_the_mapped_bytes_are_bounded(retained_count, run, monkeypatch):
    save_dataset("toy.npz", train=0, test=20)
    paths = [Path(f"models/toy-ConvNet-host-{index}.pt") for index in range(4)]
    for index, path in enumerate(paths):
        save_sequential(lively("ConvNet", 4, index).state_dict(), path)
    monkeypatch.setattr(discovery, "MAX_RETAINED_BYTES", (retained_count + 0.5) * paths[0].stat().st_size)
    read_counts, open_tensors, open_counts = Counter(), [], []

    def load_and_count(path, load_tensors=checkpoint_files.load_tensors, **options):
        content = load_tensors(path, **options)
        read_counts[path] += 1
        open_tensors.append(weakref.ref(content["features.0.weight"]))
        open_counts.append(sum(reference() is not None for reference in open_tensors))
        return content

    monkeypatch.setattr(checkpoint_files, "load_tensors", load_and_count)
    run(f"{EVALUATE} --repeats 3")
    assert [read_counts[path] for path in paths[:retained_count]] == [1] * retained_count
    assert max(open_counts) <= retained_count + 1


def test_a_file_that_changes_after_discovery_is_refused_and_other_ranks_get_no_tensors():
    torch.save(lively("ConvNet", 4).state_dict(), "last.pt")
    (checkpoint,) = given_checkpoints([Path("last.pt")], "regular")
    assert len(pickle.dumps(checkpoint)) < 1000
    os.utime("last.pt", (0, 0))
    with pytest.raises(EnsbenchError, match="was modified while it was in use"):
        checkpoint.read()


@pytest.mark.parametrize(
    ("name", "flags"), [("CIFAR10", ""), ("cifar10-10k", "--checkpoints ~/megares/cifar10-10k-VGG16BN-cn-0-1564.pt")]
)
def test_the_papers_file_names_and_normalisation_apply_to_a_subset_of_cifar(name, flags, run, refuses):
    data, network = save_dataset("cifar10-10k.npz", train=0, test=10, side=32, classes=10), lively("VGG16BN", 10)
    save_sequential(network.state_dict(), Path(f"~/megares/{name}-VGG16BN-cn-0-1564.pt").expanduser())
    assert "from the paper's release" in run(f"eval deepens --dataset=cifar10-10k.npz {flags}").err
    expected = plain_log_probs(network, data["x_test"], (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    np.testing.assert_allclose(final("cifar10-10k-VGG16BN-deepens-1-1"), expected, rtol=1e-4, atol=1e-4)
    np.savez("cifar10_reordered.npz", **data, class_names=list("bacdefghij"))
    assert "in alphabetical order" in refuses("eval deepens --dataset cifar10_reordered.npz")
