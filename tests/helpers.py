import json
import os
import subprocess
import sys
import time
from glob import escape
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from PIL import Image

from benchmarks import plain_networks
from ensbench import build_network

ROOT = Path(__file__).parent.parent
CPU = torch.device("cpu")


def environment():
    """For child processes: this checkout, and this environment's programs."""
    return {**os.environ, "PYTHONPATH": str(ROOT), "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}


def start(*command, **more):
    """A Python process, whose output is in its `stdout`."""
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen([sys.executable, *map(str, command)], env=environment() | more, **streams)


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


def saved_runs(folder):
    """All that the checkpoints under a folder hold, but for their cost."""
    saved = {path.relative_to(folder): torch.load(path) for path in Path(folder).rglob("*.pt")}
    assert saved
    return {
        str(name): (file["state_dict"], file.get("state", {}), file["meta"]["final"]) for name, file in saved.items()
    }


def into(folder):
    return f"--cache_dir {folder} --logs_dir {folder}"


def same_evaluations(first, second, error=1e-5):
    """Of two folders that hold both logs and log-probs."""
    names = [sorted(path.name for path in Path(folder).glob("*.[cn][sp][vy]")) for folder in (first, second)]
    assert names[0] == names[1] != []
    for name in names[0]:
        if name.endswith(".npy"):
            np.testing.assert_allclose(np.load(Path(first, name)), np.load(Path(second, name)), atol=error)
        else:
            pd.testing.assert_frame_equal(pd.read_csv(Path(first, name)), pd.read_csv(Path(second, name)), atol=error)


def patterned(count, classes=4, side=8, channels=3, seed=0):
    """Noisy images whose colour tells their class, mostly."""
    generator = np.random.default_rng(seed)
    labels = generator.permutation(count) % classes
    colours = np.random.default_rng(99).uniform(90, 160, (classes, 1, 1, channels))
    noise = generator.normal(0, 30, (count, side, side, channels)) + generator.normal(0, 18, (count, 1, 1, channels))
    return (colours[labels] + noise).clip(0, 255).astype(np.uint8), labels


def save_dataset(path, train=200, test=150, seed=0, **shape):
    arrays = dict(zip(("x_test", "y_test"), patterned(test, seed=seed + 1, **shape), strict=True))
    if train:
        arrays["x_train"], arrays["y_train"] = patterned(train, seed=0, **shape)
    np.savez(path, **arrays)
    return arrays


def logits_and_labels(count, classes=4, seed=0):
    """An overconfident classifier. At T = 2 it is exactly calibrated, by Bayes' rule."""
    generator = np.random.default_rng(seed)
    labels, scores = generator.integers(classes, size=count), generator.standard_normal((count, classes))
    scores[np.arange(count), labels] += 2.0
    return (4 * scores).astype(np.float32), labels


def table(count, seed=0):
    """Three inputs, and a target with noise of 0.1."""
    x, generator = torch.empty(count, 4), torch.Generator().manual_seed(seed)
    x.normal_(generator=generator)
    return x[:, :3], x[:, 0] + x[:, 1].abs() + 0.1 * x[:, 3]


def loader(x, y, batch_size=32):
    return torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), batch_size, shuffle=True)


def save_logits(path="net.npz", valid=300, test=400, **shape):
    arrays = {}
    for seed, (split, count) in enumerate({"val": valid, "test": test}.items()):
        arrays[f"{split}_logits"], arrays[f"{split}_labels"] = logits_and_labels(count, seed=seed, **shape)
    np.savez(path, **arrays)
    return arrays


def save_logit_folder(dataset="birds", net="my-net", classes=4, memorised=False):
    """Under data/, in the layout of BNNLR's release."""
    folder = Path(f"data/{net}_{dataset}")
    folder.mkdir(parents=True)
    parts = {split: logits_and_labels(300, classes, seed) for seed, split in enumerate(("train", "valid", "test"))}
    for split, (logits, labels) in parts.items():
        labels = logits.argmax(1) if memorised and split == "train" else labels
        np.save(folder / f"{dataset}_{net}_logit_prediction_{split}.npy", logits)
        np.save(folder / f"{dataset}_{net}_true_{split}.npy", labels.astype(np.float32))
    return parts


def save_photographs(root, splits=("train", "val"), classes=("cat", "dog"), each=4):
    generator = np.random.default_rng(0)
    for split in splits:
        for name in classes:
            Path(root, split, name).mkdir(parents=True)
            for number in range(each):
                coarse = Image.fromarray(generator.integers(256, size=(6, 6, 3), dtype=np.uint8))
                coarse.resize(tuple(generator.integers(40, 70, 2))).save(Path(root, split, name, f"{number}.jpg"))


def lively(name, classes, seed=0):
    """An untrained network with varied batch-norm statistics, so that a wrong fold or normalisation shows."""
    torch.manual_seed(seed)
    return stir(build_network(name, classes))


def stir(network):
    for layer in network.modules():
        if isinstance(layer, torch.nn.BatchNorm2d) and layer.track_running_stats:
            for tensor, low, high in (
                (layer.running_mean, -0.2, 0.2),
                (layer.running_var, 0.8, 1.6),
                (layer.weight.data, 0.7, 1.2),
                (layer.bias.data, -0.2, 0.2),
            ):
                tensor.uniform_(low, high)
    return network.eval()


def plain_log_probs(network, pixels, mean, std):
    pictures = plain_networks.Pictures(pixels, np.zeros(len(pixels)), mean, std)
    return plain_networks.predict(network, torch.utils.data.DataLoader(pictures, 256))


def only(pattern):
    (path,) = Path().rglob(pattern)
    return path


def find_latest_file(directory, *patterns):
    """Of the experiments that share a name, the one that was written last."""
    paths = [path for pattern in patterns for path in Path(directory).glob(pattern)]
    return max(paths, key=lambda path: path.stat().st_mtime_ns)


def log_of(name):
    path = find_latest_file("logs", f"{escape(name)}.csv", f"{escape(name)}-{'[0-9a-f]' * 8}.csv")
    return pd.read_csv(path), json.loads(path.with_suffix(".json").read_text())


def final(name, folder=".megacache"):
    return np.load(find_latest_file(str(folder), f"**/logits_{escape(name)}.npy"))


def same_weights(first, second):
    first, second = (torch.load(path)["state_dict"] for path in (first, second))
    return first.keys() == second.keys() and all(torch.equal(first[key], second[key]) for key in first)
