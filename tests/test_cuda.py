"""The CUDA path against the CPU's. Skipped without a GPU; `make gpu` runs these and the benchmarks."""

import platform
from contextlib import contextmanager
from copy import deepcopy
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from ensbench import BNNLRCalibrator, compute_metrics
from ensbench.data.feed import Feed
from ensbench.data.images import ArrayImages
from ensbench.data.preprocessing import Preprocessing
from ensbench.engine import training
from ensbench.engine.devices import choose_device
from ensbench.engine.precision import tuned_cudnn
from ensbench.engine.processes import on_devices
from ensbench.engine.recipe import Setting
from ensbench.engine.runner import Runner
from ensbench.engine.training import Trainer
from ensbench.methods.catalog import METHODS
from ensbench.nets.folding import CudnnConv
from ensbench.pipeline import training_job
from tests.helpers import (
    final,
    into,
    lively,
    log_of,
    logits_and_labels,
    patterned,
    same_evaluations,
    save_dataset,
    save_logits,
    save_photographs,
    saved_runs,
)
from tests.test_data_parallel import train_briefly
from tests.test_estimators import KINDS, X, Y
from tests.test_precision import enlarge_activations, read_calibrated_ll

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("method", ["deepens", "deepens --aug_test"])
def test_predictions_equal_the_cpus(method, checkpoints, run):
    for device in ("cpu", "cuda"):
        run(f"eval {method} --dataset toy.npz --device {device} --cache_dir {device} --precision float32")
    name = f"toy-ConvNet-{method.replace(' --aug_test', '_augment')}-3-1"
    np.testing.assert_allclose(final(name, "cuda"), final(name, "cpu"), atol=1e-4)


@pytest.mark.parametrize("method", ["deepens", "deepens --devices 0,0", "kfacl --scale 0.1", "bnnlr", "dropout"])
def test_default_precision_is_float16_and_keeps_calibrated_ll(method, checkpoints, run):
    command, name = f"eval {method} --dataset toy.npz --N 3", f"toy-ConvNet-{method.split()[0]}"
    run(f"{command} --fname auto")
    run(f"{command} --fname exact --precision float32")
    assert set(log_of(f"{name}-auto")[1]["member_precisions"]) == {"float16"}
    if method != "dropout":  # whose masks depend on the precision
        np.testing.assert_allclose(*(read_calibrated_ll(f"{name}-{fname}") for fname in ("auto", "exact")), atol=1e-3)


def test_float16_overflow_falls_back_to_tf32(checkpoints, run):
    enlarge_activations(checkpoints[0], 1e6)
    assert f"{checkpoints[0].name} runs in tf32: in float16," in run("eval deepens --dataset toy.npz --fname auto").err
    run("eval deepens --dataset toy.npz --precision float32 --cache_dir exact")
    assert log_of("toy-ConvNet-deepens-auto")[1]["member_precisions"] == {"tf32": 1, "float16": 2}
    np.testing.assert_allclose(*(final("toy-ConvNet-deepens-3-1", each) for each in (".megacache", "exact")), atol=2e-2)


def test_default_batch_size_is_retried_when_memory_runs_out(run):
    save_dataset("toy.npz", train=200, test=1100, side=128)
    run("train regular --dataset toy.npz --model ConvNet --epochs 1")
    assert "batch size 1024" in run(f"eval deepens --dataset toy.npz {into('full')}").err
    with limit_gpu_memory(400 << 20):
        assert "ran out of memory" in run(f"eval deepens --dataset toy.npz {into('limited')}").err
    np.testing.assert_allclose(*(final("toy-ConvNet-deepens-1-1", each) for each in ("full", "limited")), atol=2e-2)


@contextmanager
def limit_gpu_memory(free_bytes):
    torch.cuda.empty_cache()
    total_bytes = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + free_bytes) / total_bytes)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_dropout_does_not_depend_on_the_batch(checkpoints, run):
    for size in (1, 512):
        run(f"eval dropout --dataset toy.npz --n_samples 4 --batch_size {size} --cache_dir {size} --precision float32")
    np.testing.assert_allclose(*(final("toy-ConvNet-dropout-4-1", size) for size in (1, 512)), atol=1e-5)


@pytest.mark.parametrize("name", ["VGG16BN", "PreResNet110", "ResNet50"])
@torch.no_grad()
def test_the_papers_networks_are_fused_and_keep_each_precisions_digits(name):
    images, network = torch.randn(6, 3, 32, 32), lively(name, 10)
    expected = network(images).log_softmax(1)
    for precision, error in {"float32": 1e-4, "tf32": 1e-2, "float16": 1e-2, "bfloat16": 5e-2}.items():
        with tuned_cudnn(allow_tf32=False):
            fast = Runner(images[:2].cuda(), precision).fixed(deepcopy(network).cuda())
            assert any(isinstance(layer, CudnnConv) for layer in fast.module.children())
            assert (fast(images.cuda()).cpu() - expected).abs().max() <= error * expected.abs().max()


