"""How far SWAG's calibrated ll moves when batch norm is estimated on part of the training set, and not on all.

It needs a trained posterior: python -m benchmarks.swag_norms DATASET CHECKPOINT
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd

from ensbench.methods.swag import Swag
from ensbench.options.benchmark import EvalOptions
from ensbench.pipeline.evaluate import evaluate
from ensbench.terminal import console

IMAGES, ALL = (Swag.norm_images // 2, Swag.norm_images), 10**9
SEEDS, SAMPLES = 3, 20


def calibrated_ll(dataset: str, checkpoint: Path, norm_images: int, seed: int) -> pd.Series:
    """By ensemble size. The seed fixes the weights that are drawn, whatever `norm_images` is."""
    with TemporaryDirectory() as folder:
        places = {"checkpoints": (checkpoint,), "logs_dir": Path(folder), "cache_dir": Path(folder)}
        options = EvalOptions(method="swag", dataset=dataset, n_samples=SAMPLES, seed=seed, **places)
        (log,) = evaluate(options, norm_images=norm_images)
    return log.curves.query("calibrated and metric == 'll'").set_index("n_samples")["value"]


def main(dataset: str, checkpoint: str) -> None:
    console.quiet = True
    scores = {
        images: pd.DataFrame([calibrated_ll(dataset, Path(checkpoint), images, seed) for seed in range(SEEDS)])
        for images in (*IMAGES, ALL)
    }
    print(f"ll with all images: {scores[ALL].mean().round(4).to_dict()}\nThe largest change over {SEEDS} seeds:")
    print(pd.DataFrame({images: (scores[images] - scores[ALL]).abs().max() for images in IMAGES}).round(5))


if __name__ == "__main__":
    main(*sys.argv[1:])
