"""Deep ensembles (Lakshminarayanan et al. 2017): p(y|x) = mean of p(y|x, θₖ), each θₖ trained from its own seed."""

from dataclasses import dataclass

from ensbench.methods.contract import Method


@dataclass(frozen=True)
class DeepEnsemble(Method):
    name = "deepens"
    pools_runs = True
    members_per_checkpoint = 1
