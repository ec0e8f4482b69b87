"""Every job that has two sides, with its target. Each sets up one side, and returns the work to be timed."""

from collections.abc import Callable
from dataclasses import dataclass, field

from benchmarks import estimators, parallel, peers
from benchmarks.bnnlr import bnnlr_draws, bnnlr_epoch
from benchmarks.laplace import kfac
from benchmarks.protocol import curves, ens_script, one_pass, predict_resident_images, training
from benchmarks.sides import Work


@dataclass(frozen=True)
class Job:
    set_up: Callable[..., Work]
    arguments: tuple
    target: float
    on: tuple[str, ...] = ("cpu", "cuda")
    gpu_target: float | None = None  # where it differs
    precisions: dict[str, tuple[str, ...]] = field(default_factory=dict)  # timed beside the default, by device


CPU, GPU, FLOAT32 = ("cpu",), ("cuda",), {"cuda": ("float32",)}
GPU_NETWORKS = {
    **dict.fromkeys(("FastNet", "VGG16BN", "PreResNet110", "WideResNet28x10"), (10_000, 32)),
    "ResNet50": (2000, 224),
}
VIT, RESNET = "timm:vit_tiny_patch16_224", "torchvision:resnet18"
SHAPES = ((100, 2), (100, 1000), (10_000, 100), (100_000, 2), (100_000, 10), (100_000, 1000))


def _paper(set_up: Callable[..., Work], arguments: tuple, target: float) -> Job:
    return Job(set_up, arguments, target, gpu_target=3)


