"""Alpha channels, EXIF orientation, and ImageNet's directory layouts."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from scipy.io import savemat

from ensbench import EnsbenchError
from ensbench.data.catalog import open_dataset
from ensbench.data.decoding import TORCHVISION_DECODING, Decoding, decode_image
from ensbench.data.feed import Feed
from ensbench.data.images import ArrayImages
from ensbench.data.preprocessing import Preprocessing
from ensbench.hashing import digest, file_digest
from tests.helpers import CPU, lively, only, plain_log_probs, save_photographs

ALPHA = np.tile(np.uint8([0, 255, 255, 0]), (4, 1))


def save_glyph(path, mode, level):
    """All pixels have the same colour, so the content is in the transparency alone."""
    if mode == "P":
        image = Image.fromarray(ALPHA // 255)
        image.putpalette([level] * 6)
        image.save(path, transparency=0)
    else:
        image = Image.new(mode, ALPHA.shape, (level,) * len(mode))
        image.putalpha(Image.fromarray(ALPHA))
        image.save(path, lossless=True, exact=True)


@pytest.mark.parametrize(("level", "background"), [(0, 255), (128, 255), (255, 0)])
@pytest.mark.parametrize(("mode", "path"), [("RGBA", "a.png"), ("LA", "a.png"), ("P", "a.png"), ("RGBA", "a.webp")])
def test_a_glyph_in_the_alpha_channel_is_composited_or_refused(mode, path, level, background):
    save_glyph(path, mode, level)
    expected = np.where(ALPHA, level, background)[..., None].repeat(3, 2)
    np.testing.assert_array_equal(decode_image(path, Decoding()), expected)
    with pytest.raises(EnsbenchError, match=f"{path}: has its content in the alpha channel only"):
        decode_image(path, TORCHVISION_DECODING)


def test_partial_transparency_is_blended():
    Image.new("RGBA", (2, 2), (100, 0, 200, 51)).save("a.png")
    assert decode_image("a.png", Decoding()).getpixel((0, 0)) == (224, 204, 244)
    assert decode_image("a.png", TORCHVISION_DECODING).getpixel((0, 0)) == (100, 0, 200)


def test_an_rgba_array_for_a_three_channel_network_is_refused_by_name():
    images = ArrayImages(np.zeros((2, 8, 8, 4), np.uint8), np.zeros(2, int))
    for channel_count in (1, 3):
        with pytest.raises(EnsbenchError, match=r"these have 4\. If the last one is alpha"):
            Feed(images, Preprocessing((8, 8), (0.5,) * channel_count, (0.2,) * channel_count, False, 8), CPU)


def save_rotated(image, path):
    """As a camera held upright stores it."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    image.transpose(Image.Transpose.ROTATE_90).save(path, exif=exif)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
def test_exif_orientation_is_applied(suffix):
    image = Image.linear_gradient("L").resize((32, 16)).convert("RGB")
    save_rotated(image, f"a.{suffix}")
    np.testing.assert_allclose(np.asarray(decode_image(f"a.{suffix}", Decoding()), int), image, atol=3)


@pytest.mark.parametrize("suffix", ["jpg", "png"])
@pytest.mark.parametrize("exif", [b"Exif\0\0damaged", b"Exif\0\0II*\0\xff\xff\0\0"])
@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
def test_damaged_exif_data_do_not_make_an_image_unreadable(exif, suffix):
    Path("photos/test/a").mkdir(parents=True)
    Image.new("RGB", (200, 6)).save(f"photos/test/a/0.{suffix}", exif=exif)
    images = open_dataset("photos", Path()).test
    assert (images.picture(0).size, images.digest) == ((200, 6), digest(images.fingerprints, images.labels))


def test_the_digest_of_files_changes_only_if_decoding_changes_their_pixels():
    save_photographs("photos", each=2)
    Image.new("RGBA", (50, 50), "red").save("photos/train/cat/opaque.png")
    save_rotated(Image.new("RGB", (50, 40)), "photos/val/cat/rotated.jpg")
    dataset = open_dataset("photos", Path())
    as_released = dataset.restrict_decoding(TORCHVISION_DECODING)
    for images in (dataset.train, as_released.train, as_released.test):
        assert images.digest == digest(list(map(file_digest, images.files)), images.labels)
    assert dataset.test.digest != as_released.test.digest


