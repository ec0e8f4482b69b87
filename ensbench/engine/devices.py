"""Which devices and cores to use."""

import os
import platform

import torch

from ensbench.errors import EnsbenchError
from ensbench.hashing import digest

CPU = torch.device("cpu")


def choose_device(name: str) -> torch.device:
    """Also makes it the process's current one."""
    if (device := find_device(name)).type == "cuda":
        torch.cuda.set_device(device)
    return device


def find_device(name: str) -> torch.device:
    kind, index = _parse(name)
    if kind == "cpu":
        return CPU
    torch.cuda.init()  # creates the generators that `seeded` uses
    return torch.device("cuda", int(index) if index else torch.cuda.current_device())


def _parse(name: str) -> tuple[str, str]:
    kind, _, index = name.lower().partition(":")
    if kind == "cpu" or (kind == "auto" and not torch.cuda.is_available()):
        return "cpu", ""
    if kind not in ("auto", "cuda") or not (index or "0").isdecimal():
        raise EnsbenchError(f"unknown device {name!r}. Choose from auto, cpu, cuda and cuda:N.")
    if int(index or 0) >= torch.cuda.device_count():
        raise EnsbenchError(f"the device is {name}, but torch sees {torch.cuda.device_count()} CUDA devices")
    return "cuda", index


def list_devices(names: str) -> list[str]:
    """The value of `--devices`, checked, without starting CUDA."""
    if names.lower() == "auto":
        return [f"cuda:{index}" for index in range(torch.cuda.device_count() * torch.cuda.is_available())] or ["cpu"]
    listed = [f"cuda:{name}" if name.isdecimal() else name for name in map(str.strip, names.lower().split(","))]
    if len({_parse(name)[0] for name in listed}) > 1:
        raise EnsbenchError(f"--devices {names} mixes CPUs and GPUs, whose random draws differ")
    return listed


def device_name(device: torch.device, ranks: int = 1) -> str:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else f"cpu ({torch.get_num_threads()} threads)"
    return name if ranks == 1 else f"{ranks} ranks of {name}"


def cores() -> list[int]:
    return sorted(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))


def worker_count(asked: int) -> int:
    """No more decoding processes than there are cores to run them."""
    return min(asked, len(cores()))


def cpu_seats() -> list[str]:
    """One name for each process like this one that its cores have room for."""
    return [digest(platform.node(), cores(), seat) for seat in range(max(len(cores()) // torch.get_num_threads(), 1))]
