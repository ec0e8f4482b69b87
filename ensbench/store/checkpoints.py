"""Checkpoints: writing ours, and reading ours or anyone's."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from ensbench.data.pickles import PickledObject
from ensbench.data.preprocessing import Preprocessing
from ensbench.data.tensors import build_pickled_code_error, load_tensors, write_tensors
from ensbench.errors import EnsbenchError, reading
from ensbench.hashing import digest
from ensbench.store.files import atomic_write, check_format
from ensbench.store.state_dicts import CONTAINER_KEYS, SavedTensors
from ensbench.store.weights import Weights, weights_digest

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Meta:
    """Released files hold these fields: add to them only with defaults, or with a migration."""

    dataset: str
    classes: tuple[str, ...]
    train_data: str  # a digest
    train_size: int
    train_sample: tuple[str, ...]  # fingerprints of a few training images, to notice them in a test set
    architecture: str
    model: str  # as `--model` takes it
    model_source: str  # a digest of a user's own code, or empty
    pretrained: bool
    preprocessing: Preprocessing
    training: str  # the recipe's name
    recipe: dict[str, Any]
    recipe_id: str  # a digest of the data, model and recipe; checkpoints are pooled only if it is the same
    tag: str
    seed: int
    package_version: str
    member: int = 1
    snapshot: int = 0  # from 1, where a run leaves many checkpoints
    final: bool = True
    cost: dict[str, Any] = field(default_factory=dict)  # of the run, up to this checkpoint
    model_arguments: dict[str, Any] = field(default_factory=dict)  # constructor arguments that pretrained weights imply
    format_version: int = FORMAT_VERSION


def save_tensors(path: Path, content: dict[str, Any], *, sole_writer: bool = True) -> None:
    """A `sole_writer` holds the lock of the run that `path` belongs to."""
    with atomic_write(path, sole_writer=sole_writer) as file:
        write_tensors(content, file)


def save_checkpoint(path: Path, network: nn.Module, meta: Meta, state: dict[str, Any]) -> None:
    weights = {key: value.cpu().contiguous() for key, value in network.state_dict().items()}
    kept = {"state": tree_map_only(Tensor, Tensor.cpu, state)} if state else {}
    save_tensors(path, {"state_dict": weights, "meta": asdict(meta), **kept})


@dataclass(frozen=True)
class Contents:
    """A parsed checkpoint. Its tensors are memory-mapped, so none of their bytes is read until it is used."""

    saved: SavedTensors
    meta: Meta | None
    state: dict[str, Any]  # what one of ours holds beside its weights

    def compute_digest(self, weights: Weights) -> str:
        """Of `weights`, which are selected from `saved`, and of any `state`."""
        if not self.state:
            return weights_digest(weights)
        tensor_digests = tree_map_only(Tensor, lambda tensor: weights_digest({"": tensor}), self.state)
        return digest(weights_digest(weights), digest(tensor_digests))


def read_checkpoint(path: Path) -> tuple[Weights, Meta | None]:
    contents = read_contents(path)
    return contents.saved.get_default_weights(), contents.meta


def checkpoint_digest(path: Path) -> str:
    contents = read_contents(path)
    return contents.compute_digest(contents.saved.get_default_weights())


def split_file_key(path: Path) -> tuple[Path, str]:
    """`FILE:KEY` names the tensors under the dotted path KEY of FILE. The key is empty for a plain path."""
    name, separator, key = path.name.rpartition(":")
    return (path.with_name(name), key) if name and separator and not path.exists() else (path, "")


def read_contents(path: Path) -> Contents:
    file, key = split_file_key(path)
    with reading(path, "a checkpoint"):
        content = load_tensors(file, align=False)
        fields = content if isinstance(content, Mapping) else {}
        if meta := _parse_meta(fields.get("meta")):
            _check_not_pickled(tree_leaves(state := fields.get("state", {})))
            return Contents(SavedTensors.from_content(fields["state_dict"]), meta, state)
        saved = SavedTensors.from_content(content)
        if key:
            saved = saved.restrict(key)
        elif saved.containers == ("",):
            _check_not_pickled([fields.get(name) for name in CONTAINER_KEYS])
        if not saved.tensors:
            raise EnsbenchError(f"holds {type(content).__name__} without named tensors, expected a state dict")
        return Contents(saved, None, {})


def _check_not_pickled(values: list[Any]) -> None:
    for value in values:
        if isinstance(value, PickledObject):
            raise build_pickled_code_error(value.name)


def _parse_meta(fields: Any) -> Meta | None:
    if not isinstance(fields, dict) or "recipe_id" not in fields:  # other libraries write a "meta" too
        return None
    check_format(fields["format_version"], FORMAT_VERSION)
    return Meta(**{**fields, "preprocessing": Preprocessing(**fields["preprocessing"])})
