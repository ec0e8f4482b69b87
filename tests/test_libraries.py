"""Networks and transforms equal those of torchvision and timm. Published weights are replaced by generated ones."""

import re
import sys
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from torch import nn
from torchvision import models

from ensbench import EnsbenchError, build_network
from ensbench.data.catalog import open_dataset
from ensbench.data.feed import Feed
from ensbench.data.preprocessing import Preprocessing
from ensbench.nets.catalog import find_architecture
from ensbench.options.benchmark import EvalOptions
from ensbench.pipeline.preprocessing import for_checkpoint
from tests.helpers import CPU, lively, log_of, only, plain_log_probs, save_dataset, stir

pytestmark = pytest.mark.filterwarnings("ignore:The default weight initialization")


def publish_weights(monkeypatch, state_dict):
    monkeypatch.setattr(models.WeightsEnum, "get_state_dict", lambda *_, **__: state_dict)


def test_densenets_weights_load_under_their_published_keys(monkeypatch):
    expected = stir(models.densenet121()).state_dict()
    published = {
        re.sub(r"(denselayer\d+\.(?:norm|conv))([12])", r"\1.\2", key): value
        for key, value in expected.items()
        if not key.endswith("num_batches_tracked")
    }
    publish_weights(monkeypatch, published)
    actual = build_network("torchvision:densenet121", 3, pretrained=True).state_dict()
    assert actual.pop("classifier.weight").shape == (3, 1024)
    assert [key for key in actual if not torch.equal(actual[key], expected[key])] == ["classifier.bias"]


def test_weights_that_do_not_fit_are_an_error(monkeypatch):
    publish_weights(monkeypatch, {"features.0.weight": torch.zeros(64, 3, 3, 3)})
    with pytest.raises(EnsbenchError, match="building the network failed"):
        build_network("torchvision:squeezenet1_1", 3, pretrained=True)


@pytest.mark.parametrize("name", models.list_models(models, include=["*vit*", "googlenet", "inception_v3"]))
def test_constructor_arguments_are_those_that_torchvisions_weights_imply(name, monkeypatch):
    """These are the builders that set more than num_classes when they are given weights."""

    class Recorder(SimpleNamespace):
        def load_state_dict(self, _):
            pass

    module = models.get_model_builder(name).__module__
    class_name = {"goo": "GoogLeNet", "inc": "Inception3", "max": "MaxVit", "vit": "VisionTransformer"}[name[:3]]
    monkeypatch.setattr(sys.modules[module], class_name, Recorder)
    publish_weights(monkeypatch, {})
    arguments = find_architecture(f"torchvision:{name}").pretrained_arguments
    expected, actual = vars(models.get_model(name, weights="DEFAULT")), vars(models.get_model(name, **arguments))
    for key in expected.keys() - {"num_classes", "init_weights", "aux1", "aux2"}:
        assert ({"aux_logits": True} | actual)[key] == expected[key]