@pytest.mark.parametrize("precision", ["auto", "float32", "float16"])
def test_training_learns_and_saves_for_any_machine(precision, run):
    save_dataset("toy.npz")
    run(f"train regular --dataset toy.npz --model ConvNet --epochs 20 --precision {precision}")
    assert all(tensor.is_cpu for tensor in torch.load(next(Path("models").glob("*.pt")))["state_dict"].values())
    run("eval deepens --dataset toy.npz")
    assert log_of("toy-ConvNet-deepens-unnamed")[0].query("metric == 'acc'")["value"].min() > 0.5


def test_streamed_images(run):
    save_photographs("pets", each=40)
    run("train regular --dataset pets --model ConvNet --epochs 2 --batch_size 16")
    run("eval onenet --dataset pets --aug_test --n_samples 3 --batch_size 64")
    assert np.isfinite(final("pets-ConvNet-onenet_augment-3-1")).all()


def trainer_of(method, network, precision="float32"):
    preprocessing = Preprocessing((8, 8), (0.5,) * 3, (0.2,) * 3, flip=True)
    feed = Feed(ArrayImages(*patterned(110)), preprocessing, choose_device("cuda"))
    recipe = METHODS[method].recipe.resolve(Setting("toy", "toy", 110), {"epochs": 2, "batch_size": 20, "lr": 0.01})
    return Trainer(recipe.trained_form(network.cuda().eval(), feed.head(2)), recipe, feed, 0, precision)


@pytest.mark.parametrize("precision", ["float32", "float16"])
@pytest.mark.parametrize("method", ["deepens", "csgld", "vi", "batchens"])
def test_replayed_steps_equal_plain_ones_with_their_random_draws(method, precision):
    results = []
    for replayed in (True, False):
        torch.manual_seed(0)
        layers = nn.Conv2d(3, 8, 1), nn.BatchNorm2d(8), nn.Tanh(), nn.Flatten(), nn.Dropout(), nn.Linear(512, 4)
        trainer = trainer_of(method, nn.Sequential(*layers), precision)
        trainer.replay = trainer.replay if replayed else None
        results.append(([epoch.loss for epoch in trainer.epochs()], trainer.run.network.state_dict()))
        assert not replayed or trainer.replay.steps == 10
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)


def test_a_users_own_python_is_never_replayed():
    class Own(nn.Sequential):
        pass

    hooked = lively("ConvNet", 4)
    hooked.features.register_forward_hook(lambda *_: None)
    assert [trainer_of("deepens", network).replay for network in (Own(lively("ConvNet", 4)), hooked)] == [None, None]


@pytest.mark.parametrize("method", ["sse", "csgld", "fge", "swag", "vi", "kfacl", "batchens"])
def test_every_method_resumes_learns_and_is_evaluated_on_either_device(method, run, monkeypatch):
    original = Trainer._train_epoch

    def interrupted(trainer, number, advance):
        if number == 8 and trainer.recipe.name == METHODS[method].recipe.name:
            raise KeyboardInterrupt
        return original(trainer, number, advance)

    save_dataset("toy.npz")
    command = f"train {method} --dataset toy.npz --model ConvNet --epochs 10 --batch_size 16"
    with monkeypatch.context() as patch:
        patch.setattr(training_job, "SECONDS_BETWEEN_SAVES", 0)
        patch.setattr(training_job, "MOST_TIME_SPENT_SAVING", float("inf"))
        patch.setattr(Trainer, "_train_epoch", interrupted)
        run(command, expect=130)
    assert "resuming after epoch 7" in run(command).err
    for index, flags in enumerate(("--device cpu", "--device cuda", "--precision float32", "--precision float16")):
        run(f"eval {method} --dataset toy.npz --n_samples 3 --fname run{index} {flags}")
        assert log_of(f"toy-ConvNet-{method}-run{index}")[0].query("metric == 'acc'")["value"].iloc[-1] > 0.5