AGAINST_THE_PAPER = {
    "all curves, 100 members × 10,000 × 10 classes": Job(curves, (100, 10_000, 10), 50, CPU),
    "all curves, 100 × 10,000 × 100": Job(curves, (100, 10_000, 100), 100, CPU),
    "all curves, 5 × 50,000 × 1,000": Job(curves, (5, 50_000, 1000), 25, CPU),
    "all curves, 1,000 × 100 × 2": Job(curves, (1000, 100, 2), 10, CPU),
    "one pass, VGG16BN, 2,048 images": Job(one_pass, ("VGG16BN", 2048), 1.6, CPU),
    "one pass, PreResNet110, 1,536": Job(one_pass, ("PreResNet110", 1536), 6, CPU),
    "one pass, WideResNet28x10, 256": Job(one_pass, ("WideResNet28x10", 256), 1.45, CPU),
    **{
        f"resident images, {model}": Job(predict_resident_images, (model, *shape), 3, GPU, precisions=FLOAT32)
        for model, shape in GPU_NETWORKS.items()
    },
    "deepens, VGG16BN, 3 networks × 5 repeats, 1,024 images": _paper(ens_script, ("deepens", "VGG16BN", 1024), 7),
    "deepens, PreResNet110, 768": _paper(ens_script, ("deepens", "PreResNet110", 768), 25),
    "deepens, WideResNet28x10, 128": _paper(ens_script, ("deepens", "WideResNet28x10", 128), 7),
    "deepens, ResNet-18, 128 of 224 pixels": _paper(ens_script, ("deepens", RESNET, 128, 224), 7),
    "deepens, ViT-Ti/16, 128 of 224 pixels": _paper(ens_script, ("deepens", VIT, 128, 224), 7),
    "deepens, ConvNet, 10,000 of 28 pixels": _paper(ens_script, ("deepens", "ConvNet", 10_000, 28), 7),
    "dropout, VGG16BN, 100 samples, 384 images": _paper(ens_script, ("dropout", "VGG16BN", 384), 50),
    "training, VGG16BN, 5 steps of 128": _paper(training, ("VGG16BN", 640), 2.2),
    "training, PreResNet110, 5 steps of 128": _paper(training, ("PreResNet110", 640), 3.5),
    "JPEG files, 8 ResNet-50s, against a loader": Job(parallel.photographs, ("loader",), 2),
    "JPEG files, against ourselves on decoded images": Job(parallel.photographs, ("memory",), 0.9),
    "a shared GPU, 6 ConvNets": Job(parallel.shared_gpu, ("ConvNet", 6, 40), 1, GPU),
}
AGAINST_PEERS = {
    **{f"probmetrics, temperature, {n:,} × {c:,}": Job(peers.temperature, (n, c), 2, CPU) for n, c in SHAPES},
    **{f"torchmetrics, metrics, {n:,} × {c:,}": Job(peers.metrics, (n, c), 2, CPU) for n, c in SHAPES},
    "laplace-torch, K-FAC fit and 100 draws, ConvNet, 5,000 images": Job(kfac, ("ConvNet", 5000), 2),
    "laplace-torch, K-FAC fit and 100 draws, PreResNet110, 256": Job(kfac, ("PreResNet110", 256), 2),
    "laplace-torch, all of `eval kfacl`, ConvNet, 5,000 and 512": Job(kfac, ("ConvNet", 5000, 512), 2),
    "laplace-torch, the estimator, 8-50-1, 927 rows": Job(estimators.laplace, ("table", 927, 927), 2),
    "laplace-torch, the estimator, 8-50-1, ours choosing prior and noise": Job(
        estimators.laplace, ("table", 927, 927, True), 2
    ),
    "laplace-torch, the estimator, LeNet, ours choosing its prior": Job(
        estimators.laplace, ("LeNet", 5000, 200, True), 2
    ),
    "laplace-torch, the estimator, 784-100-10, 5,000 and 200": Job(estimators.laplace, ("MLP", 5000, 200), 2),
    "laplace-torch, the estimator, LeNet, 5,000 and 200": Job(estimators.laplace, ("LeNet", 5000, 200), 2),
    "bensemble, PBP, 927 rows, 10 epochs": Job(estimators.pbp, (10,), 50),
    "bensemble, VI, 300 rows, 50 epochs": Job(peers.variational, (300, 50, 1), 2),
    "bensemble, VI, 50,000 rows, 1 epoch": Job(peers.variational, (50_000, 1, 1), 2),
    "bensemble, Rényi with 10 draws, 300 rows, 50 epochs": Job(peers.variational, (300, 50, 10), 2),
    "bensemble, Laplace, 8-50-2, 927 rows": Job(peers.bensemble_laplace, ([8, 50, 2], 927), 2),
    "bensemble, Laplace, 784-100-10, 5,000": Job(peers.bensemble_laplace, ([784, 100, 10], 5000), 2),
}
AGAINST_LOOPS = {
    "Rényi with 10 draws, 927 rows, 50 epochs": Job(estimators.renyi, (10, 50), 4),
    "an ensemble of 10, 927 rows, 100 epochs": Job(estimators.ensemble, (10, 100), 5),
    "BNNLR, an epoch, 10-64-64-10, 30 draws": Job(bnnlr_epoch, ((10, 64, 64, 10), 30, 10_000), 2.5),
    "BNNLR, an epoch, 100-512-100, 50 draws": Job(bnnlr_epoch, ((100, 512, 100), 50, 2000), 2),
    "BNNLR, predict 100, 10-64-64-10, M = 30": Job(bnnlr_draws, ((10, 64, 64, 10), 30, 100, False), 2),
    "BNNLR, predict 10,000, 10-64-64-10, M = 30": Job(bnnlr_draws, ((10, 64, 64, 10), 30, 10_000, False), 2),
    "BNNLR, predict 10,000, 100-128-100, M = 100": Job(bnnlr_draws, ((100, 128, 100), 100, 10_000, False), 2),
    "BNNLR, search M to 1,000, 10-64-64-10": Job(bnnlr_draws, ((10, 64, 64, 10), 1000, 5000, True), 2),
    "BNNLR, search M to 1,000, 100-128-100": Job(bnnlr_draws, ((100, 128, 100), 1000, 5000, True), 2),
}
TABLES = {"The paper's way": AGAINST_THE_PAPER, "The peer": AGAINST_PEERS, "A loop": AGAINST_LOOPS}
JOBS = AGAINST_THE_PAPER | AGAINST_PEERS | AGAINST_LOOPS
