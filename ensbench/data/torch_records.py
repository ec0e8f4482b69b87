"""Build tensors, arrays and plain containers from the records of a `torch.save` file. Other records stay inert."""

import re
import sys
from argparse import Namespace
from collections import Counter, OrderedDict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ensbench.data.pickles import PickledObject
from ensbench.data.torch_formats import ParsedFile, StorageReference, slice_storage
from ensbench.errors import first_line

MAX_ELEMENT_SIZE = 16
NUMPY_TYPE_CODE = re.compile(r"[biufcSU]\d{1,6}")  # no objects, whose elements would be pointers
MAPPING_TYPES: dict[str, type[dict]] = {"collections.OrderedDict": OrderedDict, "collections.Counter": Counter}


def _build_parameter(data: Tensor, requires_grad: bool = True, *_: Any) -> nn.Parameter:
    return nn.Parameter(data, requires_grad)


def _build_sparse_tensor(layout: torch.layout, data: tuple[Any, ...]) -> Tensor:
    if layout == torch.sparse_coo:
        return torch.sparse_coo_tensor(*data[:3], check_invariants=True, is_coalesced=(*data, None)[3])
    return torch.sparse_compressed_tensor(*data, layout=layout, check_invariants=True)


# By the name of the global. Each takes the decoded arguments, and allocates no more than the file holds.
BUILDERS: dict[str, Callable[..., Any]] = {
    "torch._utils._rebuild_tensor": torch._utils._rebuild_tensor,
    "torch._utils._rebuild_tensor_v2": torch._utils._rebuild_tensor_v2,
    "torch._utils._rebuild_tensor_v3": torch._utils._rebuild_tensor_v3,
    "torch._utils._rebuild_qtensor": torch._utils._rebuild_qtensor,
    "torch._utils._rebuild_sparse_tensor": _build_sparse_tensor,
    "torch._utils._rebuild_parameter": _build_parameter,
    "torch._utils._rebuild_parameter_with_state": _build_parameter,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": lambda data, *_: data,
    "torch._utils._rebuild_device_tensor_from_numpy": lambda data, *_: torch.from_numpy(data),
    "torch.nn.parameter.Parameter": _build_parameter,
    "torch.serialization._get_layout": torch.serialization._get_layout,
    "torch.Size": torch.Size,
    "torch.device": torch.device,
    "_codecs.encode": lambda text, _: text.encode("latin1"),
    "builtins.bytes": lambda: b"",
    "builtins.bytearray": lambda data=b"", _=None: bytearray(_convert_to_bytes(data)),
    "builtins.complex": complex,
    "builtins.set": lambda items=(): set(list.copy(items or [])),
}


