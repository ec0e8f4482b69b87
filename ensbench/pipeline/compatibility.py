"""Whether a checkpoint's metadata allows it to be evaluated with this architecture, on these data."""

from contextlib import suppress

from ensbench.data.catalog import BUILT_IN
from ensbench.data.dataset import Dataset
from ensbench.data.images import Images, balanced_subset
from ensbench.engine.devices import CPU
from ensbench.errors import EnsbenchError, blaming
from ensbench.hashing import digest
from ensbench.nets.catalog import Architecture
from ensbench.store.cache import Cache
from ensbench.store.checkpoints import Meta
from ensbench.store.discovery import Checkpoint

# Public data sets share a few images between their splits, which neither threshold counts as a leak.
MIN_SHARED_SAMPLE_IMAGES, MIN_SHARED_TEST_FRACTION = 3, 0.002
MAX_COMPARED_IMAGES = 100_000


def check_compatible(checkpoint: Checkpoint, architecture: Architecture, dataset: Dataset) -> None:
    """Refuses a checkpoint of another model, or with another number or order of classes."""
    if (meta := checkpoint.meta) is None:
        return
    with blaming(checkpoint.path):
        # A user's file may have been renamed.
        if meta.model.rpartition(".py:")[2] != architecture.spec.rpartition(".py:")[2]:
            raise EnsbenchError(f"is a {meta.model}, not a {architecture.spec}")
        if len(meta.classes) != len(dataset.classes):
            raise EnsbenchError(f"has {len(meta.classes)} classes, but {dataset.name} has {len(dataset.classes)}")
        indices = {name: index for index, name in enumerate(meta.classes)}
        for index, name in enumerate(dataset.classes):
            if indices.get(name, index) != index:
                raise EnsbenchError(f"has {name!r} as class {indices[name]}, but {dataset.name} has it as {index}")


def find_caveats(checkpoint: Checkpoint, architecture: Architecture, dataset: Dataset, cache: Cache) -> dict[str, str]:
    """What may be intended, but may also invalidate the results. A log records these, and every table marks them."""
    if (meta := checkpoint.meta) is None:
        return {}
    code_changed = meta.model_source != architecture.source_digest
    caveats = {
        "trained_on_test_images": _describe_leak(meta, dataset, cache),
        "model_code_changed": f"the code of {architecture.spec} has changed since it was trained" * code_changed,
        "classes_renamed": _describe_renamed_class(meta, dataset),
    }
    return {key: text for key, text in caveats.items() if text}


def read_training_images(dataset: Dataset, meta: Meta | None) -> Images:
    """The images that the checkpoint of `meta` was trained on, or an error if `dataset` has others."""
    images = dataset.train
    if meta:
        images = balanced_subset(images, meta.train_size) if meta.train_size < len(images) else images
        if images.digest != meta.train_data:
            raise EnsbenchError(f"the training images of {dataset.name} are not the ones it was trained on")
    return images


def _describe_leak(meta: Meta, dataset: Dataset, cache: Cache) -> str:
    """From the metadata's sample of training images, and then, for a user's own data, from all of them."""
    test, sample = dataset.test, set(meta.train_sample)
    if (shared_count := len(sample.intersection(test.fingerprints))) >= MIN_SHARED_SAMPLE_IMAGES:
        return f"was trained on test images: the test set holds {shared_count} of a sample of {len(sample)}"

    def count_shared_images() -> dict[str, int]:
        trained = set(read_training_images(dataset, meta).fingerprints)
        return {"count": sum(fingerprint in trained for fingerprint in test.fingerprints)}

    if dataset.name not in BUILT_IN and meta.train_size <= MAX_COMPARED_IMAGES:
        with suppress(EnsbenchError):  # the training split is absent or has changed
            key = digest("shared images", meta.train_data, test.digest)
            shared_count = cache.state(key, count_shared_images, CPU)["count"]
            if shared_count >= MIN_SHARED_TEST_FRACTION * len(test):
                return f"was trained on test images: {shared_count:,} of the {len(test):,} are in its training set"
    return ""


def _describe_renamed_class(meta: Meta, dataset: Dataset) -> str:
    for index, (trained, tested) in enumerate(zip(meta.classes, dataset.classes, strict=True)):
        if trained.lower() != tested.lower() and str(index) not in (trained, tested):
            return f"calls class {index} {trained!r}, but {dataset.name} calls it {tested!r}"
    return ""
