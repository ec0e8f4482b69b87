"""The default batch size of an evaluation, and the errors that call for a smaller one."""

import re

import torch

CPU_BATCH_SIZE = 256
# Beyond these limits a GPU's kernels are no faster, and cuDNN takes longer to time its algorithms.
MAX_BATCH_SIZE, MAX_BATCH_PIXELS = 2048, 1 << 24
# The live activations of a wide convolutional network. A network that needs more is retried with a smaller batch.
BYTES_PER_PIXEL = 1024
FREE_MEMORY_FRACTION = 0.5
# cuBLAS, cuDNN and the CUDA runtime allocate outside torch's allocator, and fail with a plain RuntimeError.
ALLOCATION_FAILURE = re.compile("ALLOC(ATION)?_FAILED|CUDA error: out of memory|unable to find an engine")


def select_batch_size(device: torch.device, image_size: tuple[int, int]) -> int:
    """A power of two, so that small changes in free memory leave it, and cuDNN's choice of algorithms, unchanged."""
    if device.type != "cuda":
        return CPU_BATCH_SIZE
    cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    free_bytes = torch.cuda.mem_get_info(device)[0] + cached_bytes
    pixel_limit = min(MAX_BATCH_PIXELS, int(free_bytes * FREE_MEMORY_FRACTION) // BYTES_PER_PIXEL)
    image_count = max(pixel_limit // (image_size[0] * image_size[1]), 1)
    return min(1 << (image_count.bit_length() - 1), MAX_BATCH_SIZE)


def is_out_of_memory(error: BaseException) -> bool:
    library_failure = isinstance(error, RuntimeError) and ALLOCATION_FAILURE.search(str(error)) is not None
    return isinstance(error, torch.OutOfMemoryError) or library_failure
