"""The three container formats of `torch.save`: zip (from torch 1.6), sequential (before it), and tar (torch 0.1).

A parser returns the records of the content pickle, and memory-maps the storages without reading them.
"""

import io
import struct
import sys
import tarfile
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch

from ensbench.data.archives import check_entries
from ensbench.data.pickles import PickledObject, parse_pickle
from ensbench.errors import EnsbenchError

MAGIC_NUMBER, PROTOCOL_VERSION = 0x1950A86A20F9469CFC6C, 1001
ZIP_LOCAL_HEADER = struct.Struct("<4s22xHH")  # signature, name length, extra field length


class StorageReference(NamedTuple):
    """`element_count` elements of the storage `key`, from `element_offset`."""

    key: Any
    dtype: torch.dtype
    element_count: int
    element_offset: int = 0


@dataclass(frozen=True)
class ParsedFile:
    records: Any
    get_storage: Callable[[Any], torch.UntypedStorage]  # by key
    byte_order: str = "little"


class _TensorRecord(PickledObject):
    name = "torch._utils._rebuild_tensor"


def parse_torch_file(path: Path, file: IO[bytes], header: bytes) -> ParsedFile:
    """`file` is `path`, open at offset 0, and `header` holds its first 512 bytes."""
    if not header:
        raise ValueError("the file is empty")
    mapping: Any = torch.UntypedStorage.from_file(str(path), False, path.stat().st_size)
    if header.startswith(b"PK"):
        return _parse_zip(file, mapping)
    if header[257:262] == b"ustar":
        return _parse_tar(file, mapping)
    if MAGIC_NUMBER.to_bytes(10, "little") in header or str(MAGIC_NUMBER).encode() in header:  # by pickle protocol
        return _parse_sequential(file, mapping)
    raise EnsbenchError(f"is not a file of torch.save or safetensors: it begins with {header[:24]!r}")


def slice_storage(storage: torch.UntypedStorage, offset: int, byte_count: int) -> torch.UntypedStorage:
    """A slice is not resizable, so torch rejects a tensor that exceeds it instead of allocating more memory."""
    if not 0 <= offset <= offset + byte_count <= storage.nbytes():
        raise ValueError(
            f"truncated or damaged: expected {byte_count:,} bytes at offset {offset:,}, "
            f"but the data end at {storage.nbytes():,}"
        )
    return storage[offset : offset + byte_count]


def _parse_zip(file: IO[bytes], mapping: torch.UntypedStorage) -> ParsedFile:
    try:
        archive = zipfile.ZipFile(file)
    except zipfile.BadZipFile as error:
        raise ValueError(f"the zip archive is truncated or damaged: {error}") from error
    check_entries(archive.infolist())
    entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}

    def get_entry(name: str) -> torch.UntypedStorage:
        if name not in entries:
            raise ValueError(f"the zip archive has no entry {name!r}")
        if (entry := entries[name]).compress_type:
            return torch.UntypedStorage.from_buffer(archive.read(entry), dtype=torch.uint8)
        # Not through `zipfile`, which rejects the files that torch writes without checksums.
        file.seek(entry.header_offset)
        signature, *field_lengths = _read_struct(file, ZIP_LOCAL_HEADER.format)
        if signature != b"PK\x03\x04":
            raise ValueError(f"the header of zip entry {name!r} is damaged")
        return slice_storage(mapping, file.tell() + sum(field_lengths), entry.file_size)

    def read_entry(name: str) -> bytes:
        return torch.empty(0, dtype=torch.uint8).set_(get_entry(name)).numpy().tobytes()

    records = parse_pickle(io.BytesIO(read_entry("data.pkl")), _parse_storage_id)
    byte_order = read_entry("byteorder").decode() if "byteorder" in entries else sys.byteorder
    if byte_order not in ("little", "big"):
        raise ValueError(f"byteorder is {byte_order[:20]!r}, expected 'little' or 'big'")
    return ParsedFile(records, lambda key: get_entry(f"data/{key}"), byte_order)


