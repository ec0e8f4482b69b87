"""Writers for the formats that earlier versions of torch and Python produced."""

import io
import pickle
import struct
import tarfile
from collections import OrderedDict
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch


class Python2Pickler(pickle._Pickler):
    """Writes text and bytes as Python 2's `str`, and an OrderedDict as a call with a list of its items."""

    def save_string(self, value):
        data = value.encode() if isinstance(value, str) else value
        self.write(pickle.BINSTRING + struct.pack("<i", len(data)) + data)

    dispatch = pickle._Pickler.dispatch | {str: save_string, bytes: save_string}

    def reducer_override(self, value):
        if type(value) is OrderedDict:
            return OrderedDict, ([list(item) for item in value.items()],), vars(value) or None
        return NotImplemented


PYTHON_2_PICKLE = SimpleNamespace(
    __name__="pickle",
    Pickler=Python2Pickler,
    dump=lambda value, file, protocol: Python2Pickler(file, protocol).dump(value),
)


def save_sequential(content, path, **options):
    """The format from before torch 1.6, with every storage marked as on a GPU, like the paper's checkpoints."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with patch.object(torch.serialization, "location_tag", return_value="cuda:0"):
        torch.save(content, path, _use_new_zipfile_serialization=False, **options)


def save_tar(state_dict, path):
    """The format of torch 0.1, for float32 tensors."""
    keys = {id(tensor): index for index, tensor in enumerate(state_dict.values())}
    storages, tensors = (bytearray(pickle.dumps(len(keys), 2)) for _ in range(2))
    for index, tensor in enumerate(state_dict.values()):
        storage_key, data = len(keys) + index, bytes(tensor.untyped_storage().tolist())
        storages += pickle.dumps((storage_key, "cpu", torch.FloatStorage), 2) + struct.pack("<q", len(data) // 4) + data
        layout = (tensor.ndim, *tensor.shape, *tensor.stride(), tensor.storage_offset())
        tensors += pickle.dumps((index, storage_key, torch.FloatTensor), 2) + struct.pack(f"<{len(layout)}q", *layout)

    class TensorPickler(pickle.Pickler):
        def persistent_id(self, value):
            return str(keys[id(value)]) if torch.is_tensor(value) else None

    TensorPickler(content := io.BytesIO(), 2).dump(state_dict)
    members = {"storages": storages + pickle.dumps([], 2), "tensors": tensors, "pickle": content.getvalue()}
    with tarfile.open(path, "w") as archive:
        for name, data in members.items():
            (member := tarfile.TarInfo(name)).size = len(data)
            archive.addfile(member, io.BytesIO(data))


WRITERS = {
    "zip": torch.save,
    "zip, protocol 5": lambda content, path: torch.save(content, path, pickle_protocol=5),
    "sequential": save_sequential,
    "sequential, protocol 4": lambda content, path: save_sequential(content, path, pickle_protocol=4),
    "sequential, Python 2": lambda content, path: save_sequential(content, path, pickle_module=PYTHON_2_PICKLE),
}
