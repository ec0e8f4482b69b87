"""How many training runs a GPU takes at once."""

import shutil
import subprocess

import torch
from torch.utils.flop_counter import FlopCounterMode

from ensbench.engine.devices import cores
from ensbench.pipeline.training_job import Job

# Below this many operations in a batch's forward pass, a GPU mostly waits for Python.
FEWEST_OPERATIONS_TO_FILL, MOST_PROCESSES = 10e9, 3


def runs_per_gpu(job: Job, gpus: int) -> int:
    if job.feed.streamed or not _allows_several_processes():
        return 1
    network, sample = job.plain_network(pretrained=False), job.feed.head(2)
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        network(sample)
    small = counter.get_total_flops() / len(sample) * job.recipe.batch_size < FEWEST_OPERATIONS_TO_FILL
    return max(min(MOST_PROCESSES, len(cores()) // gpus), 1) if small else 1


def _allows_several_processes() -> bool:
    """Some clusters set their GPUs to refuse a second process."""
    query = ["nvidia-smi", "--query-gpu=compute_mode", "--format=csv,noheader"]
    modes = subprocess.run(query, capture_output=True, text=True).stdout.split() if shutil.which(query[0]) else []
    return set(modes) == {"Default"}
