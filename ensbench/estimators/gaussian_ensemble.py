"""Ensembles for regression whose members each predict a mean and a variance, and all train in one pass."""

from abc import abstractmethod
from collections import OrderedDict
from collections.abc import Sequence
from math import ceil, log
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ensbench.engine.seeding import seeded
from ensbench.errors import EnsbenchError, checked_number
from ensbench.estimators.base import Estimator
from ensbench.estimators.batches import Batches
from ensbench.estimators.likelihoods import gaussian_nll
from ensbench.estimators.model_copy import converge_spectral_norms
from ensbench.estimators.outputs import detect_activation
from ensbench.estimators.training import History, Loop, adam, paired_losses
from ensbench.hashing import derive_seed
from ensbench.nets.mlp import Standardise, checked_sizes, relu_network
from ensbench.nets.stacked import Stacks, get_batch_outputs, tile
from ensbench.nets.trial import logits_of

STEPS, LEAST_VARIANCE, MOST_MEMBERS = 3000, 1e-6, 1000


class GaussianHead(Standardise):
    """[examples, 2 × outputs] to the means and then the variances, in the targets' units."""

    def forward(self, rows: Any) -> Tensor:
        mean, raw = _join_outputs(rows, len(self.mean)).chunk(2, 1)
        scale, shift = self.scale.to(mean.dtype), self.mean.to(mean.dtype)
        return torch.cat([mean * scale + shift, (F.softplus(raw) + LEAST_VARIANCE) * scale.square()], 1)


def _join_outputs(output: Any, target_count: int) -> Tensor:
    """Unwrap a model's `output`. A pair (means, variances) becomes one tensor."""
    is_pair = isinstance(output, tuple | list) and len(output) == 2 and all(map(torch.is_tensor, output))
    if is_pair and output[0].shape == output[1].shape and output[0].shape[1:].numel() == target_count:
        return torch.cat([part.reshape(-1, target_count) for part in output], 1)
    return logits_of(output)


