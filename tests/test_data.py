import pickle
import struct
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from scipy.io import savemat
from torchvision import transforms

from ensbench import EnsbenchError
from ensbench.data import feed as feed_module
from ensbench.data.augment import draw_shifts
from ensbench.data.catalog import open_dataset
from ensbench.data.feed import Feed
from ensbench.data.images import ArrayImages, FileImages, balanced_subset
from ensbench.data.preprocessing import IMAGENET_MEAN, IMAGENET_STD, Preprocessing
from tests.helpers import CPU, patterned, save_dataset, save_photographs

WHOLE = Preprocessing((32, 32), IMAGENET_MEAN, IMAGENET_STD, flip=True)
TO_TENSOR = transforms.Compose([transforms.ToTensor(), transforms.Normalize(IMAGENET_MEAN, IMAGENET_STD)])
HERE = Path()


def everything(feed, seed=None, batch=1000):
    order = torch.arange(len(feed.images))
    return torch.cat([views[0] for views in feed.batches(order, [len(part) for part in order.split(batch)], [seed])])


def test_bulk_augmentation_is_torchvisions_pad_crop_and_flip():
    images = ArrayImages(*patterned(40, side=32))
    expected = []
    for pixels, (top, left, mirrored) in zip(images.pixels, draw_shifts(5, 40, WHOLE).tolist(), strict=True):
        picture = transforms.functional.crop(transforms.Pad(4)(Image.fromarray(pixels)), top, left, 32, 32)
        expected.append(TO_TENSOR(transforms.functional.hflip(picture) if mirrored else picture))
    torch.testing.assert_close(everything(Feed(images, WHOLE, CPU), seed=5, batch=7), torch.stack(expected))


def test_every_shift_is_drawn_and_mirroring_can_be_off():
    assert len(draw_shifts(0, 5000, WHOLE).unique(dim=0)) == 9 * 9 * 2
    assert not draw_shifts(0, 5000, replace(WHOLE, flip=False))[:, 2].any()


def test_imagenet_is_streamed_as_torchvision_would_and_workers_change_nothing(monkeypatch):
    monkeypatch.setattr(feed_module, "MAX_CHUNK_SIZE", 2)
    save_photographs("imagenet/raw-data")
    images = open_dataset("imagenet", HERE).test
    assert isinstance(images, FileImages)
    photographs = replace(WHOLE, size=(28, 28), resize=32)
    steps = transforms.Compose([transforms.Resize(32), transforms.CenterCrop(28), TO_TENSOR])
    plain = torchvision.datasets.ImageFolder("imagenet/raw-data/val", steps)
    feed = Feed(images, photographs, CPU)
    torch.testing.assert_close(everything(feed), torch.stack([image for image, _ in plain]))
    assert images.labels.tolist() == plain.targets
    assert torch.equal(everything(feed, seed=1), everything(Feed(images, photographs, CPU, workers=2), seed=1, batch=3))
    assert not torch.equal(everything(feed, seed=1), everything(feed, seed=2))


def test_a_corrupt_image_is_named_from_a_worker(monkeypatch):
    monkeypatch.setattr(feed_module, "MAX_CHUNK_SIZE", 2)
    save_photographs(".")
    Path("val/dog/2.jpg").write_bytes(b"not a picture")
    with pytest.raises(EnsbenchError, match=r"^val/dog/2.jpg: cannot be read as an image[^\n]*$"):
        everything(Feed(open_dataset("ImageNet", HERE).test, WHOLE, CPU, workers=2), batch=2)


def test_small_grey_folders_are_kept_in_memory_and_strays_are_ignored():
    pixels, labels = patterned(12, classes=3, channels=1)
    for split in ("train", "test"):
        for number, (image, label) in enumerate(zip(pixels, labels, strict=True)):
            if (split, label) != ("test", 0):  # the other classes must keep their numbers
                Path(f"my set/{split}/c{label}").mkdir(parents=True, exist_ok=True)
                Image.fromarray(image[..., 0]).save(f"my set/{split}/c{label}/{number:02}.PNG")
    Path("my set/train/.ipynb_checkpoints").mkdir()
    for stray in ("Thumbs.db", "._00.png"):
        Path("my set/train/c0", stray).write_text("stray")
    dataset = open_dataset("my set/", HERE)
    assert (dataset.name, dataset.classes) == ("my set", ("c0", "c1", "c2"))
    assert np.array_equal(dataset.train.pixels, pixels[np.argsort(labels, kind="stable")])
    assert set(dataset.test.labels) == {1, 2}