@pytest.mark.parametrize("method", ["deepens --aug_test", "dropout", "kfacl", "bnnlr"])
def test_ranks_on_gpus_evaluate_as_one_process_does(method, checkpoints, run):
    for folder, devices in (("one", "cuda"), ("two", f"0,{torch.cuda.device_count() - 1}")):
        run(f"eval {method} --dataset toy.npz --N 3 --devices {devices} --precision float32 {into(folder)}")
    same_evaluations("one", "two", 1e-3 if method in ("kfacl", "bnnlr") else 1e-4)


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
@pytest.mark.parametrize("method", ["csgld", "swag", "vi", "batchens"])
def test_ranks_on_gpus_train_as_one_process_does(method, backend):
    save_dataset("toy.npz", train=45)
    for folder, devices in (("one", ["cuda"]), ("two", ["cuda:0", "cuda:0"])):
        work = partial(train_in_float32, method=method, folder=folder, backend=backend)
        assert set(on_devices(work, devices, together=True)) == {backend}
    torch.testing.assert_close(saved_runs("one"), saved_runs("two"), rtol=1e-2, atol=2e-3)


def train_in_float32(ranks, method, folder, backend):
    """NCCL takes two ranks on one GPU only if it believes them to be on different machines."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(training, "tuned_cudnn", lambda **_: tuned_cudnn(allow_tf32=False))
        if backend == "nccl":
            patch.setattr(platform, "node", lambda: str(ranks.rank))
            for name, value in {"HOSTID": str(ranks.rank), "SOCKET_IFNAME": "lo", "IB_DISABLE": "1"}.items():
                patch.setenv(f"NCCL_{name}", value)
        list(train_briefly(ranks, method, folder))
    yield torch.distributed.get_backend(ranks.tensors) if ranks.size > 1 else backend


def test_a_small_networks_members_share_a_gpu_and_a_study_runs_on_it(run):
    save_dataset("toy.npz")
    assert "processes share the members" in run("train regular --dataset toy.npz --model ConvNet --members 3").err
    Path("all.toml").write_text('datasets = "toy.npz"\nmodels = "ConvNet"\nmethods = "all"\nnetworks = 4')
    assert "on cuda:0, cuda:" in run("study all.toml").err
    assert len(list(Path("logs").glob("*.csv"))) == len(METHODS)


@pytest.mark.parametrize("method", ["deepens", "kfacl --scale 0.01"])
def test_running_out_of_memory_shrinks_the_batch(method, run):
    save_dataset("toy.npz", train=600, test=600, side=128)
    run("train regular --dataset toy.npz --model ConvNet --epochs 1")
    command = f"eval {method} --dataset toy.npz --N 2 --devices cuda --precision float32"
    run(f"{command} --cache_dir roomy --logs_dir roomy")
    with limit_gpu_memory(400 << 20):
        assert "ran out of memory" in run(f"{command} --cache_dir tight --logs_dir tight").err
    same_evaluations("roomy", "tight", 1e-3)


def test_kronecker_factors_equal_the_cpus(checkpoints, run):
    roots = []
    for device in ("cpu", "cuda"):
        run(f"eval kfacl --dataset toy.npz --scale 0 --N 1 --repeats 1 --device {device} --cache_dir {device}")
        roots.append(torch.load(next(Path(device).glob("members/*.pt")), map_location="cpu"))
    torch.testing.assert_close(*roots, rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize("settings", [{}, {"form": "plain", "MC_samples": 3, "prior_is_learnable": True}])
def test_a_calibrator_learns_on_a_gpu_and_predicts_alike_on_the_cpu(settings):
    logits, labels = logits_and_labels(1000)
    on_gpu = BNNLRCalibrator(device="cuda", epochs=10, **settings).fit(logits, labels)
    on_gpu.save("saved.bnn")
    on_cpu = BNNLRCalibrator.load("saved.bnn")
    assert compute_metrics(on_gpu.predict(logits), labels)["acc"] > 0.75
    np.testing.assert_allclose(on_gpu.predict(logits), on_cpu.predict(logits), atol=1e-4)
    np.testing.assert_allclose(*(each.choose_samples(logits, labels, 20) for each in (on_gpu, on_cpu)), atol=3e-3)


def test_bnnlr_through_the_commands(checkpoints, run):
    save_logits()
    assert torch.cuda.get_device_name() in run("calibrate train --dataset net.npz --n_gpu 0").err
    run("eval bnnlr --dataset toy.npz --n_samples 3")
    assert log_of("toy-ConvNet-bnnlr-unnamed")[0].query("metric == 'acc'")["value"].min() > 0.5


@pytest.mark.parametrize("kind", KINDS)
def test_an_estimator_fitted_on_a_gpu_predicts_alike_on_the_cpu(kind):
    make, fresh, epochs = KINDS[kind]
    on_gpu = make(1).to("cuda")
    on_gpu.fit((X, Y), **{epochs: 5})
    on_gpu.save("saved.pt")
    for device in ("cpu", "cuda"):
        loaded = type(on_gpu).load("saved.pt", fresh and fresh(), device=device)
        torch.testing.assert_close(loaded.predict(X), on_gpu.predict(X), check_device=False, atol=1e-3, rtol=1e-3)