class GaussianEnsemble(Estimator):
    """`layer_sizes` runs from the inputs to the targets. A `model` gives two columns for each target: means first."""

    def __init__(
        self, model: nn.Module | None, layer_sizes: Sequence[int] | None, ensemble_size: int, seed: int
    ) -> None:
        if (model is None) == (layer_sizes is None):
            raise EnsbenchError("give either a model or layer_sizes")
        self.layer_sizes = None if layer_sizes is None else checked_sizes(layer_sizes)
        self.ensemble_size = checked_number("ensemble_size", ensemble_size, int, 1, MOST_MEMBERS)
        parts: OrderedDict[str, Any] = OrderedDict(network=model)
        if sizes := self.layer_sizes:
            with seeded(torch.device("cpu"), derive_seed(checked_number("seed", seed, int, 0), "start")):
                parts = OrderedDict(inputs=Standardise(sizes[0]), network=relu_network([*sizes[:-1], 2 * sizes[-1]]))
        super().__init__(nn.Sequential(parts) if isinstance(parts["network"], nn.Module) else parts["network"], seed)

    @property
    def _data_like(self) -> Tensor:
        return self._like.new_empty(0, dtype=torch.float64 if self.layer_sizes else None)  # until it is standardised

    @abstractmethod
    def _convert(self) -> None:
        """Give `layers` their members."""

    @abstractmethod
    def _all_stacks(self) -> Stacks: ...

    def _penalty(self, stacks: Stacks) -> Tensor | float:
        """The members' mean negative log prior."""
        return 0.0

    def _stacks(self, numbers: Sequence[int]) -> Stacks:
        rows = list(numbers)
        return {name: (w[rows], None if b is None else b[rows]) for name, (w, b) in self._all_stacks().items()}

    def fit(
        self,
        train_loader: Any,
        val_loader: Any = None,
        num_epochs: int | None = None,
        lr: float = 0.01,
        verbose: bool = False,
    ) -> History:
        """By default for about 3,000 steps. It ends with the weights that did best on `val_loader`.

        Given a table and no `val_loader`, it holds out a part of it for that. Returns `train_loss` and `val_loss`.
        """
        with self._fitting():
            batches = self._batches(train_loader)
            if not self.layers:
                self._start(batches)
            self._check_stacking(batches.first[0])
            valid = None if val_loader is None else self._batches(val_loader, "val_loader")
            fits_in_memory = batches.arrays or batches.first[0].ndim <= 2  # as a table does
            if valid is None and self.estimates_test_error and fits_in_memory:
                batches, valid = batches.hold_out(self.seed)

            def losses(x: Tensor, y: Tensor) -> dict[str, Tensor]:
                stacks = self._all_stacks()
                return {"train_loss": self._nll(stacks, x, y).mean() + self._penalty(stacks) / batches.examples}

            def mixture_nll(x: Tensor, y: Tensor) -> Tensor:
                size = self.ensemble_size
                return log(size) - (-self._nll(self._all_stacks(), tile(x, size), tile(y, size))).logsumexp(0)

            optimizer, epochs = adam([self.model], lr), ceil(STEPS / len(batches)) if num_epochs is None else num_epochs
            loop = Loop(
                self.model,
                optimizer,
                losses,
                validate=None if valid is None else paired_losses(valid, mixture_nll),
                keep_best=True,
                members=self.ensemble_size,
                verbose=verbose,
            )
            return loop.run(batches, epochs)

    def _start(self, batches: Batches) -> None:
        x, y = batches.first
        converge_spectral_norms(self.model)
        self._trial(x)
        with torch.no_grad():
            targets = y[0].numel()
            width = get_batch_outputs(_join_outputs(self.model(x.clone()), targets), len(x))[0].numel()
        if width != 2 * targets:
            wanted = "end with" if self.layer_sizes else "give a mean and a variance for each of"
            raise EnsbenchError(
                f"the {'layer_sizes' if self.layer_sizes else 'model'} must {wanted} the {targets} targets"
            )
        if activation := detect_activation(self.model, x):
            raise EnsbenchError(
                f"the model ends in a {activation}, but its means must be unbounded, because the targets are "
                f"standardised: remove the {activation}"
            )
        self.layers = self._treatable(x)
        head = self._add_head(targets)
        if self.layer_sizes:
            x, y = batches.whole()
            self.model.inputs.adapt(x)  # type: ignore[union-attr,operator]
        else:
            y = torch.cat([y for _, y in batches])
        head.adapt(y.reshape(len(y), -1).to(self._like))
        self._convert()

    def _add_head(self, targets: int) -> GaussianHead:
        head = GaussianHead(targets).to(self.device)
        self.model.add_module("head", head)
        return head

    def _nll(self, stacks: Stacks, x: Tensor, y: Tensor) -> Tensor:
        """[members, examples], from a batch for each member."""
        mean, variance = self._run_members(stacks, x).flatten(0, 1).chunk(2, 1)
        return gaussian_nll(mean, variance, y).view(self.ensemble_size, -1)

    def _first(self, count: int | None, what: str) -> range:
        self._require_fitted()
        return range(self.ensemble_size if count is None else checked_number(what, count, int, 1, self.ensemble_size))

    def members(self, X: Any, n_samples: int | None = None) -> Tensor:
        """[members, examples, 2 × outputs]: each one's means, and then its variances."""
        return self._run(self._inputs(X), self._first(n_samples, "n_samples"))

    def sample_models(self, n_models: int | None = None) -> list[nn.Module]:
        """The members, as plain modules that give the means and then the variances."""
        return [self._model(number) for number in self._first(n_models, "n_models")]

    def predict_moments(self, X: Any) -> tuple[Tensor, Tensor, Tensor]:
        """The mean, the aleatoric variance and the epistemic variance, each [examples, outputs]."""
        means, variances = self.members(X).chunk(2, 2)
        return means.mean(0), variances.mean(0), means.var(0, correction=0)

    predict = predict_moments

    def _settings(self) -> dict[str, Any]:
        return {"layer_sizes": self.layer_sizes, "ensemble_size": self.ensemble_size}

    def _restore(self, state: dict[str, Any]) -> None:
        self._add_head(len(state["state_dict"]["head.mean"]))
        self._convert()


class IndependentEnsemble(GaussianEnsemble):
    """A deep ensemble (Lakshminarayanan et al. 2017): each member has its own start, and its own order of the data."""

    _added = ("member_weight", "member_bias")

    def __init__(
        self,
        model: nn.Module | None = None,
        layer_sizes: Sequence[int] | None = None,
        ensemble_size: int = 10,
        *,
        seed: int = 0,
    ) -> None:
        super().__init__(model, layer_sizes, ensemble_size, seed)

    def _convert(self) -> None:
        for layer in self.layers.values():
            bound = layer.weight[0].numel() ** -0.5  # as torch starts a layer
            for key, own in list(layer.named_parameters()):
                stack = own.new_empty(self.ensemble_size, *own.shape).uniform_(-bound, bound)
                layer.register_parameter(f"member_{key}", nn.Parameter(stack))

    def _all_stacks(self) -> Stacks:
        parameters: dict[str, Any] = {name: layer._parameters for name, layer in self.layers.items()}
        return {name: (own["member_weight"], own.get("member_bias")) for name, own in parameters.items()}
