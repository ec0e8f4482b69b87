"""The likelihood of VariationalEnsemble is the loss that was passed, summed over each example's targets."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from ensbench import EnsbenchError, ProbabilisticBackpropagation, VariationalEnsemble, VariationalRenyi
from tests.helpers import table
from tests.test_estimator_models import Postprocessed
from tests.test_estimators import mlp

INPUTS = table(30)[0]
LABELS, WEIGHTS = INPUTS.argmax(1), torch.tensor([0.5, 1.0, 4.0])
POSITION_LABELS = (INPUTS[:, :2] > 0).long() + (INPUTS[:, 1:] > 0)


def create_position_model(shape=(3, 2)):
    return nn.Sequential(mlp(6), nn.Unflatten(1, shape))


def compute_reported_nll(estimator, targets):
    """Return the `nll` of an epoch that changes no weight, with negligible σ."""
    estimator._initial_log_sigma = lambda _: -20.0
    estimator.learning_rate = 1e-12
    return estimator.fit((INPUTS, targets), epochs=1, verbose=False)["nll"][0]


@pytest.mark.parametrize(
    ("create_loss", "model", "targets"),
    [
        (partial(nn.BCEWithLogitsLoss, pos_weight=WEIGHTS), mlp(3), (INPUTS > 0).float()),
        (nn.BCELoss, Postprocessed(mlp(3), torch.sigmoid), INPUTS.sigmoid()),
        (partial(nn.CrossEntropyLoss, WEIGHTS, label_smoothing=0.2), mlp(3), LABELS),
        (partial(nn.CrossEntropyLoss, ignore_index=1), mlp(3), LABELS),
        (nn.CrossEntropyLoss, mlp(3), LABELS.where(LABELS > 0, -100)),
        (partial(nn.CrossEntropyLoss, WEIGHTS), mlp(3), INPUTS.softmax(1)),
        (partial(nn.CrossEntropyLoss, WEIGHTS, ignore_index=0), create_position_model(), POSITION_LABELS),
        (nn.CrossEntropyLoss, create_position_model(), INPUTS.repeat(1, 2).view(-1, 3, 2).softmax(1)),
        (partial(nn.NLLLoss, WEIGHTS), nn.Sequential(create_position_model(), nn.LogSoftmax(1)), POSITION_LABELS),
        (nn.MSELoss, mlp(3), INPUTS),
        (partial(nn.HuberLoss, delta=0.3), create_position_model(), INPUTS.repeat(1, 2).view(-1, 3, 2)),
        (nn.PoissonNLLLoss, mlp(3), INPUTS.abs().round()),
        (nn.MultiMarginLoss, mlp(3), LABELS),
        (nn.MultiLabelMarginLoss, mlp(3), F.pad(LABELS[:, None], (0, 2), value=-1)),
    ],
)
def test_nll_is_the_summed_loss_per_example_for_every_reduction(create_loss, model, targets):
    expected = create_loss(reduction="sum")(model(INPUTS), targets).item() / len(INPUTS)
    for reduction in ("mean", "sum", "none"):
        loss = create_loss(reduction=reduction)
        assert compute_reported_nll(VariationalEnsemble(model, loss), targets) == pytest.approx(expected, rel=1e-3)
        assert loss.reduction == reduction


@pytest.mark.parametrize("reduce", [torch.mean, torch.sum, torch.clone])
def test_a_custom_loss_may_return_a_mean_a_sum_or_each_examples_value(reduce):
    class AbsoluteError(nn.Module):
        def forward(self, outputs, targets):
            return reduce((outputs - targets).abs().sum(1))

    expected = (mlp(3)(INPUTS) - INPUTS).abs().sum(1).mean().item()
    actual = compute_reported_nll(VariationalEnsemble(mlp(3), AbsoluteError()), INPUTS)
    assert actual == pytest.approx(expected, rel=1e-3)


def test_cross_entropy_arguments_survive_saving_in_the_models_dtype():
    estimator = VariationalEnsemble(mlp(3).double(), nn.CrossEntropyLoss(WEIGHTS, ignore_index=1, label_smoothing=0.1))
    expected = compute_reported_nll(estimator, LABELS)
    estimator.save("saved.pt")
    actual = compute_reported_nll(VariationalEnsemble.load("saved.pt", mlp(3)), LABELS)
    assert actual == pytest.approx(expected, rel=1e-3)  # the layers' variance floor adds noise of 1e-4


@pytest.mark.parametrize("estimator_type", [VariationalEnsemble, VariationalRenyi])
@pytest.mark.parametrize(("shape", "class_axis"), [((3, 2), 1), ((2, 3), 2)])
def test_per_position_labels_give_probabilities_over_the_class_axis(estimator_type, shape, class_axis):
    estimator = estimator_type(create_position_model(shape))
    estimator.fit((INPUTS, POSITION_LABELS), None, 1)
    estimator.save("saved.pt")
    expected = torch.stack([model(INPUTS).softmax(class_axis) for model in estimator.sample_models(4)]).mean(0)
    loaded = estimator_type.load("saved.pt", create_position_model(shape))
    torch.testing.assert_close(loaded.predict(INPUTS, 4)[0], expected)


@pytest.mark.parametrize(
    ("loss", "targets", "message"),
    [
        (nn.MSELoss(), INPUTS[:, 0], r"3 outputs, but the targets have shape \[30\]"),
        (nn.CrossEntropyLoss(), LABELS + 0.5, "expected integer class indices"),
        (nn.CrossEntropyLoss(), LABELS + 1, "CrossEntropyLoss fails .* out of bounds"),
        (nn.NLLLoss(), INPUTS.softmax(1), "got class probabilities"),
        (nn.BCELoss(), INPUTS > 0, "BCELoss fails .* between 0 and 1"),
    ],
)
def test_targets_that_the_loss_cannot_take_are_rejected(loss, targets, message):
    with pytest.raises(EnsbenchError, match=message):
        VariationalEnsemble(mlp(3), loss).fit((INPUTS, targets))


def test_a_misspelled_keyword_raises_and_an_unrelated_one_is_ignored():
    for estimator, keyword, message in (
        (VariationalEnsemble(mlp(3)), "num_epochs", "pass epochs= to fit"),
        (VariationalEnsemble(mlp(3)), "lr", "pass learning_rate= to the constructor"),
        (VariationalRenyi(mlp(3)), "n_sample", "pass n_samples= to fit"),
        (ProbabilisticBackpropagation(mlp()), "epochs", "pass num_epochs= to fit"),
    ):
        with pytest.raises(EnsbenchError, match=message):
            estimator.fit((INPUTS, LABELS), **{keyword: 1})
    with pytest.warns(UserWarning, match="unknown keyword verbose"):
        VariationalRenyi(mlp(3)).fit((INPUTS, LABELS), num_epochs=1, verbose=False)
