"""Jobs that other libraries do too. Each side gets its input in the form that it likes best."""

import torch
from torch import Tensor, nn

from benchmarks import synthetic
from benchmarks.estimators import COLUMNS, HIDDEN, loader_of, table
from benchmarks.sides import Side, Work
from ensbench import LaplaceApproximation, VariationalEnsemble, VariationalRenyi, compute_metrics, fit_temperature
from ensbench.nets.mlp import relu_network

DRAWS = 100


def temperature(side: Side, examples: int, classes: int) -> Work:
    # probmetrics imports pytorch-minimize, which needs this removed decorator. The calibrator below runs none of it.
    vars(torch.jit).setdefault("script", lambda function: function)
    from probmetrics.calibrators import TemperatureScalingCalibrator
    from probmetrics.distributions import CategoricalLogits

    (logits,), labels = synthetic.members(1, examples, classes)
    scores, targets = torch.from_numpy(logits), torch.from_numpy(labels)
    if side.plain:
        return lambda: TemperatureScalingCalibrator().fit_torch(CategoricalLogits(scores), targets)
    return lambda: fit_temperature(logits, labels)


def metrics(side: Side, examples: int, classes: int) -> Work:
    """torchmetrics has no `aurc`, and takes `ll` and `brier` from torch. It checks its inputs, as we do."""
    from torchmetrics.functional import mean_squared_error
    from torchmetrics.functional.classification import multiclass_accuracy, multiclass_calibration_error

    (logits,), labels = synthetic.members(1, examples, classes)
    scores, targets = torch.from_numpy(logits), torch.from_numpy(labels)

    def peer() -> object:
        probabilities = scores.softmax(1)
        return (
            multiclass_accuracy(probabilities, targets, classes, average="micro"),
            nn.functional.cross_entropy(scores, targets),
            classes * mean_squared_error(probabilities, torch.eye(classes)[targets]),
            multiclass_calibration_error(probabilities, targets, classes, n_bins=15),
        )

    return peer if side.plain else lambda: compute_metrics(logits, labels)


def _bensemble_network() -> nn.Module:
    from bensemble.layers import BayesianLinear

    return nn.Sequential(BayesianLinear(COLUMNS, HIDDEN), nn.ReLU(), BayesianLinear(HIDDEN, 1))


def variational(side: Side, rows: int, epochs: int, draws: int) -> Work:
    """Fit, and predict the rows. One draw a step is variational inference, and more are Rényi's bound at α = 0.5.

    bensemble has the layers and the loss, and leaves the loop to its user.
    """
    x, y = table(side, rows)
    loader = loader_of(x, y[:, None])

    def ours() -> object:
        network = relu_network([COLUMNS, HIDDEN, 1]).to(side.device)
        if draws == 1:
            (estimator := VariationalEnsemble(network)).fit(loader, epochs=epochs, verbose=False)
        else:
            (estimator := VariationalRenyi(network, 0.5)).fit(loader, num_epochs=epochs, n_samples=draws)
        return estimator.predict(x, DRAWS)[0].cpu()

    def peer() -> object:
        from bensemble.losses import GaussianLikelihood, VariationalLoss
        from bensemble.utils import get_total_kl, predict_with_uncertainty

        network = _bensemble_network().to(side.device)
        loss = VariationalLoss(GaussianLikelihood(), 1.0 if draws == 1 else 0.5, len(loader)).to(side.device)
        optimizer = torch.optim.Adam([*network.parameters(), *loss.parameters()])
        for inputs, targets in (batch for _ in range(epochs) for batch in loader):
            outputs = torch.stack([network(inputs) for _ in range(draws)])
            optimizer.zero_grad()
            loss(outputs, targets.expand_as(outputs), get_total_kl(network)).sum().backward()
            optimizer.step()
        return predict_with_uncertainty(network, x, DRAWS)[0].cpu()

    return peer if side.plain else ours


def bensemble_laplace(side: Side, sizes: list[int], rows: int) -> Work:
    """Curvature from all rows, then the probabilities of 500 from 100 draws: of its networks, or of our outputs."""
    x, y = torch.randn(rows, sizes[0], device=side.device), torch.arange(rows, device=side.device) % sizes[-1]
    network, loader = relu_network(sizes).to(side.device).eval(), loader_of(x, y)

    def ours() -> Tensor:
        (estimator := LaplaceApproximation(network)).fit(loader, num_samples=None, prior_precision=1.0)  # the peer's
        return estimator.predict(x[:500], DRAWS)[0].cpu()

    @torch.no_grad()
    def peer() -> Tensor:
        from bensemble import LaplaceApproximation as Theirs

        (estimator := Theirs(network, "classification")).compute_curvature(loader, rows)
        return torch.stack([model(x[:500]).softmax(1) for model in estimator.sample_models(DRAWS)]).mean(0).cpu()

    return peer if side.plain else ours
