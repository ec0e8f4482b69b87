"""What every estimator of a user's own model promises."""

from copy import deepcopy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, Subset, SubsetRandomSampler, TensorDataset

from ensbench import (
    AnchoredBatchEnsemble,
    EnsbenchError,
    GaussianLikelihood,
    LaplaceApproximation,
    ProbabilisticBackpropagation,
    VariationalEnsemble,
    VariationalRenyi,
    score_curve,
)
from ensbench.estimators.batches import Batches
from ensbench.estimators.gaussian_ensemble import IndependentEnsemble
from tests.helpers import loader, patterned, table

X, Y = table(120)


def mlp(outputs=1):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 16), nn.ReLU(), nn.Linear(16, outputs))


# Each one's constructor for a number of targets, its model for `load`, and the name of its epochs.
KINDS = {
    "vi": (lambda n, **more: VariationalEnsemble(mlp(n), learning_rate=0.01, **more), mlp, "epochs"),
    "renyi": (lambda n, **more: VariationalRenyi(mlp(n), 0.5, learn_noise=True, **more), mlp, "num_epochs"),
    "laplace": (lambda n, **more: LaplaceApproximation(mlp(n), False, "regression", **more), mlp, "num_epochs"),
    "pbp": (lambda n, **more: ProbabilisticBackpropagation(layer_sizes=[3, 16, n], **more), None, "num_epochs"),
    "anchored": (lambda n, **more: AnchoredBatchEnsemble(layer_sizes=[3, 16, n], **more), None, "num_epochs"),
    "own anchored": (lambda n, **more: AnchoredBatchEnsemble(mlp(2 * n), **more), lambda: mlp(2), "num_epochs"),
    "deepens": (lambda n, **more: IndependentEnsemble(layer_sizes=[3, 16, n], **more), None, "num_epochs"),
}
each_kind = pytest.mark.parametrize("kind", KINDS)


def fitted(kind, data=None, epochs=2, targets=1, fit=None, **more):
    estimator = KINDS[kind][0](targets, **more)
    estimator.fit(loader(X, Y) if data is None else data, **{KINDS[kind][2]: epochs}, **fit or {})
    return estimator


@each_kind
def test_it_learns_two_outputs(kind):
    (x, y), (new, truth) = table(400), table(200, seed=1)
    rate = {"lr": 0.01} if kind in ("renyi", "laplace") else {}
    estimator = fitted(kind, (x.numpy(), torch.stack([y, 1 - y], 1)), epochs=200, targets=2, fit=rate)
    errors = estimator.predict(new)[0] - torch.stack([truth, 1 - truth], 1)
    assert errors.square().mean().sqrt() < 0.3 < y.std() / 3


