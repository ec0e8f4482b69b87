"""Keep freed memory for reuse, which on a CPU is worth as much as a faster kernel."""

import ctypes
import platform

import torch


def keep_freed_memory(device: torch.device) -> None:
    """Have glibc reuse freed activations. By default it returns them to the kernel, and faulting their pages in
    again takes up to 40% of a pass."""
    if device.type == "cpu" and platform.libc_ver()[0] == "glibc":
        m_trim_threshold, m_mmap_max = -1, -4  # from malloc.h
        ctypes.CDLL(None).mallopt(m_mmap_max, 0)
        ctypes.CDLL(None).mallopt(m_trim_threshold, 2**31 - 1)


def keep_some_freed_memory() -> None:
    """The same for up to 60 MB, with no setting changed, for code that runs in other people's processes.

    Once glibc has freed a block of up to 32 MiB, it keeps twice as much (mallopt(3), M_MMAP_THRESHOLD).
    """
    torch.empty(30_000_000, dtype=torch.uint8, device="cpu")
