"""How many independently trained networks is an ensembling method worth, and what did it cost?"""

__version__ = "0.7.0"

# Lazy, so that scoring never waits for torch.
lazy from ensbench.errors import EnsbenchError
lazy from ensbench.estimators.anchored import AnchoredBatchEnsemble
lazy from ensbench.estimators.bnnlr.calibrator import BNNLRCalibrator
lazy from ensbench.estimators.laplace import LaplaceApproximation
lazy from ensbench.estimators.likelihoods import GaussianLikelihood
lazy from ensbench.estimators.pbp import ProbabilisticBackpropagation
lazy from ensbench.estimators.renyi import VariationalRenyi
lazy from ensbench.estimators.vi import VariationalEnsemble
lazy from ensbench.methods.contract import Method, Unsuitable
lazy from ensbench.methods.regular import Regular
lazy from ensbench.nets.catalog import build_network
lazy from ensbench.nets.rank_one import BatchLinear
lazy from ensbench.report.report import Report
lazy from ensbench.scoring.curves import compute_metrics, fit_temperature, score_curve
lazy from ensbench.scoring.dee import deep_ensemble_equivalent

__all__ = [
    "AnchoredBatchEnsemble",
    "BNNLRCalibrator",
    "BatchLinear",
    "EnsbenchError",
    "GaussianLikelihood",
    "LaplaceApproximation",
    "Method",
    "ProbabilisticBackpropagation",
    "Regular",
    "Report",
    "Unsuitable",
    "VariationalEnsemble",
    "VariationalRenyi",
    "build_network",
    "compute_metrics",
    "deep_ensemble_equivalent",
    "fit_temperature",
    "score_curve",
]
