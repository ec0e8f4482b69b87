"""Files of tensors, which are read without running any code that they carry."""

import re
import warnings
from pathlib import Path
from typing import Any, BinaryIO

import torch
from safetensors.torch import load_file

from ensbench.data.archives import check_size
from ensbench.data.torch_formats import parse_torch_file
from ensbench.data.torch_records import RecordDecoder
from ensbench.errors import EnsbenchError

MOST_UNSTORED_BYTES = 10**9
# Safety does not depend on this pattern, since no global is ever called. It reports a file that was tampered with.
SYSTEM_CALL = re.compile(r"(os|posix|nt|subprocess)\.[A-Za-z]+|builtins\.(eval|exec|open|__import__)")


def write_tensors(content: Any, file: BinaryIO) -> None:
    try:
        torch.save(content, file)
    except RuntimeError as problem:  # torch hides a failed write behind its own failure to close the file
        raise (problem.__context__ if isinstance(problem.__context__, OSError) else problem) from None


def load_tensors(path: Path, device: torch.device | str = "cpu", *, strict: bool = False, align: bool = True) -> Any:
    """Load a safetensors file, or any format of `torch.save`, regardless of the file name.

    Args:
        strict: Reject objects other than tensors, arrays and plain values, instead of returning them as inert
            `PickledObject` records.
        align: Copy storages at unaligned offsets, which files from before torch 1.6 have. Without it no storage is
            read until it is used, and the caller must copy a tensor before computing with it.
    """
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        header = file.read(512)
        if header[8:9] == b"{":
            return load_file(path, str(device))
        file.seek(0)
        parsed = parse_torch_file(path, file, header)
        decoder = RecordDecoder(parsed, torch.device(device), align=align)
        content = decoder.decode(parsed.records)
    for name in decoder.inert_names:
        if strict or not decoder.arrays or SYSTEM_CALL.fullmatch(name):
            raise build_pickled_code_error(name)
    # A shape need not be backed by the file: a stride of 0 repeats one value.
    dense = (array for array in decoder.arrays if isinstance(array, torch.Tensor) and array.layout == torch.strided)
    check_size(sum(max(tensor.nbytes - tensor.untyped_storage().nbytes(), 0) for tensor in dense), MOST_UNSTORED_BYTES)
    return content


def build_pickled_code_error(name: str) -> EnsbenchError:
    return EnsbenchError(f"holds pickled code ({name!r:.200}), which is never run: save tensors or a state dict")
