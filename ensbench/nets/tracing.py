"""A network as a torch.fx graph, annotated by a trial run."""

from typing import Any

import torch
from torch import Tensor, fx, nn


class _Annotator(fx.Interpreter):
    def __init__(self, graph: fx.GraphModule, device: torch.device) -> None:
        super().__init__(graph)
        self.generator = default_generator(device)

    def run_node(self, n: fx.Node) -> Any:
        before = self.generator.get_state()
        result = super().run_node(n)
        n.meta["random"] = not torch.equal(before, self.generator.get_state())
        n.meta["shape"] = result.shape if isinstance(result, Tensor) else None
        return result


def default_generator(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index or 0] if device.type == "cuda" else torch.default_generator


def trace(network: nn.Module, sample: Tensor) -> fx.GraphModule:
    """Each node's `meta` tells its `shape` on `sample`, and whether it is `random`. Layers are shared, not copied."""
    graph = fx.symbolic_trace(nn.Sequential(network))  # wrapped, so that optional arguments keep their defaults
    _Annotator(graph, sample.device).run(sample.clone())
    return graph


def split_at_first_random(graph: fx.GraphModule) -> tuple[fx.GraphModule, fx.GraphModule]:
    """(fixed, rest), where `rest(*fixed(x))` is `graph(x)` and `fixed` draws no random numbers."""
    nodes = list(graph.graph.nodes)
    cut = next(index for index, node in enumerate(nodes) if node.meta.get("random") or node.op == "output")
    later = set(nodes[cut:])
    handed_over = [node for node in nodes[:cut] if later.intersection(node.users)]

    fixed, rest = fx.Graph(), fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    for node in nodes[:cut]:
        copies[node] = fixed.node_copy(node, copies.__getitem__)
    fixed.output(tuple(copies[node] for node in handed_over))
    copies = {node: rest.placeholder(node.name) for node in handed_over}
    for node in nodes[cut:]:
        copies[node] = rest.node_copy(node, copies.__getitem__)
    return fx.GraphModule(graph, fixed), fx.GraphModule(graph, rest)