@each_kind
def test_the_seed_decides_and_the_targets_shape_and_callers_modes_do_not(kind):
    expected = fitted(kind).predict(X)
    torch.testing.assert_close(
        fitted(kind, loader(X.double(), Y[:, None])).predict(X.numpy()), expected, rtol=0, atol=0
    )
    for mode in (torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")):
        estimator = KINDS[kind][0](1)
        state = torch.get_rng_state()
        with mode():
            estimator.fit(loader(X, Y), **{KINDS[kind][2]: 2})
            torch.testing.assert_close(estimator.predict(X), expected, rtol=0, atol=0)
        assert torch.equal(state, torch.get_rng_state())
    assert not torch.equal(fitted(kind, seed=1).predict(X)[0], expected[0])


@each_kind
def test_sampled_models_are_plain_deterministic_and_the_members(kind):
    estimator = fitted(kind)
    models, dtype = estimator.sample_models(3), torch.float64 if kind == "pbp" else torch.float32
    members = estimator.members(X, 3, **{"linearised": False} if kind == "laplace" else {})
    torch.testing.assert_close(torch.stack([model(X.to(dtype)) for model in models]), members, rtol=1e-4, atol=1e-4)
    assert not torch.equal(members[0], members[1])
    for model in models:
        assert not any(module.training for module in model.modules())
        assert {type(module) for module in model.modules() if isinstance(module, nn.Linear)} == {nn.Linear}
        assert {name.rpartition(".")[2] for name, _ in model.named_parameters()} == {"weight", "bias"}
    torch.testing.assert_close(estimator.members(X[5:6], 3), estimator.members(X, 3)[:, 5:6], rtol=1e-4, atol=1e-4)
    if kind in ("vi", "renyi", "laplace", "pbp"):
        assert not torch.equal(estimator.sample_models(1)[0](X.to(dtype)), models[0](X.to(dtype)))


@each_kind
def test_it_saves_and_loads(kind):
    estimator, fresh = fitted(kind, seed=3), KINDS[kind][1]
    estimator.save("saved.pt")
    loaded = type(estimator).load("saved.pt", fresh and fresh(), device="cpu")
    torch.testing.assert_close(loaded.predict(X), estimator.predict(X), rtol=0, atol=0)
    torch.testing.assert_close(*(each.sample_models(2)[1].state_dict() for each in (loaded, estimator)))
    loaded.fit(loader(X, Y), **{KINDS[kind][2]: 1})
    if fresh:
        with pytest.raises(EnsbenchError, match="needs a model"):
            type(estimator).load("saved.pt")
        with pytest.raises(EnsbenchError, match="another architecture"):
            type(estimator).load("saved.pt", mlp(5))
    assert not any(torch.is_tensor(each) and len(X) in each.shape for each in tree_leaves(torch.load("saved.pt")))


@each_kind
def test_bad_data_and_use_before_fit(kind):
    estimator = KINDS[kind][0](1)
    for call in (lambda: estimator.predict(X), estimator.sample_models, lambda: estimator.save("x")):
        with pytest.raises(RuntimeError, match="not been fitted"):
            call()
    spoilt = Y.clone().index_fill_(0, torch.tensor(7), torch.nan)
    for data, words in (
        (DataLoader(TensorDataset(X)), "pairs of inputs and targets"),
        ([], "no batches"),
        (iter(loader(X, Y)), "must be a DataLoader"),
        ((X, Y[:5]), "5 targets for 120"),
        ((X, spoilt), "NaN or infinity, in row 7"),
        (loader(X, spoilt), "NaN"),
        ((X[:, :2], Y), r"shape \[\d+, 2\]"),
        ((X[:, :1], Y), r"shape \[\d+, 1\]"),
        ((X, X), "targets"),
    ):
        with pytest.raises(ValueError, match=words):
            fitted(kind, data)
    with pytest.raises(EnsbenchError, match="shape"):
        fitted(kind).predict(X[:, :2])
    assert not Path("x").exists()


@each_kind
def test_a_failed_fit_changes_nothing(kind):
    estimator = fitted(kind)
    before, spoilt = estimator.predict(X), [(X[:60], Y[:60]), (X[60:], Y[60:] / 0)]
    with pytest.raises(EnsbenchError, match="NaN"):
        estimator.fit(DataLoader([*zip(X, torch.cat([y for _, y in spoilt]), strict=True)], 10))
    torch.testing.assert_close(estimator.predict(X), before, rtol=0, atol=0)


@each_kind
def test_data_frames_are_matched_by_name_also_after_loading(kind):
    frame = pd.DataFrame({"a": X[:, 0], "b": X[:, 1] > 0, "c": X[:, 2]})
    estimator, fresh = fitted(kind, (frame, pd.Series(Y))), KINDS[kind][1]
    estimator.save("saved.pt")
    loaded = type(estimator).load("saved.pt", fresh and fresh().double())
    torch.testing.assert_close(
        loaded.predict(frame[["c", "b", "a"]]), estimator.predict(frame.astype(float).to_numpy())
    )
    with pytest.raises(EnsbenchError, match="no column 'b'"):
        loaded.predict(frame.rename(columns={"b": "B"}))


def test_early_stopping_does_not_depend_on_the_order_of_the_validation_rows():
    x, y = table(60, seed=2)
    data, fit = [(X, Y)], {"early_stopping": True, "lr": 0.03}
    results = [fitted("laplace", data, 60, fit=fit | {"val_loader": valid}) for valid in ((x, y), loader(x, y, 7))]
    torch.testing.assert_close(*(each.predict(X) for each in results))


def test_an_ensemble_keeps_a_timestamps_digits():
    shifted, plain = (
        fitted("anchored", (X.double() + offset, Y)).predict(X.double() + offset) for offset in (1.7e9, 0)
    )
    torch.testing.assert_close(shifted, plain, rtol=1e-3, atol=1e-3)


def test_frozen_parts_stay_so_but_a_wholly_frozen_model_is_trained():
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
    fresh, data = deepcopy(model), loader(X[:33], Y[:33])  # whose last batch is one example
    model[:2].requires_grad_(False)
    estimator = VariationalEnsemble(model)
    estimator.fit(data, epochs=1)
    estimator.save("saved.pt")
    estimator = VariationalEnsemble.load("saved.pt", fresh.requires_grad_(False))
    estimator.fit(data, epochs=1)
    torch.testing.assert_close(estimator.model[:2].state_dict(), model[:2].state_dict(), rtol=0, atol=0)
    laplace = LaplaceApproximation(fresh, False, "regression")
    laplace.fit(data, num_epochs=1)
    assert not torch.equal(laplace.model[0].weight, fresh[0].weight)
    model[4].requires_grad_(False)
    laplace = LaplaceApproximation(model, likelihood="regression", last_layer=True)
    laplace.fit(data)
    assert list(laplace.layers) == ["4"]


@pytest.mark.parametrize(
    ("likelihood", "model", "shape"),
    [
        (nn.CrossEntropyLoss(), mlp(2), lambda labels: labels.int()[:, None]),
        (nn.CrossEntropyLoss(), mlp(2), nn.functional.one_hot),
        (nn.NLLLoss(), nn.Sequential(mlp(2), nn.LogSoftmax(1)), lambda labels: labels),
        (nn.BCEWithLogitsLoss(), mlp(1), lambda labels: labels),
    ],
)
def test_torchs_classification_losses_give_probabilities(likelihood, model, shape):
    estimator, labels = VariationalEnsemble(model, likelihood, 0.03), (X[:, 0] > 0).long()
    estimator.fit((X, shape(labels)), epochs=30)
    assert (estimator.predict(X)[0][:, -1] - labels).abs().mean() < 0.15


def test_laplace_takes_its_noise_from_validation_rows():
    estimator, model = LaplaceApproximation(mlp(), likelihood="regression"), mlp()
    estimator.fit((X, model(X)), (X, model(X) + 2))
    assert estimator.noise_sigma.item() == pytest.approx(2)


class Mixed(nn.Module):
    """Convolutions, batch norm, an in-place ReLU, dropout, a layer that is used twice, and its head defined first."""

    def __init__(self):
        super().__init__()
        self.head, self.twice = nn.Linear(8, 4), nn.Linear(8, 8, bias=False)
        self.stem = nn.Sequential(
            nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU(True), nn.Conv2d(8, 8, 2, groups=2)
        )

    def forward(self, x):
        x = self.twice(self.twice(self.stem(x).mean((2, 3))).tanh())
        return self.head(nn.functional.dropout(x, 0.1, self.training))


@pytest.mark.parametrize(
    ("make", "fit"),
    [
        (lambda model: VariationalEnsemble(model, learning_rate=0.01), {"epochs": 15, "verbose": False}),
        (lambda model: VariationalEnsemble(model, nn.CrossEntropyLoss(), 0.01), {"epochs": 15}),
        (lambda model: VariationalRenyi(model, 0.0, initial_rho=-5), {"num_epochs": 15, "lr": 0.01, "n_samples": 2}),
        (lambda model: LaplaceApproximation(model, False), {"num_epochs": 15, "lr": 0.01}),
        (lambda model: LaplaceApproximation(model, False, last_layer=True), {"num_epochs": 15, "lr": 0.01}),
    ],
)
def test_a_classifier_of_images_goes_into_score_curve_and_the_given_model_is_unchanged(make, fit):
    torch.manual_seed(0)
    (pixels, labels), model = patterned(600), Mixed()
    images, before = torch.tensor((pixels - 125.0) / 40).permute(0, 3, 1, 2), deepcopy(model)
    estimator = make(model)
    estimator.fit(loader(images[:400], torch.tensor(labels[:400])), **fit)
    curve = score_curve(estimator.members(images[400:], 20), labels[400:])
    assert curve.query("metric == 'acc'")["value"].iloc[-1] > 0.5  # chance is 0.25, and the classes overlap
    np.testing.assert_allclose(estimator.predict(images[400:])[0].sum(1), 1, rtol=1e-5)
    assert "stem.1" in estimator.fixed_layers
    assert ("twice" in estimator.fixed_layers) == getattr(estimator, "last_layer", False)
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert (model.training, type(model.head)) == (True, nn.Linear)
    estimator.save("saved.pt")
    torch.testing.assert_close(
        type(estimator).load("saved.pt", Mixed()).predict(images[:9]), estimator.predict(images[:9])
    )


def test_tokens_stay_whole_numbers():
    tokens, model = (
        torch.randint(7, (60, 5)),
        nn.Sequential(nn.Embedding(7, 4), nn.Linear(4, 4), nn.Flatten(), nn.Linear(20, 2)),
    )
    for estimator in (LaplaceApproximation(model), VariationalRenyi(model)):
        estimator.fit((tokens, tokens[:, 0] % 2), num_epochs=1)
        assert (estimator.predict(tokens)[0].shape, estimator.fixed_layers) == ((60, 2), ["0"])


def test_histories_and_attributes():
    vi = VariationalEnsemble(mlp(), GaussianLikelihood(0.5, learn=False), prior_sigma=2)
    assert (vi.is_fitted, vi.optimizer, vi.prior_sigma, vi.learning_rate) == (False, None, 2, 1e-3)
    history = vi.fit(loader(X, Y), epochs=3, device="cpu")
    assert (set(history), vi.is_fitted, vi.optimizer.param_groups[0]["lr"]) == ({"train_loss", "nll", "kl"}, True, 1e-3)
    np.testing.assert_allclose(history["train_loss"], np.add(history["nll"], 0.1 * np.array(history["kl"])), rtol=1e-5)
    assert vi.predict(X)[1].min() > vi.likelihood.sigma == 0.5

    renyi = VariationalRenyi(mlp())
    assert renyi.forward(X[:1]).shape == (1, 1)
    assert {key: len(each) for key, each in renyi.fit(loader(X, Y), loader(X, Y), 2).items()} == {
        "train_loss": 2,
        "val_loss": 2,
    }
    assert ([each.shape for each in renyi.predict(X, 7)], renyi.likelihood.sigma) == (
        [(120, 1), (7, 120, 1)],
        pytest.approx(0.1),
    )
    assert not torch.equal(renyi.forward(X), renyi(X))

    pbp = ProbabilisticBackpropagation(mlp())
    assert set(pbp.fit(loader(X, Y), loader(X, Y), 2)) == {"train_rmse", "train_nlpd", "val_rmse", "val_nlpd"}
    assert ([each.shape for each in pbp.predict(X, 7)], pbp.noise_variance().shape) == ([(120, 1), (7, 120, 1)], ())

    laplace = LaplaceApproximation(mlp(), likelihood="regression")
    laplace.toggle_verbose()
    assert (laplace.verbose, laplace.fit(loader(X, Y)), set(laplace.kronecker_factors)) == (
        True,
        {"train_loss": []},
        {"0", "2"},
    )


def test_the_kl_is_divided_by_the_examples_that_the_loader_gives_whatever_its_batches():
    dataset, kls = TensorDataset(X, Y), []
    for data in (
        DataLoader(dataset, 7, sampler=SubsetRandomSampler(range(60))),
        [(X[:25], Y[:25]), (X[25:60], Y[25:60])],
        (X, Y),
    ):
        kls.append(VariationalEnsemble(mlp(), learning_rate=1e-12).fit(data, epochs=1)["kl"][0])
    assert kls == pytest.approx([kls[0], kls[0], kls[0] / 2])


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: LaplaceApproximation(mlp(), likelihood="poisson"), "Choose from classification, regression"),
        (lambda: LaplaceApproximation(mlp()).fit((X, Y)), "needs labels 0 and 1"),
        (lambda: LaplaceApproximation(mlp(2)).fit((X, torch.arange(120))), "out of range"),
        (lambda: ProbabilisticBackpropagation(), "a model or layer_sizes"),
        (lambda: ProbabilisticBackpropagation(nn.Sequential(nn.Linear(2, 2), nn.Tanh())), "chain of nn.Linear"),
        (lambda: ProbabilisticBackpropagation(layer_sizes=[3, 10**9, 1]), "the limit is"),
        (lambda: VariationalEnsemble(mlp(), auto_convert=False).fit((X, Y)), "must already have"),
        (lambda: VariationalEnsemble(mlp(), prior_sigma=0), "prior_sigma must be"),
        (lambda: VariationalRenyi("model"), "torch.nn.Module"),
        (lambda: VariationalRenyi(nn.LayerNorm(3)).fit((X, X)), "no nn.Linear"),
        (lambda: AnchoredBatchEnsemble(mlp()).fit((X, Y)), "a mean and a variance"),
    ],
)
def test_bad_input_names_its_cause(call, words):
    with pytest.raises(ValueError, match=words):
        call()


@pytest.mark.parametrize("indices", [None, np.arange(7, dtype=np.uint8), torch.tensor([9, 7, 5, 3, 1, 0, 2])])
@pytest.mark.parametrize("order", [{"shuffle": True}, {"drop_last": True}, {"sampler": [4, 0, 3, 3]}])
def test_a_loader_of_tensors_is_gathered_into_its_own_batches(indices, order):
    rows = TensorDataset(*table(10))
    own = DataLoader(rows if indices is None else Subset(Subset(rows, indices), range(1, 6)), 2, **order)
    epochs = []
    for source in (own, Batches(own, torch.zeros(1))):
        torch.manual_seed(0)
        epochs.append([*source, *source])
    torch.testing.assert_close(*epochs, rtol=0, atol=0)
