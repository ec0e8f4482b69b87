"""What the flags of `ensbench calibrate` leave unsaid: the preset and the device."""

import os
from typing import Any

import torch

from ensbench.data.logits import LogitFiles
from ensbench.engine.devices import choose_device
from ensbench.engine.memory import keep_freed_memory
from ensbench.errors import EnsbenchError
from ensbench.estimators.bnnlr.settings import Settings
from ensbench.options.calibration import CalibrateOptions
from ensbench.terminal import say


def settle(given: dict[str, Any], files: LogitFiles) -> Settings:
    if given.get("preset", "").lower() == "paper":
        given = given | {"preset": "-".join(files.names)}
    return Settings.resolve(**given)


def device_for(options: CalibrateOptions) -> torch.device:
    device = _chosen_device(options)
    keep_freed_memory(device)  # here and not in the calibrator, which runs in other people's processes
    return device


def _chosen_device(options: CalibrateOptions) -> torch.device:
    if options.n_gpu is None:
        return choose_device(options.device)
    if options.device != "auto":
        raise EnsbenchError("give only one of --device and --n_gpu")
    os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")  # nvidia-smi's; CUDA's own puts the fastest first
    if torch.cuda.is_available():
        return choose_device(f"cuda:{options.n_gpu}")
    say("there is no GPU for --n_gpu, so this runs on the CPU")
    return choose_device("cpu")