def test_digits_are_embedded_and_never_mirrored():
    digits = open_dataset("DIGITS", HERE)
    assert (digits.name, len(digits.train), len(digits.test), digits.mirror) == ("Digits", 600, 1197, False)
    assert digits.train.pixels.max() == 255


def test_train_size_is_balanced_and_nested():
    images = ArrayImages(np.arange(200, dtype=np.uint8).reshape(200, 1, 1, 1), np.repeat([0, 1, 2], [100, 60, 40]))
    small, large = balanced_subset(images, 20), balanced_subset(images, 50)
    assert np.bincount(small.labels).tolist() == [10, 6, 4]
    assert set(small.pixels.ravel()) < set(large.pixels.ravel())
    with pytest.raises(EnsbenchError, match="only 200"):
        balanced_subset(images, 201)


def write_cifar(root, pixels, labels, *, hundred):
    kind = torchvision.datasets.CIFAR100 if hundred else torchvision.datasets.CIFAR10
    folder = root / kind.base_folder
    folder.mkdir(parents=True)
    batch = {
        "data": pixels.transpose(0, 3, 1, 2).reshape(-1, 3072),
        "fine_labels" if hundred else "labels": list(labels),
    }
    for name, _ in kind.train_list + kind.test_list:
        (folder / name).write_bytes(pickle.dumps(batch))
    (folder / kind.meta["filename"]).write_bytes(pickle.dumps({kind.meta["key"]: list("abcd")}))


@pytest.mark.parametrize("name", ["CIFAR10", "CIFAR100", "SVHN", "FashionMNIST"])
def test_named_sets_are_read_from_torchvisions_layout(name, monkeypatch):
    for module in (torchvision.datasets.cifar, torchvision.datasets.svhn):
        monkeypatch.setattr(module, "check_integrity", lambda path, md5=None: Path(path).exists())
    pixels, labels = patterned(6, side=28, channels=1) if name == "FashionMNIST" else patterned(6, side=32)
    root = Path("data", name.lower())
    if name == "SVHN":
        root.mkdir(parents=True)
        savemat(
            root / "test_32x32.mat", {"X": pixels.transpose(1, 2, 3, 0), "y": np.where(labels, labels, 10)[:, None]}
        )
    elif name == "FashionMNIST":
        (raw := root / name / "raw").mkdir(parents=True)
        for split in ("train", "t10k"):
            (raw / f"{split}-images-idx3-ubyte").write_bytes(struct.pack(">4i", 2051, 6, 28, 28) + pixels.tobytes())
            (raw / f"{split}-labels-idx1-ubyte").write_bytes(struct.pack(">2i", 2049, 6) + bytes(labels.tolist()))
    else:
        write_cifar(root, pixels, labels, hundred=name == "CIFAR100")
    dataset = open_dataset(name.lower(), Path("data"))
    assert np.array_equal(dataset.test.pixels, pixels)
    assert np.array_equal(dataset.test.labels, labels)
    assert dataset.mirror == (name != "SVHN")


def test_a_missing_set_is_downloaded_and_a_failure_is_one_line(monkeypatch, refuses):
    def offline(*_, **__):
        raise OSError("no network")

    monkeypatch.setattr(torchvision.datasets.CIFAR10, "download", offline)
    message = refuses("eval deepens --dataset cifar10 --data_path=~/d")
    assert "home/d/cifar10: CIFAR10 is missing or damaged, and downloading it failed (no network)" in message


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"x_train": np.zeros((200, 8, 8, 3), np.float32)}, "x_train must be uint8"),
        ({"x_train": np.zeros((200, 3, 8, 8), np.uint8)}, "channels last"),
        ({"y_train": np.zeros(199, int) + 3}, "200 images, but there are 199 labels"),
        ({"y_train": np.full(200, -1)}, "label -1 in y_train is out of range"),
        ({"x_train": np.zeros((200, 8, 8, 65), np.uint8)}, "65 channels (channels last), and the limit is 64"),
        ({"x_train": np.zeros((200, 8, 0, 3), np.uint8)}, "not (200, 8, 0, 3)"),
        ({"y_train": np.full(200, 10**6)}, "the limit is 1,000,000 classes"),
        ({"y_train": np.arange(200) % 4 + 1, "class_names": list("abcd")}, "labels look 1-based"),
        ({"y_train": np.full(200, np.nan)}, "label nan"),
        ({"y_test": np.full(150, 9)}, "label 9 in y_test is out of range for 4 classes"),
    ],
)
def test_a_bad_npz_is_named_with_the_cause(change, cause, refuses):
    np.savez("bad.npz", **save_dataset("bad.npz") | change)
    message = refuses("train regular --dataset bad.npz --model ConvNet")
    assert message.startswith("bad.npz: ")
    assert cause in message