def test_a_pretrained_googlenet_is_trained_and_evaluated_as_the_library_builds_it(run, refuses, monkeypatch):
    publish_weights(monkeypatch, stir(models.googlenet(init_weights=False)).state_dict())
    monkeypatch.setattr(nn.init, "trunc_normal_", lambda *_, **__: None)  # it takes most of a build's time
    pixels = save_dataset("toy.npz", train=4, test=4, side=16)["x_test"]
    flags = "--dataset toy.npz --model torchvision:googlenet --image_size 16"
    run(f"train regular {flags} --pretrained --epochs 1 --lr 1e-9")
    saved, network = torch.load(only("*.pt")), models.get_model("googlenet", weights="DEFAULT")
    torch.testing.assert_close(
        saved["state_dict"]["inception5b.branch1.conv.weight"], network.inception5b.branch1.conv.weight
    )
    network.fc = nn.Linear(1024, 4)
    network.load_state_dict(saved["state_dict"])
    expected = plain_log_probs(network.eval(), pixels, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    run("eval deepens --dataset toy.npz --logits_dir own")
    torch.save(saved["state_dict"], "foreign.pth")
    command = f"eval deepens {flags} --checkpoints foreign.pth"
    assert "transform_input=True" in refuses(command)
    run(f"{command} --mean 0.5 --std 0.5 --logits_dir foreign")
    for directory in ("own", "foreign"):
        np.testing.assert_allclose(np.load(only(f"{directory}/logits_*.npy")), expected, atol=1e-5)


def test_a_checkpoint_cannot_choose_other_constructor_arguments():
    with pytest.raises(EnsbenchError, match=r"expected a subset of \{\}, got \{'checkpoint_path': 'a'\}"):
        find_architecture("timm:resnet18").with_arguments({"checkpoint_path": "a"})


def test_mnasnet_loads_a_state_dict_without_version_metadata():
    network, expected = build_network("torchvision:mnasnet0_5", 2), dict(models.mnasnet0_5(num_classes=2).state_dict())
    network.load_state_dict(expected)
    assert all(torch.equal(value, expected[key]) for key, value in network.state_dict().items())


def test_fbnetc_is_rebuilt_with_the_epsilon_of_its_pretrained_form(monkeypatch):
    monkeypatch.setattr(timm.models._builder, "load_pretrained", lambda *_, **__: None)
    architecture = find_architecture("timm:fbnetc_100")
    with torch.device("meta"):
        rebuilt = architecture.with_arguments(architecture.pretrained_arguments).build(2)
        assert (
            rebuilt.bn1.eps == timm.create_model("fbnetc_100", pretrained=True).bn1.eps != architecture.build(2).bn1.eps
        )


@pytest.mark.parametrize("image_size", [(), (50,), (40, 56)])
@pytest.mark.parametrize(
    "name",
    [
        "resnet18.a1_in1k",
        "convnext_tiny.fb_in22k_ft_in1k_384",  # squash
        "vit_base_patch16_sapiens2.fb",  # squash, non-square
        "deepseek_vit_412m.deepseek_v4_flash_vision_exp",  # border
        "volo_d4_448.sail_in1k",  # a crop larger than the resized image
    ],
)
def test_a_timm_models_inputs_are_those_of_its_own_transform(name, image_size):
    Path("photos/test/a").mkdir(parents=True)
    generator = np.random.default_rng(0)
    images = [
        Image.fromarray(generator.integers(256, size=(*size, 3), dtype=np.uint8)) for size in ((37, 90), (71, 45))
    ]
    for index, image in enumerate(images):
        image.save(f"photos/test/a/{index}.png")
    options, dataset = (
        EvalOptions(method="deepens", dataset="photos", image_size=image_size),
        open_dataset("photos", Path()),
    )
    foreign = SimpleNamespace(meta=None)
    preprocessing = for_checkpoint(options, dataset, find_architecture(f"timm:{name}"), foreign, 3)[0]
    arguments = {"input_size": (3, image_size[0], image_size[-1])} if image_size else {}
    transform = timm.data.create_transform(
        **timm.data.resolve_data_config(arguments, asdict(timm.get_pretrained_cfg(name)))
    )
    expected = torch.stack(list(map(transform, images)))
    torch.testing.assert_close(Feed(dataset.test, preprocessing, CPU).head(2), expected, rtol=0, atol=1e-5)


def test_whole_images_are_logged_with_the_filter_that_resizes_them(run):
    pixels, network = save_dataset("toy.npz", train=0, test=8)["x_test"], lively("timm:resnet10t", 4)
    assert timm.get_pretrained_cfg("resnet10t").interpolation == "bicubic"
    torch.save(network.state_dict(), "a.pt")
    run("eval deepens --dataset toy.npz --model timm:resnet10t --checkpoints a.pt --image_size 16")
    logged = log_of("toy-timm_resnet10t-deepens-unnamed")[1]["preprocessing"]
    inputs = torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255
    inputs = nn.functional.interpolate(inputs, logged["size"], mode=logged["interpolation"])
    mean, std = (torch.tensor(logged[key])[:, None, None] for key in ("mean", "std"))
    expected = network((inputs - mean) / std).log_softmax(1).detach()
    np.testing.assert_allclose(np.load(only("logits_*.npy")), expected, atol=1e-5)
    assert Preprocessing(**logged | {"interpolation": "bicubic"}).interpolation == "bilinear"  # as 0.6.0 stored it
