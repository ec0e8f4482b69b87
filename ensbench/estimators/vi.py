"""Variational inference (Blundell et al. 2015): minimise  mean negative log-likelihood + kl_weight · KL / N."""

from copy import deepcopy
from math import log
from typing import Any

import torch
from torch import Tensor, nn

from ensbench.errors import EnsbenchError, checked_number
from ensbench.estimators.keywords import check_unused_keywords
from ensbench.estimators.likelihoods import GaussianLikelihood
from ensbench.estimators.losses import use_sum_reduction
from ensbench.estimators.mean_field import MeanField
from ensbench.estimators.training import History, Loop, adam, mean_over
from ensbench.nets.layers import Layer
from ensbench.nets.variational import BayesLayer, flat_gaussians, gaussian_kl


class VariationalEnsemble(MeanField):
    """Gaussian weights in a model's linear and convolutional layers, under a N(0, prior_sigma²) prior.

    Without a `likelihood`, class numbers as targets give the softmax, and anything else a learnt Gaussian noise.
    Without a `prior_sigma` and a `kl_weight`, they are 1 and 0.1, and σ is limited to preserve a trained classifier.
    """

    def __init__(
        self,
        model: nn.Module,
        likelihood: nn.Module | None = None,
        learning_rate: float = 1e-3,
        prior_sigma: float | None = None,
        auto_convert: bool = True,
        *,
        seed: int = 0,
        **kwargs: Any,
    ) -> None:
        if not isinstance(likelihood, nn.Module | None):
            raise EnsbenchError("likelihood must be a module, such as GaussianLikelihood() or nn.CrossEntropyLoss()")
        super().__init__(model, GaussianLikelihood() if likelihood is None else deepcopy(likelihood), prior_sigma, seed)
        check_unused_keywords(self, kwargs)
        use_sum_reduction(self.likelihood)
        self.learning_rate = checked_number("learning_rate", learning_rate, float, 1e-12)
        self.auto_convert, self._guesses_task = bool(auto_convert), likelihood is None
        self.optimizer: torch.optim.Optimizer | None = None

    def fit(
        self,
        train_loader: Any,
        val_loader: Any = None,
        epochs: int = 100,
        kl_weight: float | None = None,
        verbose: bool = True,
        **kwargs: Any,
    ) -> History:
        """Each epoch's `train_loss`, which is `nll` + kl_weight · `kl`; `kl` is per example. Takes `device=`."""
        limit_width = self._has_default_prior and kl_weight is None
        kl_factor = 0.1 if kl_weight is None else checked_number("kl_weight", kl_weight, float, 0)
        self.to(kwargs.pop("device", None) or self.device)
        check_unused_keywords(self, kwargs)

        def nll(x: Tensor, y: Tensor) -> Tensor:
            return self._compute_nll(self._compute_outputs(x), y)

        def losses(x: Tensor, y: Tensor) -> dict[str, Tensor]:
            fit = nll(x, y)
            kl = gaussian_kl(*flat_gaussians(self._bayes_layers()), log(self.prior_sigma)) / batches.examples
            return {"train_loss": fit + kl_factor * kl, "nll": fit, "kl": kl}

        with self._fitting():
            batches = self._batches(train_loader)
            valid = None if val_loader is None else self._batches(val_loader, "val_loader")
            modules = self._prepare(batches, guess_task=self._guesses_task)
            validate = None if valid is None else lambda: mean_over(valid, nll)
            constrain = self._initialize_posterior(batches, limit_width=limit_width)
            self.optimizer = adam([modules], self.learning_rate)
            loop = Loop(modules, self.optimizer, losses, validate=validate, constrain=constrain, verbose=verbose)
            history = loop.run(batches, epochs)
            self._correct_noise(batches, valid)
        return history

    def _convert(self, x: Tensor) -> dict[str, Layer]:
        own = {name: layer for name, layer in self.model.named_modules() if isinstance(layer, BayesLayer)}
        if not (own or self.auto_convert):
            raise EnsbenchError("with auto_convert=False, the model must already have ensbench's variational layers")
        return dict(own) or super()._convert(x)

    def predict(self, X: Any, n_samples: int = 100) -> tuple[Tensor, Tensor]:
        """The mean and standard deviation, on the CPU: of the target with its noise, or of the probabilities."""
        members = self.members(X, n_samples)
        if isinstance(self.likelihood, nn.BCEWithLogitsLoss):
            members = members.sigmoid()
        variance, mean = torch.var_mean(
            self._compute_probabilities(members) if self.classifies else members, 0, correction=0
        )
        if isinstance(self.likelihood, GaussianLikelihood):
            variance = variance + self.likelihood.sigma.square()
        return mean.cpu(), variance.sqrt().cpu()

    def _settings(self) -> dict[str, Any]:
        return super()._settings() | {"learning_rate": self.learning_rate, "auto_convert": self.auto_convert}

    def _state(self) -> dict[str, Any]:
        return super()._state() | {"learns_noise": any(each.requires_grad for each in self.likelihood.parameters())}

    def _restore(self, state: dict[str, Any]) -> None:
        if state["likelihood"] not in ("Categorical", type(self.likelihood).__name__):
            raise EnsbenchError(f"was fitted with a {state['likelihood']}, so load needs one as likelihood=")
        super()._restore(state)
        self.likelihood.requires_grad_(state["learns_noise"])
