"""MC dropout (Gal and Ghahramani 2016): p(y|x) = mean of p(y|x, θ, maskₖ), with batch norm in evaluation mode."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import nn

from ensbench.engine.prediction import Predictor
from ensbench.methods.contract import Method, Source, Unsuitable
from ensbench.nets.dropout import switch_dropout_on


@dataclass(frozen=True)
class Dropout(Method):
    name = "dropout"
    members_per_pass = 100

    def check(self, source: Source) -> None:
        _with_dropout(source)

    def members(self, source: Source, numbers: Sequence[int]) -> Predictor:
        return source.runner.noisy(_with_dropout(source), [source.seed(number) for number in numbers])


def _with_dropout(source: Source) -> nn.Module:
    network = source.network()
    if not switch_dropout_on(network, source.runner.sample):
        raise Unsuitable("the network has no dropout with p > 0")
    return network
