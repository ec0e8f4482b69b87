"""The default precision and batch size of a GPU, and the guard that compares half precision with float32."""

from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.special import log_softmax

from ensbench import compute_metrics
from ensbench.engine.batch_size import select_batch_size
from ensbench.engine.drift import compute_spread_error, estimate_ll_drift, find_precision_problem
from ensbench.engine.precision import list_evaluation_precisions
from ensbench.pipeline import precision_guard, sources, worker
from tests.helpers import CPU, final, log_of, logits_and_labels, save_dataset

CUDA = torch.device("cuda", 0)


@pytest.fixture
def float16_default(monkeypatch):
    """Gives `auto` on the CPU the candidates that it has on a GPU without tf32, and layers that any CPU runs."""

    def list_precisions(device, requested):
        return ("float16", "float32") if requested == "auto" else (requested,)

    monkeypatch.setattr(sources, "list_evaluation_precisions", list_precisions)
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)


def enlarge_activations(path, factor):
    """Scales a ConvNet's hidden linear layer up and its classifier down, which leaves its logits unchanged."""
    checkpoint = torch.load(path)
    weights = checkpoint["state_dict"]
    hidden, classifier = [key.removesuffix("weight") for key, value in weights.items() if value.ndim == 2]
    weights[f"{hidden}weight"] *= factor
    weights[f"{hidden}bias"] *= factor
    weights[f"{classifier}weight"] /= factor
    torch.save(checkpoint, path)


def read_calibrated_ll(log_name):
    rows = log_of(log_name)[0]
    return rows["value"][(rows["metric"] == "ll") & rows["ensemble_method"].str.endswith(" (ts)")]


def evaluate_both_precisions(run, method, flags=""):
    """Returns the default run's messages, its members' precisions, and the log-probs of it and of float32."""
    command = f"eval {method} --dataset toy.npz --N 3 --repeats 1 {flags}"
    messages = run(f"{command} --fname auto --cache_dir auto").err
    run(f"{command} --fname exact --cache_dir exact --precision float32")
    log_probs = [final(f"toy-ConvNet-{method}-3-1", directory) for directory in ("auto", "exact")]
    return messages, log_of(f"toy-ConvNet-{method}-auto")[1]["member_precisions"], *log_probs


@pytest.mark.parametrize(
    ("generation", "expected"),
    [(6, ("float32",)), (7, ("float16", "float32")), (9, ("float16", "tf32", "float32"))],
)
def test_candidate_precisions_follow_the_gpu_generation(generation, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (generation, 0))
    assert list_evaluation_precisions(CUDA, "auto") == expected
    assert list_evaluation_precisions(CUDA, "float32") == list_evaluation_precisions(CPU, "auto") == ("float32",)


@pytest.mark.parametrize(
    ("free_gigabytes", "side", "expected"), [(80, 32, 2048), (80, 224, 256), (4, 224, 32), (1, 32, 512), (1, 4000, 1)]
)
def test_batch_size_follows_image_size_and_free_memory(free_gigabytes, side, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free_gigabytes << 30, 80 << 30))
    for name in ("memory_reserved", "memory_allocated"):
        monkeypatch.setattr(torch.cuda, name, lambda _: 0)
    assert select_batch_size(CUDA, (side, side)) == expected
    assert select_batch_size(CPU, (side, side)) == 256


@pytest.mark.parametrize(("method", "flags"), [("deepens", ""), ("kfacl", "--scale 0.1")])
def test_float16_is_kept_when_it_matches_float32(method, flags, float16_default, checkpoints, run):
    messages, precisions, actual, expected = evaluate_both_precisions(run, method, flags)
    assert "float16 checked against float32" in messages
    assert precisions == {"float16": 3}
    assert not np.array_equal(actual, expected)
    calibrated_ll = [read_calibrated_ll(f"toy-ConvNet-{method}-{fname}") for fname in ("auto", "exact")]
    assert len(calibrated_ll[0]) == 3
    np.testing.assert_allclose(*calibrated_ll, atol=1e-3)


def test_dropout_masks_do_not_count_as_drift(float16_default, checkpoints, run):
    assert evaluate_both_precisions(run, "dropout")[1] == {"float16": 3}


@pytest.mark.parametrize(("factor", "reason"), [(1e6, "its log-probs overflow"), (5e3, "is close to overflow")])
def test_only_the_overflowing_network_falls_back(factor, reason, float16_default, checkpoints, run):
    enlarge_activations(checkpoints[1], factor)
    messages, precisions, actual, expected = evaluate_both_precisions(run, "deepens")
    (line,) = [line for line in messages.splitlines() if " runs in " in line]
    assert f"{checkpoints[1].name} runs in float32: in float16," in line
    assert reason in line
    assert precisions == {"float16": 2, "float32": 1}
    np.testing.assert_allclose(actual, expected, atol=2e-2)
    assert line in run("eval deepens --dataset toy.npz --cache_dir auto").err  # from the cache


def test_underflow_falls_back_as_drift(float16_default, checkpoints, run):
    enlarge_activations(checkpoints[0], 1e-7)
    messages, precisions, actual, expected = evaluate_both_precisions(run, "onenet")
    assert "calibrated ll could move by" in messages
    assert precisions == {"float32": 1}
    np.testing.assert_array_equal(actual, expected)


