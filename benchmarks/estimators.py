"""The estimators' jobs. Peers and ours get the same network and the same DataLoader."""

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks import plain_estimators
from benchmarks.sides import Side, Work
from ensbench import LaplaceApproximation, ProbabilisticBackpropagation, VariationalRenyi
from ensbench.estimators.gaussian_ensemble import IndependentEnsemble
from ensbench.nets.mlp import relu_network

ROWS, COLUMNS, HIDDEN = 927, 8, 50  # the size of the concrete table's training part


def table(side: Side, rows: int = ROWS) -> tuple[Tensor, Tensor]:
    x = torch.randn(rows, COLUMNS, generator=torch.Generator().manual_seed(0)).to(side.device)
    return x, x[:, 0].sin() + x[:, 1] * x[:, 2]


def loader_of(x: Tensor, y: Tensor) -> DataLoader:
    return DataLoader(TensorDataset(x, y), 100, shuffle=True)


def pbp(side: Side, epochs: int) -> Work:
    if side.plain:
        from bensemble.methods.probabilistic_backpropagation import PBPEngine
    kind, (x, y) = PBPEngine if side.plain else ProbabilisticBackpropagation, table(side)
    loader = loader_of(x.cpu().double(), y.cpu().double()[:, None])
    return lambda: kind(layer_sizes=[COLUMNS, HIDDEN, 1]).fit(loader, num_epochs=epochs)


def renyi(side: Side, draws: int, epochs: int) -> Work:
    (x, y), estimator = table(side), VariationalRenyi(relu_network([COLUMNS, HIDDEN, 1]).to(side.device), 0.5)
    estimator.fit((x, y), num_epochs=1)
    layers, size = list(estimator.layers.values()), (COLUMNS + 2) * HIDDEN + 1

    def plain() -> None:
        optimizer = torch.optim.Adam(estimator.model.parameters(), 5e-4)
        for rows in (rows for _ in range(epochs) for rows in torch.randperm(ROWS, device=side.device).split(100)):
            noises, batch = torch.randn(draws, size, device=side.device), (x[rows], y[rows])
            weights = torch.stack([plain_estimators.log_weight(layers, *batch, z, ROWS, 1, 0.1) for z in noises])
            optimizer.zero_grad()
            (-2 * (weights / 2).logsumexp(0) / ROWS).backward()
            nn.utils.clip_grad_value_(estimator.model.parameters(), 5)
            optimizer.step()

    return plain if side.plain else lambda: estimator.fit((x, y), num_epochs=epochs, n_samples=draws)


def ensemble(side: Side, members: int, epochs: int) -> Work:
    """Ours also validates after each epoch, on rows of its own."""
    (x, y), valid = table(side), table(side, 100)

    def ours() -> object:
        estimator = IndependentEnsemble(layer_sizes=[COLUMNS, HIDDEN, 1], ensemble_size=members).to(side.device)
        return estimator.fit((x, y), valid, epochs)

    return (
        (lambda: [plain_estimators.train_member(x, y, HIDDEN, epochs) for _ in range(members)]) if side.plain else ours
    )


def laplace(side: Side, case: str, size: int, new_size: int, use_defaults: bool = False) -> Work:
    """Gauss-Newton Kronecker factors of all layers from all examples, then linearised predictions from 100 draws."""
    if case == "table":
        (x, y), model, likelihood = table(side, size), relu_network([COLUMNS, HIDDEN, 1]), "regression"
        y = y[:, None]
    else:
        x, y, likelihood = torch.randn(size, 1, 28, 28), torch.arange(size) % 10, "classification"
        blocks = [nn.Conv2d(1, 6, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2)]
        stem, sizes = (blocks, [256, 120, 84, 10]) if case == "LeNet" else ([], [784, 100, 10])
        model = nn.Sequential(*stem, nn.Flatten(), *relu_network(sizes))
    x, model = x.to(side.device), model.to(side.device).eval()
    loader = loader_of(x, y.to(side.device))

    def ours() -> object:
        fixed_value = None if use_defaults else 1.0  # the peer's default for both
        estimator = LaplaceApproximation(model, likelihood=likelihood, noise_sigma=fixed_value)
        estimator.fit(loader, prior_precision=fixed_value, num_samples=None)
        return estimator.predict(x[:new_size])[0].cpu()

    def peer() -> object:
        from laplace import Laplace

        posterior = Laplace(model, likelihood, "all", "kron")
        posterior.fit(loader)
        return [posterior(part, pred_type="glm", link_approx="mc", n_samples=100) for part in x[:new_size].split(100)]

    return peer if side.plain else ours
