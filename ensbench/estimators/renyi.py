"""The variational Rényi bound (Li and Turner 2016). For K draws θₖ of q, and a batch of B of the N examples, maximise

    L = log(mean wₖ^(1−α)) / (1 − α),    log wₖ = (N/B) · Σ log p(y | x, θₖ) + log p(θₖ) − log q(θₖ),

which at α = 1 is the mean of log wₖ: the evidence lower bound.
"""

from math import log
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ensbench.errors import checked_number
from ensbench.estimators.keywords import check_unused_keywords
from ensbench.estimators.likelihoods import GaussianLikelihood
from ensbench.estimators.mean_field import MeanField
from ensbench.estimators.training import History, Loop, adam, mean_over
from ensbench.nets.layers import Layer
from ensbench.nets.stacked import tile
from ensbench.nets.variational import flat_gaussians


class VariationalRenyi(MeanField):
    """Gaussian weights in a model's linear and convolutional layers, whose σ starts at softplus(initial_rho).

    Class numbers as targets give the softmax. Anything else has Gaussian noise of `noise_sigma`, or with
    `learn_noise`, noise that is learnt. By default `prior_sigma` is 1 and `initial_rho` −2, and σ is limited to
    preserve a trained classifier.
    """

    def __init__(
        self,
        model: nn.Module,
        alpha: float = 1.0,
        prior_sigma: float | None = None,
        initial_rho: float | None = None,
        *,
        noise_sigma: float | None = None,
        learn_noise: bool = False,
        seed: int = 0,
        **kwargs: Any,
    ) -> None:
        sigma = 0.1 if noise_sigma is None and not learn_noise else noise_sigma
        super().__init__(model, GaussianLikelihood(sigma, learn=learn_noise), prior_sigma, seed)
        check_unused_keywords(self, kwargs)
        self.alpha, self.learn_noise = checked_number("alpha", alpha, float), bool(learn_noise)
        self._has_default_initial_sigma = initial_rho is None
        self.initial_rho = -2.0 if initial_rho is None else checked_number("initial_rho", initial_rho, float, -80, 80)

    def _initial_log_sigma(self, layer: Layer) -> float:
        return log(np.logaddexp(0, self.initial_rho))

    def fit(
        self,
        train_loader: Any,
        val_loader: Any = None,
        num_epochs: int = 100,
        lr: float = 5e-4,
        n_samples: int = 10,
        grad_clip: float | None = 5.0,
        **kwargs: Any,
    ) -> History:
        """Each epoch's `train_loss` and `val_loss`, which are −L / N."""
        draws = checked_number("n_samples", n_samples, int, 1)
        clip = None if grad_clip is None else checked_number("grad_clip", grad_clip, float, 1e-12)
        check_unused_keywords(self, kwargs)

        def loss(x: Tensor, y: Tensor) -> Tensor:
            return renyi_bound(self._log_weights(x, y, draws, batches.examples), self.alpha) / -batches.examples

        with self._fitting():
            batches = self._batches(train_loader)
            valid = None if val_loader is None else self._batches(val_loader, "val_loader")
            modules = self._prepare(batches, guess_task=True)
            validate = None if valid is None else lambda: mean_over(valid, loss)
            constrain = self._initialize_posterior(batches, limit_width=self._has_default_prior)
            self._check_stacking(batches.first[0])
            loop = Loop(
                modules,
                adam([modules], lr),
                lambda x, y: {"train_loss": loss(x, y)},
                validate=validate,
                constrain=constrain,
                clip=clip,
            )
            history = loop.run(batches, num_epochs)
            self._correct_noise(batches, valid)
        return {"val_loss": []} | history

    def _log_weights(self, x: Tensor, y: Tensor, draws: int, examples: int) -> Tensor:
        means, log_sigmas = flat_gaussians(self._bayes_layers())
        noise = means.new_empty(draws, len(means)).normal_()
        drawn = torch.addcmul(means, log_sigmas.exp(), noise)
        outputs = self._run_members(self._split(drawn), tile(x, draws))
        nll = self.likelihood(*self._align(outputs.flatten(0, 1), tile(y, draws))).view(draws, -1).mean(1)
        # log p − log q, in which the factors of 2π cancel
        ratio = (noise.square().sum(1) - drawn.square().sum(1) / self.prior_sigma**2) / 2
        return ratio + (log_sigmas - log(self.prior_sigma)).sum() - examples * nll

    def predict(self, X: Any, n_samples: int = 100) -> tuple[Tensor, Tensor]:
        """The mean, and the samples [n_samples, examples, outputs], without noise. A classifier's are probabilities."""
        members = self.members(X, n_samples)
        samples = self._compute_probabilities(members) if self.classifies else members
        return samples.mean(0), samples

    def forward(self, x: Any) -> Tensor:
        """The outputs of one new draw, even before `fit`."""
        x = self._converted(x)
        self.layers = self.layers or self._convert(x)
        self._handed_out += 1
        return self._run(x, range(self._handed_out - 1, self._handed_out), flatten=self._class_axis is None)[0]

    __call__ = forward

    def _settings(self) -> dict[str, Any]:
        initial_rho = None if self._has_default_initial_sigma else self.initial_rho
        return super()._settings() | {"alpha": self.alpha, "initial_rho": initial_rho, "learn_noise": self.learn_noise}


def renyi_bound(log_weights: Tensor, alpha: float) -> Tensor:
    if alpha == 1:
        return log_weights.mean()
    # In float64, since near α = 1 the division magnifies rounding.
    bound = (((1 - alpha) * log_weights.double()).logsumexp(0) - log(len(log_weights))) / (1 - alpha)
    return bound.to(log_weights.dtype)
