"""Each fast path gives the plain path's answer on networks that it was not written for."""

from copy import deepcopy
from pathlib import Path

import pytest
import torch
from torch.nn import functional as F

from ensbench import AnchoredBatchEnsemble, LaplaceApproximation, VariationalEnsemble, VariationalRenyi
from ensbench.engine.runner import Runner
from ensbench.engine.variants import Variants
from ensbench.nets import shortcuts
from ensbench.nets.kronecker import kronecker_factors
from ensbench.nets.layers import treatable_layers
from tests import foreign_networks
from tests.helpers import into, same_evaluations, save_dataset, stir

pytestmark = pytest.mark.parametrize("name", ["Untraceable", "Reused", "Tied", "Skips"])


def network_and_images(name, outputs=3):
    torch.manual_seed(0)
    return stir(getattr(foreign_networks, name)(outputs)), torch.randn(20, 3, 8, 8)


def test_each_method_evaluates_as_it_does_with_no_fusion_reuse_or_shared_layers(name, run, monkeypatch):
    save_dataset("toy.npz", train=40, test=70)
    flags = f"--dataset toy.npz --model {foreign_networks.__file__}:{name} --device cpu"
    for recipe in ("regular --members 2", "swag", "vi", "batchens"):
        run(f"train {recipe} {flags} --epochs 3 --lr 0.01")

    def evaluate(folder):
        for method in ("deepens", "dropout", "onenet --aug_test", "swag", "vi", "batchens", "kfacl --scale 0.1"):
            run(f"eval {method} {flags} --n_samples 2 --repeats 1 {into(folder)}")

    evaluate("fast")
    monkeypatch.setattr(Runner, "fused", lambda *_: None)
    monkeypatch.setattr(Variants, "_agree", lambda *_: False)
    evaluate("plain")
    for log in [*Path("fast").glob("*.csv"), *Path("plain").glob("*.csv")]:
        log.unlink()  # a barely trained network's ranks and temperature would magnify rounding
    same_evaluations("fast", "plain")


def test_fusion_is_not_merely_given_up(name):
    network, images = network_and_images(name)
    assert (Runner(images[:2]).fused(network, torch.contiguous_format) is None) == (name == "Untraceable")


def test_training_shortcuts_give_the_plain_gradients(name, monkeypatch):
    monkeypatch.setattr(shortcuts, "FEWEST_VALUES_TO_FUSE", 1)
    network, images = network_and_images(name)
    network.train().to(memory_format=torch.channels_last)
    gradients = []
    for own, mode in ((deepcopy(network), torch.enable_grad()), (network, shortcuts.TrainingShortcuts(network))):
        torch.manual_seed(0)
        with torch.autocast("cpu", torch.bfloat16), mode:
            loss = F.cross_entropy(own(images.contiguous(memory_format=torch.channels_last)), torch.arange(20) % 3)
        loss.backward()
        gradients.append(torch.cat([each.grad.flatten() for each in own.parameters()]))
    assert (gradients[0] - gradients[1]).norm() < 0.05 * gradients[0].norm()  # bfloat16 has eight bits


def test_kronecker_factors_are_sums_over_every_call_of_a_layer(name):
    network, images = network_and_images(name)
    layers, labels = treatable_layers(network, images[:2]), torch.arange(20) % 3
    found = kronecker_factors(
        network, layers, [(images, labels)], lambda out, y: F.cross_entropy(out, y, reduction="sum")
    )
    calls = []
    for key, layer in layers.items():
        layer.register_forward_hook(
            lambda _, given, out, key=key: calls.append((key, given[0].detach(), out)) or out + 0
        )
    loss = F.cross_entropy(network(images), labels, reduction="sum")
    expected = {key: [0, 0] for key in layers}
    for (key, x, _), gradient in zip(calls, torch.autograd.grad(loss, [out for *_, out in calls]), strict=True):
        if x.ndim == 4:
            x = F.unfold(x, 3, padding=1).unflatten(1, (-1, 9)).permute(0, 3, 2, 1).flatten(2).flatten(0, 1)
        for side, rows in enumerate((F.pad(x, (0, 1), value=1.0), gradient.movedim(1, -1).flatten(0, -2))):
            expected[key][side] += rows.double().T @ rows.double()
    found = {key: [each.inputs[0], each.gradients[0]] for key, each in found.items()}
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("kind", [VariationalEnsemble, VariationalRenyi, LaplaceApproximation, AnchoredBatchEnsemble])
def test_an_estimators_one_pass_equals_its_models_one_by_one(name, kind):
    network, images = network_and_images(name, outputs=2)
    estimator, targets = kind(network), torch.arange(20) % 2
    estimator.fit((images, targets.float() if kind is AnchoredBatchEnsemble else targets), None, 1)
    members = estimator.members(images, 3, **{"linearised": False} if kind is LaplaceApproximation else {})
    expected = torch.stack([model(images) for model in estimator.sample_models(3)])
    torch.testing.assert_close(members, expected, rtol=1e-4, atol=1e-4)