def test_a_checkpoint_is_evaluated_with_the_decoding_that_it_records(run):
    pixels = np.random.default_rng(0).integers(256, size=(6, 8, 8, 4), dtype=np.uint8)
    pixels[..., 3] = np.where(pixels[..., 3] > 100, 255, 0)
    for split in ("train", "test"):
        for index, array in enumerate(pixels):
            Path(f"icons/{split}/{index // 3}").mkdir(parents=True, exist_ok=True)
            save_rotated(Image.fromarray(array), f"icons/{split}/{index // 3}/{index}.png")
    run("train regular --dataset icons --model ConvNet --epochs 1 --mean 0.5 --std 0.2")
    network, saved = lively("ConvNet", 2), torch.load(only("*.pt"))
    torch.save(saved | {"state_dict": network.state_dict()}, "current.pt")
    for key in ("composite_alpha", "apply_exif", "crop_mode"):
        del saved["meta"]["preprocessing"][key]
    torch.save(saved | {"state_dict": network.state_dict()}, "released.pt")
    torch.save(network.state_dict(), "foreign.pt")
    colours = pixels[..., :3]
    for name, inputs in {
        "current": np.where(pixels[..., 3:], colours, 255),
        "released": np.rot90(colours, axes=(1, 2)),
        "foreign": colours,
    }.items():
        flags = f"--model ConvNet --image_size 8 --mean 0.5 --std 0.2 --logits_dir {name} --logs_dir {name}"
        run(f"eval deepens --dataset icons --checkpoints {name}.pt {flags}")
        expected = plain_log_probs(network, inputs.copy(), (0.5,) * 3, (0.2,) * 3)
        np.testing.assert_allclose(np.load(only(f"{name}/logits_*.npy")), expected, atol=1e-5)


@pytest.mark.parametrize("spec", ["ImageNet", "photos"])
@pytest.mark.parametrize("splits", [("train", "val"), ("val",)])
def test_val_is_used_when_test_is_unlabelled(spec, splits):
    save_photographs("photos", splits, each=1)
    save_photographs("photos", ["test"], ["unknown"], each=1)
    dataset = open_dataset(spec, Path("photos"))
    assert dataset.classes == ("cat", "dog")
    assert dataset.test.files.tolist() == ["photos/val/cat/0.jpg", "photos/val/dog/0.jpg"]


SYNSETS = ["n03", "n01", "n02", "n01"]  # of the validation images, in order


def write_kaggle_solution():
    rows = [f"ILSVRC2012_val_{index:08},{synset} 1 2 3 4 {synset} 5 6 7 8 " for index, synset in enumerate(SYNSETS, 1)]
    Path("LOC_val_solution.csv").write_text("\n".join(["ImageId,PredictionString", *reversed(rows)]))


def write_devkit():
    (directory := Path("flat/ILSVRC2012_devkit_t12/data")).mkdir(parents=True)
    synsets = np.array([(1, "n02"), (2, "n03"), (3, "n01"), (4, "n00")], [("ILSVRC2012_ID", object), ("WNID", object)])
    savemat(directory / "meta.mat", {"synsets": synsets[:, None]})
    (directory / "ILSVRC2012_validation_ground_truth.txt").write_text("2\n3\n1\n3\n")


def write_synset_list():
    Path("flat/imagenet_2012_validation_synset_labels.txt").write_text("\n".join(SYNSETS) + "\n")


@pytest.fixture
def sorted_imagenet():
    """Writes the same images to flat/val/ and, by class, to sorted/val/."""
    Path("flat/val").mkdir(parents=True)
    for index, synset in enumerate(SYNSETS, 1):
        Image.new("RGB", (8, 8), (60 * index, 0, 0)).save(path := f"flat/val/ILSVRC2012_val_{index:08}.JPEG")
        Path("sorted/val", synset).mkdir(parents=True, exist_ok=True)
        shutil.copy(path, f"sorted/val/{synset}")
    return open_dataset("ImageNet", Path("sorted"))


@pytest.mark.parametrize("write_labels", [write_kaggle_solution, write_devkit, write_synset_list])
def test_a_flat_or_partly_sorted_val_equals_a_sorted_one(write_labels, sorted_imagenet):
    write_labels()
    for _ in range(2):
        dataset = open_dataset("ImageNet", Path("flat"))
        assert (dataset.classes, dataset.test.digest) == (("n01", "n02", "n03"), sorted_imagenet.test.digest)
        Path("flat/val/n01").mkdir(exist_ok=True)
        shutil.copy("flat/val/ILSVRC2012_val_00000004.JPEG", "flat/val/n01")


def test_a_flat_val_without_usable_labels_names_the_remedy(sorted_imagenet, refuses):
    command = "eval deepens --dataset ImageNet --data_path flat"
    assert "Put the unpacked ILSVRC2012_devkit_t12/ or Kaggle's LOC_val_solution.csv in flat" in refuses(command)
    Path("flat/ILSVRC2012_validation_ground_truth.txt").write_text("2\n3\n1\n3\n")
    assert "meta.mat: no such file" in refuses(command)
    Path("flat/imagenet_2012_validation_synset_labels.txt").write_text("n03\n")
    assert "has 1 labels, and none for ILSVRC2012_val_00000002.JPEG" in refuses(command)
