"""The configurations that Maroñas, Paredes and Ramos report. docs/calibration.md says how we read the damaged cells."""

import re
from typing import Any

from ensbench.errors import choose

FIELDS = ("n_layers", "layer_dim", "MC_samples", "epochs", "lr", "dkl_scale_factor", "stop_at", "n_samples")
ONE_RATE, TWO_RATES = (0.01,), (0.01, 0.001)
ROWS = {
    "CIFAR10-WideResNet-28x10": (1, 512, 1, (50,), ONE_RATE, 0.01, None, 15),
    "CIFAR10-DenseNet-121": (2, 32, 1, (50,), ONE_RATE, 0.1, None, 23),
    "CIFAR10-DenseNet-169": (2, 64, 1, (10, 500), TWO_RATES, 0.1, None, 17),
    "CIFAR10-DualPathNet-92": (2, 512, 1, (10, 1000), TWO_RATES, 0.1, None, 20),
    "CIFAR10-ResNet-101": (2, 64, 10, (10, 1000), TWO_RATES, 0.1, 950, 16),
    "CIFAR10-VGG-19": (2, 64, 30, (10, 100), TWO_RATES, 0.1, 95, 15),
    "CIFAR10-PreactResNet-18": (2, 128, 1, (10, 100), TWO_RATES, 0.1, None, 20),
    "CIFAR10-PreactResNet-164": (2, 24, 30, (10, 100), TWO_RATES, 0.1, None, 65),
    "CIFAR10-ResNext-29_8x16": (1, 128, 30, (10, 100), TWO_RATES, 0.01, None, 17),
    "CIFAR10-WideResNet-40x10": (1, 128, 1, (10,), ONE_RATE, 0.01, None, 78),
    "SVHN-WideResNet-40x10": (2, 64, 10, (10, 100), TWO_RATES, 0.1, None, 16),
    "SVHN-DenseNet-121": (2, 64, 30, (10, 100), TWO_RATES, 0.1, None, 22),
    "SVHN-DenseNet-169": (2, 64, 10, (10,), ONE_RATE, 0.1, None, 79),
    "SVHN-ResNet-50": (1, 128, 10, (10, 510), TWO_RATES, 0.01, None, 18),
    "SVHN-PreactResNet-164": (2, 32, 1, (10, 1000), TWO_RATES, 0.1, None, 55),
    "SVHN-WideResNet-16x8": (1, 128, 100, (10, 1000), TWO_RATES, 0.01, 800, 49),
    "SVHN-PreactResNet-18": (2, 48, 10, (10, 500), TWO_RATES, 0.1, None, 33),
    "SVHN-WideResNet-28x10": (2, 48, 1, (10, 500), TWO_RATES, 0.1, None, 75),
    "ADIENCE-VGG-19": (2, 64, 10, (10, 1000), TWO_RATES, 1.0, None, 68),
    "ADIENCE-DenseNet-121": (2, 64, 10, (10, 500), TWO_RATES, 1.0, None, 32),
    "VGGFACE2-MobileNet": (1, 32, 30, (10, 500), TWO_RATES, 0.1, None, 24),
    "VGGFACE2-SeNet": (1, 64, 30, (10,), ONE_RATE, 0.1, None, 166),
    "VGGFACE2-VGG": (2, 32, 1, (10, 500), TWO_RATES, 0.1, None, 35),
    "CIFAR100-WideResNet-28x10": (1, 2048, 50, (10, 1000), TWO_RATES, 0.01, 250, 15),
    "CIFAR100-DenseNet-121": (1, 128, 50, (10, 1000), TWO_RATES, 0.01, 750, 16),
    "CIFAR100-DenseNet-169": (1, 512, 50, (10, 1000), TWO_RATES, 0.01, 750, 17),
    "CIFAR100-ResNet-101": (1, 128, 300, (10, 2000), TWO_RATES, 0.01, 350, 1160),
    "CIFAR100-VGG-19": (1, 25, 1, (10, 1000), TWO_RATES, 0.01, 50, 614),
    "CIFAR100-PreactResNet-18": (1, 256, 100, (10, 1000), TWO_RATES, 0.01, 200, 84),
    "CIFAR100-PreactResNet-164": (1, 1024, 50, (10, 1000), TWO_RATES, 0.01, 450, 561),
    "CIFAR100-ResNext-29_8x16": (1, 5000, 50, (10, 1000), TWO_RATES, 0.01, 750, 6),
    "CIFAR100-WideResNet-40x10": (1, 512, 100, (10, 1000), TWO_RATES, 0.01, 850, 48),
    "CARS-ResNet-101": (2, 4096, 50, (50,), ONE_RATE, 0.0001, 10, 376),
    "CARS-ResNet-50": (0, 0, 200, (25,), (0.1,), 0.0001, 15, 456),
    "CARS-ResNet-18": (0, 0, 200, (25,), (0.1,), 0.0001, 10, 281),
    "CARS-DenseNet-121": (0, 0, 200, (50,), (0.1,), 0.0001, 10, 881),
    "CARS-DenseNet-169": (2, 4096, 50, (50,), ONE_RATE, 0.01, 40, 44),
    "BIRDS-ResNet-101": (0, 0, 100, (110,), (0.1,), 0.0001, 105, 36),
    "BIRDS-ResNet-50": (0, 0, 200, (10, 1000), (0.1, 0.01), 0.0001, 250, 273),
    "BIRDS-ResNet-18": (0, 0, 100, (10, 2000), (0.1, 0.01), 0.0001, 1950, 58),
    "BIRDS-DenseNet-121": (0, 0, 100, (110,), (0.1,), 0.0001, 45, 957),
    "BIRDS-DenseNet-169": (0, 0, 400, (110,), (0.1,), 0.0001, 20, 2606),
}
LEARNT_PRIOR = ("CARS-ResNet-101", "CARS-DenseNet-169")
# What the release's --dataset and --model_net call them.
OTHER_SPELLINGS = {"gender": "adience", "dpn": "dualpathnet", "senetb": "senet"}


def find_preset(name: str) -> dict[str, Any]:
    """The settings of the preset that `name` spells, whatever its letter case and punctuation."""
    name = {_bare(known): known for known in ROWS}.get(_bare(str(name))) or choose(str(name), ROWS, "preset")
    row = dict(zip(FIELDS, ROWS[name], strict=True))
    return row | {"preset": name, "prior_is_learnable": name in LEARNT_PRIOR, "exact_gradient": False}


def _bare(name: str) -> str:
    return re.sub("|".join(OTHER_SPELLINGS), lambda word: OTHER_SPELLINGS[word[0]], re.sub(r"[\W_]", "", name.lower()))
