"""From what a user types as METHOD to a method."""

from dataclasses import MISSING, dataclass, fields

from ensbench.errors import EnsbenchError, choose
from ensbench.methods.batchens import BatchEnsemble
from ensbench.methods.bnnlr import Bnnlr
from ensbench.methods.contract import Method
from ensbench.methods.csgld import CyclicalSGLD
from ensbench.methods.deepens import DeepEnsemble
from ensbench.methods.dropout import Dropout
from ensbench.methods.fge import FastGeometricEnsemble
from ensbench.methods.kfacl import KfacLaplace
from ensbench.methods.onenet import OneNet
from ensbench.methods.sse import SnapshotEnsemble
from ensbench.methods.swag import Swag
from ensbench.methods.vi import VariationalInference
from ensbench.options.benchmark import EvalOptions
from ensbench.plugins import is_plugin, load_plugin
from ensbench.store.files import check_name

METHODS: dict[str, type[Method]] = {
    method.name: method
    for method in (
        DeepEnsemble,
        OneNet,
        Dropout,
        SnapshotEnsemble,
        CyclicalSGLD,
        FastGeometricEnsemble,
        Swag,
        VariationalInference,
        KfacLaplace,
        BatchEnsemble,
        Bnnlr,
    )
}


@dataclass(frozen=True)
class Found:
    method: type[Method]
    source_digest: str = ""  # of a user's own code

    @property
    def recipe_digest(self) -> str:
        """Empty where training runs none of that code."""
        return "" if self.method.recipe.__module__.startswith("ensbench.") else self.source_digest


def find_method(spec: str, *, for_training: bool = False) -> Found:
    if not is_plugin(spec):
        known: dict[str, type[Method]] = {"regular": DeepEnsemble, **METHODS} if for_training else METHODS
        return Found(known[choose(spec, known, "method", " or file.py:Name")])
    plugin = load_plugin(spec)
    method = plugin.value
    if not (isinstance(method, type) and issubclass(method, Method)):
        raise EnsbenchError(f"{spec}: must be a subclass of ensbench.Method")
    if getattr(method, "name", "deepens") in METHODS:  # or its logs would replace a built-in method's
        raise EnsbenchError(f'{spec}: needs a name of its own, such as name = "{plugin.name.lower()}"')
    check_name(method.name, "the method's name")
    for option in fields(method):
        if option.default is MISSING or option.name in (flag.name for flag in fields(EvalOptions)):
            raise EnsbenchError(f"{spec}: the field {option.name} needs a default, and a name that no flag of eval has")
    return Found(method, plugin.source_digest)