def _parse_sequential(file: IO[bytes], mapping: torch.UntypedStorage) -> ParsedFile:
    """Five pickles (magic number, version, system information, content, storage keys), then the storages."""
    references: dict[Any, StorageReference] = {}

    def resolve_id(persistent_id: Any) -> Any:
        if persistent_id[0] == "module":  # the class of a pickled nn.Module, with its source code
            return persistent_id[1]
        reference = _parse_storage_id(persistent_id)
        references.setdefault(reference.key, reference)
        if view := persistent_id[5]:  # torch 0.3 and earlier
            return reference._replace(element_offset=view[1], element_count=view[2])
        return reference

    if (parse_pickle(file), parse_pickle(file)) != (MAGIC_NUMBER, PROTOCOL_VERSION):
        raise ValueError(f"the header is damaged: expected torch's magic number and version {PROTOCOL_VERSION}")
    _system_information, records, keys = parse_pickle(file), parse_pickle(file, resolve_id), parse_pickle(file)
    if not isinstance(keys, list) or len(keys) != len(references) or set(keys) != references.keys():
        raise ValueError(f"the list of storage keys differs from the {len(references)} that the content refers to")
    storages = {key: _map_next_storage(file, mapping, references[key].dtype) for key in keys}
    for key, reference in references.items():
        if (byte_count := storages[key].nbytes()) != (expected := reference.element_count * reference.dtype.itemsize):
            raise ValueError(f"storage {key} has {byte_count:,} bytes, expected {expected:,}")
    return ParsedFile(records, storages.__getitem__)


def _parse_tar(file: IO[bytes], mapping: torch.UntypedStorage) -> ParsedFile:
    """The members `storages`, `tensors` and `pickle`. The first torchvision weights were published in this format."""
    with tarfile.open(fileobj=file, mode="r:") as archive:
        offsets = {member.name: member.offset_data for member in archive}
    if missing := {"storages", "tensors", "pickle"} - offsets.keys():
        raise ValueError(f"the tar archive has no member {min(missing)!r}: if it holds checkpoints, extract them")
    storages: dict[Any, torch.UntypedStorage] = {}
    objects: dict[int, Any] = {}
    file.seek(offsets["storages"])
    for _ in range(parse_pickle(file)):
        key, _location, storage_type = parse_pickle(file)
        storages[key] = _map_next_storage(file, mapping, dtype := _get_storage_dtype(storage_type))
        objects[key] = StorageReference(key, dtype, storages[key].nbytes() // dtype.itemsize)
    for view_key, key, offset, element_count in parse_pickle(file):
        objects[view_key] = objects[key]._replace(element_offset=offset, element_count=element_count)
    file.seek(offsets["tensors"])
    for _ in range(parse_pickle(file)):
        key, storage_key, _tensor_type = parse_pickle(file)
        (rank,) = _read_struct(file, "<B7x")
        shape, strides, (offset,) = (_read_struct(file, f"<{count}q") for count in (rank, rank, 1))
        objects[key] = _TensorRecord(objects[storage_key], offset, shape, strides)
    file.seek(offsets["pickle"])
    records = parse_pickle(file, lambda key: key[0] if isinstance(key, tuple) else objects[int(key)])
    return ParsedFile(records, storages.__getitem__)


def _parse_storage_id(persistent_id: Any) -> StorageReference:
    match persistent_id:
        case ("storage", storage_type, str() | int() as key, _location, int(element_count), *_):
            return StorageReference(key, _get_storage_dtype(storage_type), element_count)
    raise ValueError("expected a persistent id of the form ('storage', type, key, location, element_count)")


def _get_storage_dtype(storage_type: type[PickledObject]) -> torch.dtype:
    name = storage_type.name.rpartition(".")[2]
    return torch.uint8 if name == "UntypedStorage" else torch.serialization.StorageType(name).dtype


def _map_next_storage(file: IO[bytes], mapping: torch.UntypedStorage, dtype: torch.dtype) -> torch.UntypedStorage:
    """An element count of 8 bytes, then the elements, which `file` skips."""
    byte_count = _read_struct(file, "<q")[0] * dtype.itemsize
    storage = slice_storage(mapping, file.tell(), byte_count)
    file.seek(byte_count, io.SEEK_CUR)
    return storage


def _read_struct(file: IO[bytes], layout: str) -> tuple[Any, ...]:
    byte_count = struct.calcsize(layout)
    if len(data := file.read(byte_count)) < byte_count:
        raise ValueError(f"truncated: expected {byte_count} more bytes at offset {file.tell() - len(data):,}")
    return struct.unpack(layout, data)
