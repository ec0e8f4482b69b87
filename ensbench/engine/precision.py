"""Which arithmetic to use."""

from contextlib import AbstractContextManager

import torch

from ensbench.errors import EnsbenchError


def training_precision(device: torch.device, asked: str) -> str:
    """`auto` is half precision where the hardware has instructions for it."""
    if asked != "auto":
        return asked
    if device.type == "cuda":
        generation = torch.cuda.get_device_capability(device)[0]
        return "bfloat16" if generation >= 8 else "float16" if generation == 7 else "float32"
    return "bfloat16" if torch.cpu._is_avx512_bf16_supported() else "float32"


def list_evaluation_precisions(device: torch.device, requested: str) -> tuple[str, ...]:
    """The candidates, fastest first. `auto` prefers float16 to bfloat16, whose rounding error is eight times larger."""
    if requested == "tf32" and device.type != "cuda":
        raise EnsbenchError(f"--precision tf32 needs a GPU, but the device is {device}")
    if requested != "auto":
        return (requested,)
    generation = torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else 0
    first_generations = {"float16": 7, "tf32": 8, "float32": 0}  # of the GPUs that have instructions for each
    return tuple(precision for precision, first in first_generations.items() if generation >= first)


def autocast(device: torch.device, precision: str) -> AbstractContextManager:
    if precision == "tf32":
        return tuned_cudnn(allow_tf32=True)
    half = precision != "float32"
    return torch.autocast(device.type, storage_type(precision) if half else None, enabled=half)


def storage_type(precision: str) -> torch.dtype:
    return torch.float32 if precision == "tf32" else getattr(torch, precision)


def tuned_cudnn(*, allow_tf32: bool) -> AbstractContextManager:
    """Lets cuDNN time its algorithms. By default it would also round float32 convolutions to 10 bits."""
    return torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=allow_tf32)
