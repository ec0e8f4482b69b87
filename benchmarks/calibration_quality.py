"""Print the default calibrator's test scores beside temperature scaling's, as in docs/calibration.md."""

from argparse import ArgumentParser
from pathlib import Path

import numpy as np

from ensbench import BNNLRCalibrator, compute_metrics
from ensbench.scoring.curves import fit_regularized_temperature

METRICS = ("acc", "ll", "brier", "ece")


def main() -> None:
    parser = ArgumentParser(prog="python -m benchmarks.calibration_quality", description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, help=".npz with val_ and test_logits and _labels")
    parser.add_argument("--times", type=float, default=1.0, help="a factor on all logits")
    parser.add_argument("--seeds", type=int, default=10)
    flags = parser.parse_args()
    print(f"| Logits | Method | {' | '.join(METRICS)} | Worst seed's change in acc, ll |\n|---|---|{'--:|' * 5}")
    for file in flags.files:
        arrays = np.load(file)
        valid, test = (flags.times * arrays[f"{split}_logits"] for split in ("val", "test"))
        labels = arrays["val_labels"]
        predictions = [test, test / fit_regularized_temperature(valid, labels)]
        predictions += [BNNLRCalibrator(seed=seed).fit(valid, labels).predict(test) for seed in range(flags.seeds)]
        scores = [compute_metrics(each, arrays["test_labels"]) for each in predictions]
        table = np.array([[each[metric] for metric in METRICS] for each in scores])
        worst = "{:+.4f}, {:+.4f}".format(*(table[2:] - table[1]).min(0)[:2])
        for row, method in enumerate(("uncalibrated", "temperature", "BNNLR")):
            cells = " | ".join(f"{value:.4f}" for value in table[row])
            print(f"| {file.stem * (row == 0)} | {method} | {cells} | {worst * (row == 2)} |", flush=True)


if __name__ == "__main__":
    main()
