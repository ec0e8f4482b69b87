"""Batch norm and the ReLU after it as one training step, for channels-last bfloat16 on the CPU.

Apart, they are bound by memory, and take as long as a PreResNet's convolutions. Together they cross it half as often.
The kernels see a tensor as [parts, rows, lanes], where lane l holds channel l mod C. Long rows vectorise however few
the channels are, and sums over a fixed number of parts do not depend on the number of threads.
"""

from math import gcd, log2
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from ensbench.compiling import kernel

PARTS, LANES = 16, 512

_kernel = kernel(parallel=True)


@numba.njit(inline="always")
def _widen(bits: Any) -> Any:
    return np.uint32(np.uint32(bits) << np.uint32(16)).view(np.float32)


@numba.njit(inline="always")
def _narrow(value: Any) -> Any:
    """To the nearest bfloat16, ties to even."""
    bits = np.float32(value).view(np.uint32)
    return np.uint16(np.uint32(bits + np.uint32(0x7FFF) + ((bits >> np.uint32(16)) & np.uint32(1))) >> np.uint32(16))


@_kernel
def _sum_moments(x: np.ndarray, pivot: np.ndarray, sums: np.ndarray) -> None:
    for part in numba.prange(len(x)):
        first, second = sums[part, 0], sums[part, 1]
        for index in range(x.shape[1]):
            row = x[part, index]
            for lane in range(len(row)):
                value = _widen(row[lane]) - pivot[lane]
                first[lane] += value
                second[lane] += value * value


@_kernel
def _rectify(x: np.ndarray, scale: np.ndarray, shift: np.ndarray, out: np.ndarray) -> None:
    for part in numba.prange(len(x)):
        for index in range(x.shape[1]):
            row, result = x[part, index], out[part, index]
            for lane in range(len(row)):
                value = _widen(row[lane]) * scale[lane] + shift[lane]
                result[lane] = _narrow(np.float32(0) if value <= 0 else value)


@_kernel
def _sum_gradients(x: np.ndarray, dy: np.ndarray, scale: np.ndarray, shift: np.ndarray, sums: np.ndarray) -> None:
    for part in numba.prange(len(x)):
        plain, weighted = sums[part, 0], sums[part, 1]
        for index in range(x.shape[1]):
            row, incoming = x[part, index], dy[part, index]
            for lane in range(len(row)):
                value, gradient = _widen(row[lane]), _widen(incoming[lane])
                passed = gradient if value * scale[lane] + shift[lane] > 0 else np.float32(0)
                plain[lane] += passed
                weighted[lane] += passed * value


@_kernel
def _input_gradient(x: np.ndarray, dy: np.ndarray, terms: np.ndarray, out: np.ndarray) -> None:
    scale, shift, slope, offset = terms[0], terms[1], terms[2], terms[3]
    for part in numba.prange(len(x)):
        for index in range(x.shape[1]):
            row, incoming, result = x[part, index], dy[part, index], out[part, index]
            for lane in range(len(row)):
                value, gradient = _widen(row[lane]), _widen(incoming[lane])
                passed = gradient if value * scale[lane] + shift[lane] > 0 else np.float32(0)
                result[lane] = _narrow(passed * scale[lane] + value * slope[lane] + offset[lane])


def _lanes(x: Tensor) -> np.ndarray:
    channels, positions = x.shape[1], x.numel() // x.shape[1]
    parts = gcd(positions, PARTS)
    pixels_in_row = gcd(positions // parts, 2 ** int(log2(max(LANES // channels, 1))))
    return x.detach().permute(0, 2, 3, 1).view(torch.uint16).numpy().reshape(parts, -1, pixels_in_row * channels)


def _spread(by_channel: Any, like: np.ndarray) -> np.ndarray:
    values = np.asarray(by_channel, np.float32)
    return np.tile(values, like.shape[2] // values.shape[-1])


def _channel_means(add_up: Any, channels: int, lanes: np.ndarray, *arguments: np.ndarray) -> np.ndarray:
    sums = np.zeros((len(lanes), 2, lanes.shape[2]), np.float32)
    add_up(lanes, *arguments, sums)
    return sums.sum(0).reshape(2, -1, channels).sum(1, np.float64) / (lanes.size // channels)


def _use_torchs_threads() -> None:
    threads = torch.get_num_threads()
    numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
    torch.set_num_threads(threads)  # as it starts, numba resets the OpenMP pool that the two share


class NormReLU(torch.autograd.Function):
    """relu(F.batch_norm(x, …, training=True)), with the same update of the running statistics."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, running: tuple[Tensor, Tensor], weight: Tensor, bias: Tensor, momentum: float, eps: float
    ) -> Tensor:
        _use_torchs_threads()
        lanes, channels, out = _lanes(x), x.shape[1], torch.empty_like(x)
        count = x.numel() // channels
        pivot = x[0, :, 0, 0].detach().float().numpy()  # keeps the digits of a variance beside a large mean
        first, second = _channel_means(_sum_moments, channels, lanes, _spread(pivot, lanes))
        mean, variance = pivot + first, np.maximum(second - first * first, 0)
        inverse_std = 1 / np.sqrt(variance + eps)
        scale = weight.detach().numpy() * inverse_std
        shift = bias.detach().numpy() - mean * scale
        _rectify(lanes, *_spread([scale, shift], lanes), _lanes(out))
        for buffer, value in zip(running, (mean, variance * count / (count - 1)), strict=True):
            buffer.lerp_(torch.from_numpy(value).float(), momentum)
        ctx.save_for_backward(x)
        ctx.statistics = mean, inverse_std, scale, shift
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x,), (mean, inverse_std, scale, shift) = ctx.saved_tensors, ctx.statistics
        lanes, incoming = _lanes(x), _lanes(dy.contiguous(memory_format=torch.channels_last))
        # Means over the positions: of the bias's gradient, and of the weight's.
        d_bias, weighted = _channel_means(_sum_gradients, len(mean), lanes, incoming, *_spread([scale, shift], lanes))
        d_weight = (weighted - mean * d_bias) * inverse_std
        slope, dx = -scale * d_weight * inverse_std, torch.empty_like(x)
        terms = _spread([scale, shift, slope, -scale * d_bias - slope * mean], lanes)
        _input_gradient(lanes, incoming, terms, _lanes(dx))
        totals = torch.from_numpy(np.array([d_weight, d_bias], np.float32)) * (x.numel() // len(mean))
        return dx, None, totals[0], totals[1], None, None