def test_weight_noise_below_the_rounding_error_runs_in_float32(float16_default, checkpoints, run):
    messages, precisions, actual, expected = evaluate_both_precisions(run, "kfacl", "--scale 1e-5")
    assert "of the difference between members" in messages
    assert precisions == {"float32": 3}
    np.testing.assert_array_equal(actual, expected)


PLUGINS = """
from dataclasses import dataclass

import torch
from ensbench import Method

class Indexed(torch.nn.Linear):
    def forward(self, images):
        logits = images.new_zeros(len(images), self.out_features)
        logits[torch.arange(len(images))] = super().forward(images.flatten(1))
        return logits

def make(num_classes):
    return Indexed(192, num_classes)

@dataclass(frozen=True)
class Single(Method):
    name = "single"

    def members(self, source, numbers):
        (number,) = numbers
        network = source.with_weights({})
        return lambda batch: ((1 + number) * network(batch.images)).log_softmax(1)[None]
"""


def test_a_network_that_does_not_support_autocast_falls_back(float16_default, run):
    save_dataset("toy.npz")
    Path("plugins.py").write_text(PLUGINS)
    run("train regular --dataset toy.npz --model plugins.py:make --epochs 1")
    messages = run("eval deepens --dataset toy.npz --model plugins.py:make").err
    assert "runs in float32: in float16, it raises RuntimeError" in messages


def test_the_guard_keeps_to_members_per_pass(float16_default, checkpoints, run):
    Path("plugins.py").write_text(PLUGINS)
    run("eval plugins.py:Single --dataset toy.npz --N 2 --repeats 1")
    assert log_of("toy-ConvNet-single-unnamed")[1]["member_precisions"] == {"float16": 2}


def test_a_librarys_allocation_failure_halves_the_batch(checkpoints, run, monkeypatch):
    def predict(passes, feed, batch_size, *arguments, original=worker.predict):
        if batch_size > 64:
            raise RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`")
        return original(passes, feed, batch_size, *arguments)

    monkeypatch.setattr(worker, "predict", predict)
    assert "trying a batch of 64" in run("eval deepens --dataset toy.npz").err


def test_overflow_outside_the_sample_is_predicted_again(float16_default, run, monkeypatch):
    monkeypatch.setattr(precision_guard, "MAX_SAMPLE_SIZE", 100)
    data = save_dataset("toy.npz", train=0)
    data["x_test"][:] = 0
    data["x_test"][np.random.RandomState(0).permutation(150)[-1]] = 255
    np.savez("toy.npz", **data)
    Path("linear.py").write_text(
        "from torch import nn\ndef make(n): return nn.Sequential(nn.Flatten(), nn.Linear(192, 4), nn.Linear(4, n))"
    )
    weights = {"1.weight": torch.full((4, 192), 1e3), "2.weight": torch.eye(4).cumsum(0) * 1e-5}
    torch.save(weights | dict.fromkeys(("1.bias", "2.bias"), torch.zeros(4)), "linear.pt")
    flags = "--model linear.py:make --checkpoints linear.pt --image_size 8 --mean 0 --std 1"
    assert "overflow on an image outside the sample" in run(f"eval deepens --dataset toy.npz {flags}").err
    expected = log_softmax(1.92 * np.arange(1, 5))
    np.testing.assert_allclose(final("toy-linear_make-deepens-1-1").min(0)[0], expected[0], rtol=1e-4)


@pytest.mark.parametrize("seed", range(5))
def test_drift_bound_from_a_sample_covers_the_whole_test_set(seed):
    logits, labels = logits_and_labels(10_000, seed=seed)
    generator = np.random.default_rng(seed)
    shifted = logits + generator.normal(0.02 * np.arange(4), 0.02 * (seed + 1), logits.shape)
    whole_change, whole_margin = estimate_ll_drift(shifted, logits, labels, 10_000)
    expected = [compute_metrics(each / 2, labels)["ll"] for each in (shifted, logits)]  # T = 2 by construction
    assert (whole_change, whole_margin) == pytest.approx((abs(expected[0] - expected[1]), 0), abs=5e-5)
    change, margin = estimate_ll_drift(shifted[:256], logits[:256], labels[:256], 10_000)
    assert abs(change - whole_change) < margin


@pytest.mark.parametrize(
    ("noise", "expected_batch_count", "accepted"), [(0.001, 1, True), (0.018, 2, True), (0.1, 8, False), (3, 1, False)]
)
def test_sample_grows_only_while_the_drift_is_undecided(noise, expected_batch_count, accepted):
    logits, labels = map(torch.from_numpy, logits_and_labels(2048))
    shifted = logits + noise * torch.randn(logits.shape, generator=torch.Generator().manual_seed(0))
    batches = iter([(indices, labels[indices]) for indices in torch.arange(2048).split(256)])
    predictors = [lambda batch, each=each: each[batch.images].log_softmax(1)[None] for each in (shifted, logits)]
    assert (find_precision_problem("float16", *predictors, batches, 10_000) is None) == accepted
    assert 8 - len(list(batches)) == expected_batch_count


def test_spread_error_is_relative_to_the_difference_between_members():
    expected = np.log([[[0.5, 0.5]], [[0.6, 0.4]]])
    assert compute_spread_error(np.log([[[0.4, 0.6]], [[0.52, 0.48]]]), expected) == pytest.approx(0.2)
    assert compute_spread_error(expected[[0, 0]], expected) == pytest.approx(1)
    assert compute_spread_error(expected[[0, 0]], expected[[1, 1]]) == 0
