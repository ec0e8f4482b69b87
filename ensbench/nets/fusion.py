"""Merge a traced network's layers for inference: batch norm into the convolution before it, and
the residual sum and the ReLU after it. The traced network's own layers are left as they are."""

import operator

import torch
from torch import fx, nn

from ensbench.nets import rank_one, variational
from ensbench.nets.folding import CudnnConv, Float32Linear, FoldedConv
from ensbench.nets.onednn import FusedConv, FusedLinear

RELUS = (torch.relu, torch.relu_, nn.functional.relu, "relu", "relu_")
SUMS = (operator.add, torch.add, "add", "add_")


def fuse(graph: fx.GraphModule, device: torch.device, dtype: torch.dtype) -> fx.GraphModule:
    if device.type == "cuda":
        kernels = "" if torch.version.hip else "cudnn"
    else:
        kernels = "onednn" if torch.backends.mkldnn.is_available() else ""
    for node in [node for node in graph.graph.nodes if type(_unhooked_layer(graph, node)) in (nn.Conv2d, nn.Linear)]:
        _fuse_chain(graph, node, dtype, kernels)
    for node in graph.graph.find_nodes(op="call_method", target="view"):
        node.target = "reshape"  # fused layers give channels-last tensors, which `view` may refuse
    graph.delete_all_unused_submodules()
    graph.recompile()
    return graph


class _WholeLayers(fx.Tracer):
    """Does not look inside variational and rank-one layers, which it could not trace."""

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return type(m).__module__ in (variational.__name__, rank_one.__name__) or super().is_leaf_module(
            m, module_qualified_name
        )


def norms_feeding_only_relu(network: nn.Module) -> list[nn.BatchNorm2d]:
    """The batch norms whose every output goes to a ReLU and nowhere else, in the network's present mode."""
    wrapped = nn.Sequential(network)
    try:
        graph = fx.GraphModule(wrapped, _WholeLayers().trace(wrapped))
    except Exception:  # a network that cannot be traced runs as it is
        return []
    verdicts: dict[nn.BatchNorm2d, bool] = {}
    for node in graph.graph.nodes:
        if type(norm := _unhooked_layer(graph, node)) is nn.BatchNorm2d:
            user = _only_user(node)
            verdicts[norm] = verdicts.get(norm, True) and user is not None and _is_relu(graph, user)
    return [norm for norm, verdict in verdicts.items() if verdict]


def _fuse_chain(graph: fx.GraphModule, first: fx.Node, dtype: torch.dtype, kernels: str) -> None:
    layer, chain = graph.get_submodule(str(first.target)), [first]
    input_shape = first.all_input_nodes[0].meta["shape"]

    following = _only_user(first)
    norm, folded = _unhooked_layer(graph, following), None
    if (
        following
        and isinstance(layer, nn.Conv2d)
        and not layer.training
        and type(norm) is nn.BatchNorm2d
        and _is_frozen(norm)
    ):
        folded = norm
        chain.append(following)

    is_simple_conv = isinstance(layer, nn.Conv2d) and layer.padding_mode == "zeros" and type(layer.padding) is tuple
    tail, residual, relu = _tail(graph, chain[-1], with_sum=is_simple_conv)
    if isinstance(layer, nn.Linear) and dtype != torch.float32 and following and following.op == "output":
        layer = Float32Linear(layer, None, torch.float32)
    elif kernels == "onednn" and isinstance(layer, nn.Linear):
        layer = FusedLinear(layer, dtype, relu=relu)
    elif kernels == "onednn" and isinstance(layer, nn.Conv2d) and is_simple_conv:
        layer = FusedConv(layer, folded, dtype, input_shape, relu=relu)
    elif kernels == "cudnn" and isinstance(layer, nn.Conv2d) and is_simple_conv and relu and layer.groups == 1:
        layer = CudnnConv(layer, folded, dtype)
    else:
        layer, tail, residual = FoldedConv(layer, folded, dtype) if isinstance(layer, nn.Conv2d) else layer, [], None
    chain, arguments = chain + tail, (*first.args, residual) if residual else first.args

    graph.add_module(f"fused_{first.name}", layer)
    # A residual may be computed after the convolution; otherwise stay put, ahead of any later in-place write.
    with graph.graph.inserting_before(chain[-1] if len(arguments) == 2 else first):
        fused = graph.graph.call_module(f"fused_{first.name}", arguments)
    fused.meta = chain[-1].meta
    chain[-1].replace_all_uses_with(fused)
    for node in reversed(chain):
        graph.graph.erase_node(node)


def _tail(graph: fx.GraphModule, last: fx.Node, *, with_sum: bool) -> tuple[list[fx.Node], fx.Node | None, bool]:
    """The sum and the ReLU that follow `last`, if they do: (their nodes, the sum's other term, whether a ReLU)."""
    following = _only_user(last)
    residual = _residual(following, last) if following and with_sum else None
    nodes = [following] if following and residual else []
    following = _only_user(nodes[-1]) if nodes else following
    if following and _is_relu(graph, following):
        return [*nodes, following], residual, True
    return nodes, residual, False


def _unhooked_layer(graph: fx.GraphModule, node: fx.Node | None) -> nn.Module | None:
    """The layer that a node calls, unless hooks make it more than its type says."""
    if node is None or node.op != "call_module":
        return None
    layer = graph.get_submodule(str(node.target))
    return None if layer._forward_hooks or layer._forward_pre_hooks else layer


def _is_frozen(norm: nn.BatchNorm2d) -> bool:
    return norm.track_running_stats and not norm.training


def _only_user(node: fx.Node) -> fx.Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def _is_relu(graph: fx.GraphModule, node: fx.Node) -> bool:
    return type(_unhooked_layer(graph, node)) is nn.ReLU if node.op == "call_module" else node.target in RELUS


def _residual(node: fx.Node, branch: fx.Node) -> fx.Node | None:
    """The other term, if `node` adds a tensor of the same shape to `branch` and writes to neither but `branch`."""
    others = [term for term in node.all_input_nodes if term is not branch]
    if node.op == "call_module" or node.target not in SUMS or node.kwargs or len(others) != 1:
        return None
    writes_to_other = node.target == "add_" and node.args[0] is not branch
    return others[0] if others[0].meta["shape"] == branch.meta["shape"] and not writes_to_other else None
