"""BNNLR (Maroñas, Paredes and Ramos 2020): a member is one draw of a Bayesian network on a regular network's logits.

It has the residual form, and is fitted on the half of the test set that it does not predict.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass

from torch import Tensor

from ensbench.engine.prediction import Batch, Predictor
from ensbench.estimators.bnnlr.calibrator import BNNLRCalibrator
from ensbench.estimators.bnnlr.settings import Hyperparameters
from ensbench.methods.contract import Half, Method, Source, State


@dataclass(frozen=True)
class Bnnlr(Hyperparameters, Method):
    name = "bnnlr"
    members_per_pass = 100

    def tune(self, source: Source, half: Half) -> State:
        network = source.with_weights({})
        (log_probs,) = half.predict(lambda batch: network(batch.images)[None], 1)
        # M is the ensemble's size here, so no example is held out to choose it.
        calibrator = BNNLRCalibrator(device=source.runner.device, seed=source.seed(-1), n_samples=1, **asdict(self))
        calibrator.fit(log_probs, half.labels, kind="logits")
        return {"temperature": calibrator.temperature, "calibrator": calibrator.state()}

    def members(self, source: Source, numbers: Sequence[int]) -> Predictor:
        network = source.with_weights({})
        form = BNNLRCalibrator.from_state(source.tuned["calibrator"], source.runner.device).form
        draws = form.network.draw([source.seed(number) for number in numbers])

        def log_probs(batch: Batch) -> Tensor:
            return form.new_logits(draws, form.encode(network(batch.images).T.contiguous())).log_softmax(1).mT

        return log_probs
