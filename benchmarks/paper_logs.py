"""A zip laid out as the paper's logs.zip is described to be. Its values are made up, from a closed form."""

import zipfile
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd

CIFAR_MODELS = ("VGG16BN", "PreResNet110", "PreResNet164", "WideResNet28x10")
PANELS = (*product(("CIFAR10", "CIFAR100"), CIFAR_MODELS), ("ImageNet", "ResNet50"))
# How many networks each method is worth at endless samples; `stochbn` is one that we do not know.
WORTH = {"deepens": np.inf, "onenet": 1, "dropout": 1.1, "sse": 12, "csgld": 20, "fge": 4, "swag": 2.5, "vi": 1.5}
WORTH |= {"KFACLaplace": 1.2, "stochbn": 1.05}
METRICS = {"acc": (0.95, -0.02), "ll": (-0.2, -0.1), "brier": (0.08, 0.04), "acc_aac": (0.006, 0.004)}
METRICS |= {"ece": (0.01, 0.005), "misclass_auroc@5": (0.9, -0.01)}
STEP = 2e-4  # between repeats, whose mean is the closed form


def worth(method: str, samples: np.ndarray) -> np.ndarray:
    return 1 / (1 / samples + (1 - 1 / samples) / WORTH[method])


def _log(dataset: str, model: str, method: str, augmented: bool, samples: int, repeats: int) -> pd.DataFrame:
    cells = product(range(repeats), range(1, samples + 1), ("", " (ts)"), METRICS)
    rows = pd.DataFrame(cells, columns=["repeat", "n_samples", "ts", "metric"])
    limit, slope = (rows["metric"].map({name: pair[part] for name, pair in METRICS.items()}) for part in (0, 1))
    deficit = 1 / worth(method, rows["n_samples"].to_numpy()) * (0.8 if augmented else 1) + 0.3 * (rows["ts"] == "")
    rows["value"] = limit + slope * deficit + STEP * (rows["repeat"] - (repeats - 1) / 2)
    rows = rows.assign(dataset=dataset, model=model, method=method + "_augment" * augmented + rows["ts"], info="")
    return rows[["dataset", "model", "method", "n_samples", "metric", "value", "info"]]


def write_zip(path: Path, panels: tuple = PANELS, samples: int = 100, repeats: int = 5) -> int:
    """Returns the number of rows: by default, about a million."""
    count = 0
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for (dataset, model), method, augmented in product(panels, WORTH, (False, True)):
            model = "Bayes" * (method == "vi") + model + "do" * (method == "dropout" and model.startswith("Wide"))
            rows = _log(dataset, model, method, augmented, samples // 2 if dataset == "ImageNet" else samples, repeats)
            name = f"{dataset}-{model}-{method}{'_augment' * augmented}-unnamed.cvs"
            archive.writestr(f"logs/{name}", rows.to_csv())
            archive.writestr(f"__MACOSX/logs/._{name}", b"\0\5\x16\7")
            count += len(rows)
    return count
