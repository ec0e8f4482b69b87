"""Each command on made-up files of any size. A workload writes its files, and returns the command's words.

`{new}` stands for a folder that does not exist yet, so that no run finds an earlier one's results.
"""

from pathlib import Path

import numpy as np
import pandas as pd
import torch
from PIL import Image

from benchmarks import paper_logs, synthetic
from ensbench import build_network

INPUT = "--image_size 28 --mean 0.5 --std 0.25 --cache_dir {new}"
TINY_NETWORK = """
from torch import nn

def make(num_classes):
    layers = nn.Conv2d(1, 8, 5, 2), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Dropout()
    return nn.Sequential(*layers, nn.Linear(8 * 12 * 12, num_classes))
"""


def score(members: int, examples: int, classes: int) -> str:
    predictions, labels = synthetic.members(members, examples, classes)
    np.save("members.npy", predictions)
    np.save("labels.npy", labels)
    return "score members.npy --labels labels.npy"


def score_table(examples: int, classes: int) -> str:
    (logits,), labels = synthetic.members(1, examples, classes)
    pd.DataFrame(logits).add_prefix("class ").assign(label=labels).to_csv("scores.csv", index=False)
    return "score scores.csv"


def _digits(count: int, classes: int = 10) -> tuple[np.ndarray, np.ndarray]:
    return np.random.default_rng(0).integers(256, size=(count, 28, 28), dtype=np.uint8), np.arange(count) % classes


def _save_networks(count: int, classes: int) -> str:
    Path("tiny.py").write_text(TINY_NETWORK)
    for number in range(count):
        network = build_network("tiny.py:make", classes)
        torch.save(network.state_dict(), f"noise-tiny_make-{number}.pt")
    return f"--model tiny.py:make --models_dir . {INPUT}"


def train(images: int) -> str:
    pixels, labels = _digits(images)
    np.savez("noise.npz", x_train=pixels, y_train=labels)
    Path("tiny.py").write_text(TINY_NETWORK)
    return "train regular --dataset noise.npz --model tiny.py:make --epochs 1 --lr 0.001 --models_dir {new}"


def evaluate(method: str, members: int, images: int, classes: int = 10) -> str:
    pixels, labels = _digits(images, classes)
    np.savez("noise.npz", x_test=pixels, y_test=labels, class_names=np.arange(classes))
    networks = _save_networks(members if method == "deepens" else 1, classes)
    return f"eval {method} --dataset noise.npz --n_samples {members} {networks}"


def evaluate_files(images: int) -> str:
    for number, (pixels, label) in enumerate(zip(*_digits(images), strict=True)):
        Path(f"noise/{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(f"noise/{label}/{number}.png")
    return f"eval onenet --dataset ./noise {_save_networks(1, 10)}"


def calibrate(examples: int, classes: int) -> str:
    (logits,), labels = synthetic.members(1, examples, classes)
    np.savez("net.npz", val_logits=logits, val_labels=labels)
    return "calibrate train --dataset net.npz --models_dir {new}"


def regress(method: str, rows: int) -> str:
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(rows, 9)).round(5), columns=[*"abcdefghy"])
    table["y"] = np.sin(table["a"]) + table["b"] * table["c"] + table["y"] / 10
    table.assign(kind=np.resize(["oak", "ash", "elm"], rows)).to_csv("table.csv", index=False)
    return f"regress table.csv --target y --method {method} --splits 1"


def report(samples: int, panels: int = 1) -> str:
    paper_logs.write_zip(Path("logs.zip"), paper_logs.PANELS[:panels], samples)
    return "report logs.zip --out {new}"


def plan_study(networks: int) -> str:
    Path("grid.toml").write_text(f'datasets = "CIFAR10"\nmodels = "VGG16BN"\nmethods = "all"\nnetworks = {networks}\n')
    return "study grid.toml --dry_run"
