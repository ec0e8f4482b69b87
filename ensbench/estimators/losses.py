"""A user's loss module as a likelihood: its sum over an example's targets is that example's negative log-likelihood."""

import torch
from torch import Tensor, nn

from ensbench.errors import EnsbenchError, first_line
from ensbench.estimators.likelihoods import CLASSIFYING, align_class_targets, shaped_like
from ensbench.estimators.outputs import Activation


def check_activation(loss: nn.Module, activation: Activation | None) -> None:
    """Raise if `loss` would apply a softmax or a sigmoid to outputs that have been through one."""
    is_repeated = isinstance(loss, nn.CrossEntropyLoss | nn.NLLLoss) and activation in ("softmax", "sigmoid")
    if is_repeated or (isinstance(loss, nn.BCEWithLogitsLoss | nn.MultiLabelSoftMarginLoss) and activation):
        alternative = "likelihood=nn.BCELoss()" if activation == "sigmoid" else "likelihood=None"
        raise EnsbenchError(
            f"the model ends in a {activation}, but {type(loss).__name__} expects logits: "
            f"remove the {activation}, or pass {alternative}"
        )


def use_sum_reduction(loss: nn.Module) -> None:
    """A mean also divides by the outputs, the positions or the class weights, which would overweight the KL term."""
    if getattr(loss, "reduction", None) in ("mean", "batchmean"):
        loss.reduction = "sum"  # type: ignore[assignment]


@torch.no_grad()
def is_batch_mean(loss: nn.Module, outputs: Tensor, targets: Tensor) -> bool:
    """Return whether `loss` averages over examples: duplicating the batch doubles a sum, but not a mean."""
    once, twice = (compute_loss(loss, torch.cat([outputs] * count), torch.cat([targets] * count)) for count in (1, 2))
    return bool((twice - once).abs() < (twice - 2 * once).abs())


def compute_loss(loss: nn.Module, outputs: Tensor, targets: Tensor) -> Tensor:
    """Return the sum of the values of `loss`. Targets get the shape and dtype that it requires."""
    is_builtin = type(loss).__module__.startswith("torch.")
    if isinstance(loss, CLASSIFYING):
        targets = align_class_targets(outputs, targets)
        requires_indices = isinstance(loss, nn.NLLLoss) or getattr(loss, "ignore_index", -1) >= 0
        if requires_indices and targets.is_floating_point():
            targets = _convert_one_hot(loss, targets)
        if isinstance(loss, nn.NLLLoss):  # leaves log-probabilities unchanged; on logits the loss has no lower bound
            outputs = outputs.log_softmax(1)
    elif isinstance(loss, nn.MultiMarginLoss):
        targets = targets.flatten().long()
    elif isinstance(loss, nn.MultiLabelMarginLoss):
        targets = targets.long()
    elif is_builtin or targets.numel() == outputs.numel():
        targets = shaped_like(outputs, targets)
    if not is_builtin and not isinstance(loss, CLASSIFYING) and targets.numel() in (len(outputs), outputs.numel()):
        outputs, targets = outputs.flatten(1), targets.flatten(1) if targets.shape == outputs.shape else targets
    try:
        return loss(outputs, targets).sum()
    except (IndexError, RuntimeError, TypeError) as error:
        raise EnsbenchError(
            f"{type(loss).__name__} fails on outputs of shape {[*outputs.shape]} and targets of shape "
            f"{[*targets.shape]} ({first_line(error)})"
        ) from error


def _convert_one_hot(loss: nn.Module, targets: Tensor) -> Tensor:
    if not ((targets.amax(1) == 1) & (targets.sum(1) == 1)).all():
        raise EnsbenchError(
            f"{type(loss).__name__}(ignore_index={loss.ignore_index}) expects class indices or one-hot targets, got "
            "class probabilities: use nn.CrossEntropyLoss() without ignore_index"
        )
    return targets.argmax(1)
