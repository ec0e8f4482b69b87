"""Where one classifier's train, validation and test logits are: in one file, or in the BNNLR release's folders."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from ensbench.data.predictions import TENSORS, Saved, read_labels, read_predictions, read_split
from ensbench.errors import EnsbenchError, blaming, choose

Split = Literal["train", "valid", "test"]


@dataclass(frozen=True)
class LogitFiles:
    path: Path
    dataset: str
    net: str | None

    @classmethod
    def find(cls, data_dir: Path | None, dataset: str | None, net: str | None) -> Self:
        if dataset and dataset.lower().endswith((".npz", *TENSORS)):
            data_dir, dataset = (data_dir or Path()) / Path(dataset).expanduser(), None
        if data_dir is None:
            raise EnsbenchError("give --data_dir: an .npz file, or a folder together with --dataset and --model_net")
        if not data_dir.exists():
            raise EnsbenchError(f"{data_dir}: no such file or folder")
        if not data_dir.is_dir():
            return cls(data_dir, dataset or data_dir.stem, net)
        if not (dataset and net):
            raise EnsbenchError(f"{data_dir} is a folder, so --dataset and --model_net must say which logits to read")
        if (file := data_dir / f"{dataset}_{net}.npz").exists():
            return cls(file, dataset, net)
        folders = sorted(entry.name for entry in data_dir.iterdir() if entry.is_dir())
        if not folders:
            raise EnsbenchError(f"{data_dir}: has neither a folder {net}_{dataset} nor {file.name}")
        with blaming(data_dir):
            folder = choose(f"{net}_{dataset}", folders, "folder")
        return cls(data_dir / folder, folder[len(net) + 1 :], folder[: len(net)])

    @property
    def names(self) -> list[str]:
        return [self.dataset, *filter(None, [self.net])]

    def read(self, split: Split) -> Saved | None:
        if not self.path.is_dir():
            return read_split(self.path, split.removesuffix("id"))
        logits, labels = self._file("logit_prediction", split), self._file("true", split)
        if not (logits.exists() or labels.exists()):
            return None
        return Saved(read_predictions(str(logits)).members, read_labels(str(labels)).labels)

    def describe(self, split: Split) -> str:
        """For messages."""
        if self.path.is_dir():
            return str(self._file("logit_prediction", split))
        return f"{self.path}:{split.removesuffix('id')}_logits"

    def _file(self, what: str, split: Split) -> Path:
        return self.path / f"{self.dataset}_{self.net}_{what}_{split}.npy"
