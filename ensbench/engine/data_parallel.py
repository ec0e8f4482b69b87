"""One training step on several ranks, each with a share of the batch, that equals the step on one to rounding.

DistributedDataParallel averages the gradients. Beyond it, batch norm takes the whole batch's statistics, and dropout
draws the whole batch's mask. So every rank's random stream stays the one of a single process, and all add the same
Langevin noise.
"""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch import distributed as dist
from torch.nn import functional as F
from torch.nn.modules._functions import SyncBatchNorm
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode

from ensbench.engine.ranks import Ranks
from ensbench.engine.replay import runs_alike_each_step
from ensbench.errors import EnsbenchError
from ensbench.nets.noise import example_noise
from ensbench.nets.tracing import default_generator

Loss = Callable[[Tensor, Tensor], Tensor]
_DROPOUTS = (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d)


def share(batch: int, ranks: Ranks) -> slice:
    """A last batch with fewer examples than there are ranks runs whole on each."""
    if batch < ranks.size:
        return slice(0, batch)
    return slice(batch * ranks.rank // ranks.size, batch * (ranks.rank + 1) // ranks.size)


class DataParallel:
    def __init__(self, network: nn.Module, loss: Loss, ranks: Ranks) -> None:
        self.ranks, self.group = ranks, ranks.tensors
        self.module = DistributedDataParallel(
            _WithLoss(network, loss),
            process_group=self.group,
            find_unused_parameters=not runs_alike_each_step(network),
        )

    def loss(self, images: Tensor, labels: Tensor, batch: int) -> Tensor:
        """Of this rank's share of `batch` examples, weighted so that the mean over ranks is the batch's loss."""
        shared = len(labels) < batch
        self.whole_batch = _WholeBatch(batch, share(batch, self.ranks), self.group) if shared else nullcontext()
        with self.whole_batch:
            loss = self.module(images, labels)
        return loss * (len(labels) * self.ranks.size / batch) if shared else loss

    def backward(self, loss: Tensor) -> None:
        # From its edge, because `Tensor.backward` would leave the mode, which a checkpointed layer must run in again.
        edge, gradient = torch.autograd.graph.get_gradient_edge(loss), torch.ones_like(loss)
        try:
            with self.whole_batch:
                torch.autograd.backward(edge, gradient)
        except RuntimeError as problem:
            if "ready only once" in str(problem):
                raise EnsbenchError("on several ranks, gradient checkpointing needs use_reentrant=False") from problem
            raise
        self._align_streams()

    def _align_streams(self) -> None:
        """A network's own draws for unequal shares would leave them apart, and then noise would part the weights."""
        generator = default_generator(self.ranks.device)
        dist.broadcast(state := generator.get_state(), 0, self.ranks.messages)
        generator.set_state(state)

    def mean(self, value: Tensor) -> Tensor:
        return _Sum.apply(value, self.group) / self.ranks.size


class _WithLoss(nn.Module):
    """A recipe's loss may use parameters outside the network's forward pass, as the KL does."""

    def __init__(self, network: nn.Module, loss: Loss) -> None:
        super().__init__()
        self.network, self.loss = network, loss

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        return self.loss(images, labels)


class _WholeBatch(TorchFunctionMode):
    """Acts on functions, because replacing layers would lose the code of their subclasses, such as timm's."""

    def __init__(self, batch: int, rows: slice, group: Any) -> None:
        super().__init__()
        self.batch, self.rows, self.count, self.group = batch, rows, rows.stop - rows.start, group

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if func is F.batch_norm and kwargs["training"]:
            return self._batch_norm(*args, *(kwargs[key] for key in ("weight", "bias", "momentum", "eps")))
        drops = func in _DROPOUTS and kwargs["training"] and kwargs["p"] > 0
        if (drops or func in (example_noise, Tensor.bernoulli_)) and self._has_rows(x := args[0]):
            if func is Tensor.bernoulli_:  # stochastic depth
                if any(isinstance(value, Tensor) for value in (*args[1:], *kwargs.values())):
                    return func(*args, **kwargs)
                return x.copy_(self._drawn(x, lambda whole: func(whole, *args[1:], **kwargs)))
            noise = self._drawn(x, lambda whole: func(whole, **kwargs))
            return noise if not drops else x.mul_(noise) if kwargs["inplace"] else x * noise
        return func(*args, **kwargs)

    def _has_rows(self, x: Tensor) -> bool:
        return x.ndim > 0 and len(x) % self.count == 0

    def _drawn(self, x: Tensor, draw: Callable[[Tensor], Tensor]) -> Tensor:
        """This share's part of a draw on ones of the whole batch's shape. BatchEnsemble's rows are several batches."""
        tiles, dense = len(x) // self.count, x.is_contiguous()
        layout = torch.channels_last if x.ndim == 4 and not dense else torch.contiguous_format
        whole = torch.empty(tiles * self.batch, *x.shape[1:], dtype=x.dtype, device=x.device, memory_format=layout)
        return draw(whole.fill_(1)).unflatten(0, (tiles, -1))[:, self.rows].flatten(0, 1)

    def _batch_norm(
        self, x: Tensor, means: Any, variances: Any, weight: Any, bias: Any, rate: float, eps: float
    ) -> Any:
        if x.is_cuda:
            return SyncBatchNorm.apply(x, weight, bias, means, variances, eps, rate, self.group, self.group.size())
        # torch has this for GPUs only. In float64, the mean of squares loses no digits to the squared mean.
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        variance, mean = (each.double() for each in torch.var_mean(wide, (0, *range(2, x.ndim)), correction=0))
        own = x.numel() // x.shape[1] * torch.stack([torch.ones_like(mean), mean, variance + mean.square()])
        count, total, squares = _Sum.apply(own, self.group)
        mean, variance = total / count, squares / count - (total / count).square()
        if means is not None:
            means.data.lerp_(mean.detach().to(means), rate)
            variances.data.lerp_((variance * count / (count - 1)).detach().to(variances), rate)
        scale = (variance + eps).rsqrt() * (1 if weight is None else weight)
        shift = (0 if bias is None else bias) - mean * scale
        shift, scale = (each.to(wide).view(-1, *(1,) * (x.ndim - 2)) for each in (shift, scale))
        return (wide * scale + shift).to(x.dtype)


class _Sum(torch.autograd.Function):
    """Over ranks. So is its gradient."""

    @staticmethod
    def forward(context: Any, value: Tensor, group: Any) -> Tensor:
        context.group, total = group, value.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _Sum.apply(gradient, context.group), None