class RecordDecoder:
    """With `align`, a storage that the file holds at an unaligned offset is copied instead of memory-mapped."""

    def __init__(self, parsed: ParsedFile, device: torch.device, *, align: bool) -> None:
        self.parsed, self.device, self.align = parsed, device, align
        self.arrays: list[Tensor | np.ndarray] = []
        self.inert_names: list[str] = []  # of the globals whose records were left as they are
        self._storages: dict[Any, torch.UntypedStorage] = {}
        self._decoded: dict[int, Any] = {}  # by the id of the record: records can be shared, or contain themselves

    def decode(self, record: Any) -> Any:
        if not isinstance(record, dict | list | tuple | set | frozenset | type | PickledObject):
            return record
        if id(record) not in self._decoded:
            value = self._decoded[id(record)] = self._decode_uncached(record)
            if isinstance(value, Tensor | np.ndarray):
                self.arrays.append(value)
        return self._decoded[id(record)]

    def _decode_uncached(self, record: Any) -> Any:
        match record:
            case StorageReference():
                return self._decode_storage(record)
            case PickledObject():
                return self._decode_call(record)
            case dict():
                return self._fill_mapping(record, {}, record.items())
            case list():
                values = self._decoded[id(record)] = []
                values.extend(map(self.decode, record))
                return values
            case tuple() | set() | frozenset():
                return type(record)(map(self.decode, record))
        constant = vars(torch).get(record.name.removeprefix("torch."))
        return constant if isinstance(constant, torch.dtype | torch.qscheme) else self._keep_inert(record)

    def _decode_call(self, record: PickledObject) -> Any:
        name, arguments = record.name, record.arguments
        if name == "torch._tensor._rebuild_from_type_v2":  # a tensor with attributes, or of a subclass
            name, arguments = arguments[0].name, arguments[2]
        elif name == "torch.nn.parameter.Parameter" and not arguments:  # torch 0.3 and earlier
            return _build_parameter(self.decode(record.state[0]))
        if name in BUILDERS:
            decoded_arguments = [self.decode(argument) for argument in arguments]
            try:
                return BUILDERS[name](*decoded_arguments)
            except Exception as error:
                raise ValueError(f"the arguments of {name} are damaged: {first_line(error):.200}") from error
        if name in MAPPING_TYPES:  # Python 2 passes an OrderedDict's items as its argument, as does any Counter
            items = arguments[0] if arguments else record.dict_items
            return self._fill_mapping(record, MAPPING_TYPES[name](), items.items() if type(items) is dict else items)
        if record.dict_items:  # a subclass of dict
            return self._fill_mapping(record, {}, record.dict_items)
        if name == "argparse.Namespace":
            namespace = self._decoded[id(record)] = Namespace()
            vars(namespace).update(self.decode(record.state) or {})
            return namespace
        if name.startswith("numpy.") and (value := self._decode_numpy(record)) is not None:
            return value
        return self._keep_inert(record)

    def _fill_mapping(self, record: Any, mapping: dict, items: Any) -> dict:
        self._decoded[id(record)] = mapping
        for key, value in items:
            mapping[self.decode(key)] = self.decode(value)
        state = getattr(record, "state", None)
        if isinstance(mapping, OrderedDict) and isinstance(state, dict) and "_metadata" in state:
            vars(mapping)["_metadata"] = self.decode(state["_metadata"])  # the versions that `load_state_dict` reads
        return mapping

    def _decode_numpy(self, record: PickledObject) -> Any:
        """None unless it is a dtype, scalar or array of numbers or text. NumPy's `__setstate__` is never called."""
        match record.name.rpartition(".")[2], record.arguments, record.state:
            case "dtype", (str(code), *_), (_, "<" | ">" | "|" | "=" as byte_order, *_) if NUMPY_TYPE_CODE.fullmatch(
                code
            ):
                return np.dtype(code).newbyteorder(byte_order)
            case "scalar", (dtype, data), _:
                array = self._decode_array(data, dtype, (), "C")
                return None if array is None else array[()]
            case "_reconstruct", _, (_, shape, dtype, is_fortran, data):
                return self._decode_array(data, dtype, shape, "F" if is_fortran else "C")
            case "_frombuffer", (data, dtype, shape, "C" | "F" as order, *_), _:  # pickle protocol 5
                return self._decode_array(data, dtype, shape, order)
        return None

    def _decode_array(self, data: Any, dtype_record: Any, shape: Any, order: Any) -> np.ndarray | None:
        if not isinstance(dtype := self.decode(dtype_record), np.dtype) or not dtype.itemsize:
            return None
        elements = np.frombuffer(_convert_to_bytes(self.decode(data)), dtype)
        return elements.reshape(shape, order=order).astype(dtype.newbyteorder("="))

    def _decode_storage(self, reference: StorageReference) -> torch.TypedStorage:
        key, dtype, element_count, element_offset = reference
        if key not in self._storages:
            storage = self.parsed.get_storage(key)
            if self.parsed.byte_order != sys.byteorder:
                storage.byteswap(dtype)
            if self.device.type != "cpu":
                storage = storage.to(device=self.device)
            elif self.align and storage.data_ptr() % MAX_ELEMENT_SIZE:
                storage = storage.clone()
            self._storages[key] = storage
        view = slice_storage(self._storages[key], element_offset * dtype.itemsize, element_count * dtype.itemsize)
        return torch.TypedStorage(wrap_storage=view, dtype=dtype, _internal=True)

    def _keep_inert(self, record: Any) -> Any:
        self.inert_names.append(record.name)
        return record


def _convert_to_bytes(data: Any) -> bytes:
    """Python 2 pickled bytes as `str`. Unlike `bytes(data)`, this never treats an integer as a size."""
    return data.encode("latin1") if isinstance(data, str) else memoryview(data).tobytes()
