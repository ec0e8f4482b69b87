"""Probabilistic backpropagation's loops over examples and weights, compiled.

`m` and `v` hold every weight's mean and variance, layer after layer, as rows [outputs, inputs + 1] that end with the
bias. A Gamma distribution is a pair (shape, rate). Nothing here is standardised.
"""

from math import erfc, exp, log, pi, sqrt

import numpy as np

from ensbench.compiling import kernel

_kernel = kernel(fastmath={"contract", "reassoc"})
Array = np.ndarray
# The rows of a workspace [ROWS, layers + 1, widest + 1]. z is what a layer is given, after the ReLU of its a.
Z_MEAN, Z_VAR, CDF, DENSITY, D_MEAN, D_VAR, ROWS = range(7)
LEAST_VARIANCE = 1e-100


@_kernel
def _forward(m: Array, v: Array, sizes: Array, x: Array, work: Array) -> None:
    """Moments through layers scaled by 1/√(inputs + 1). The outputs' end up in the last Z_MEAN and Z_VAR."""
    work[Z_MEAN, 0, : len(x)], work[Z_VAR, 0, : len(x)] = x, 0.0
    start = 0
    for layer in range(len(sizes) - 1):
        inputs = sizes[layer] + 1
        z_mean, z_var = work[Z_MEAN, layer], work[Z_VAR, layer]
        z_mean[inputs - 1], z_var[inputs - 1] = 1.0, 0.0
        for unit in range(sizes[layer + 1]):
            means, variances, mean, variance = m[start : start + inputs], v[start : start + inputs], 0.0, 0.0
            for i in range(inputs):
                mean += means[i] * z_mean[i]
                variance += means[i] ** 2 * z_var[i] + variances[i] * (z_mean[i] ** 2 + z_var[i])
            mean, variance, start = mean / sqrt(inputs), variance / inputs, start + inputs
            if layer < len(sizes) - 2:
                deviation = sqrt(variance)
                cdf, pdf = erfc(-mean / deviation / sqrt(2)) / 2, exp(-mean * mean / variance / 2) / sqrt(2 * pi)
                work[CDF, layer + 1, unit], work[DENSITY, layer + 1, unit] = cdf, pdf / deviation
                rectified = mean * cdf + deviation * pdf
                mean, variance = rectified, max(mean * rectified + variance * cdf - rectified**2, 0.0)
            work[Z_MEAN, layer + 1, unit], work[Z_VAR, layer + 1, unit] = mean, variance


@_kernel
def _backward(m: Array, v: Array, sizes: Array, work: Array, clip: float) -> None:
    """From the gradient of log Z in the outputs' moments, m += v ∂m and v −= v² (∂m² − 2 ∂v)."""
    end = len(m)
    for layer in range(len(sizes) - 2, -1, -1):
        inputs = sizes[layer] + 1
        z_mean, z_var = work[Z_MEAN, layer], work[Z_VAR, layer]
        to_z_mean, to_z_var = work[D_MEAN, layer], work[D_VAR, layer]
        to_z_mean[:inputs], to_z_var[:inputs] = 0.0, 0.0
        for unit in range(sizes[layer + 1] - 1, -1, -1):
            to_mean, to_variance = work[D_MEAN, layer + 1, unit], work[D_VAR, layer + 1, unit]
            if layer < len(sizes) - 2:  # back through the ReLU
                cdf, half = work[CDF, layer + 1, unit], work[DENSITY, layer + 1, unit] / 2
                rectified = work[Z_MEAN, layer + 1, unit]
                to_mean, to_variance = (
                    to_mean * cdf + to_variance * 2 * rectified * (1 - cdf),
                    to_mean * half + to_variance * (cdf - 2 * rectified * half),
                )
            to_mean, to_variance = to_mean / sqrt(inputs), to_variance / inputs
            means, variances, end = m[end - inputs : end], v[end - inputs : end], end - inputs
            for i in range(inputs):
                mean, variance = means[i], variances[i]
                to_z_mean[i] += to_mean * mean + 2 * to_variance * variance * z_mean[i]
                to_z_var[i] += to_variance * (mean * mean + variance)
                d_mean = to_mean * z_mean[i] + 2 * to_variance * mean * z_var[i]
                updated = variance - variance**2 * (d_mean**2 - 2 * to_variance * (z_mean[i] ** 2 + z_var[i]))
                if updated > LEAST_VARIANCE:
                    step, reach = variance * d_mean, clip * sqrt(variance)
                    means[i], variances[i] = mean + min(max(step, -reach), reach), updated


@_kernel
def _matched_gamma(shape: float, rate: float, error: float, variance: float) -> tuple[float, float]:
    """The Gamma over a precision γ, after seeing `error` ~ N(0, variance + 1/γ); unchanged if no Gamma matches."""
    totals = variance + rate / (shape - 1), variance + rate / shape, variance + rate / (shape + 1)
    first = exp((log(totals[0] / totals[1]) + error**2 * (1 / totals[0] - 1 / totals[1])) / 2) * shape / rate
    second = exp((log(totals[1] / totals[2]) + error**2 * (1 / totals[1] - 1 / totals[2])) / 2) * (shape + 1) / rate
    matched = first / (second - first), 1 / (second - first)
    return matched if 1 < matched[0] < np.inf and matched[1] > 0 else (shape, rate)


@_kernel
def filter_epoch(m: Array, v: Array, sizes: Array, noise: Array, x: Array, y: Array, order: Array, clip: float) -> None:
    """Assumed density filtering, one example at a time. `noise` [outputs, 2] has each output's Gamma."""
    work, last = np.zeros((ROWS, len(sizes), sizes.max() + 1)), len(sizes) - 1
    for row in order:
        _forward(m, v, sizes, x[row], work)
        for output in range(sizes[last]):
            shape, rate = noise[output]
            error, variance = y[row, output] - work[Z_MEAN, last, output], work[Z_VAR, last, output]
            total = variance + rate / (shape - 1)
            work[D_MEAN, last, output], work[D_VAR, last, output] = error / total, (error**2 / total - 1) / total / 2
            noise[output, 0], noise[output, 1] = _matched_gamma(shape, rate, error, variance)
        _backward(m, v, sizes, work, clip)


@_kernel
def refresh_prior(m: Array, v: Array, factors: Array, gamma: Array) -> None:
    """Expectation propagation. `factors` [weights, 4] has what each one's prior adds to 1/v, m/v, shape and rate."""
    for i in range(len(m)):
        precision, shifted = 1 / v[i] - factors[i, 0], m[i] / v[i] - factors[i, 1]
        shape, rate = gamma[0] - factors[i, 2], gamma[1] - factors[i, 3]
        if precision > 1e-6 and shape > 1 and rate > 0:
            prior_precision = (shape - 1) / rate
            v[i] = 1 / (precision + prior_precision)
            m[i] = shifted * v[i]
            gamma[0], gamma[1] = _matched_gamma(shape, rate, shifted / precision, 1 / precision)
            factors[i] = prior_precision, 0.0, gamma[0] - shape, gamma[1] - rate


@_kernel
def moments(m: Array, v: Array, sizes: Array, x: Array) -> Array:
    """The outputs' means and variances: [2, examples, outputs]."""
    work, result = np.zeros((ROWS, len(sizes), sizes.max() + 1)), np.empty((2, len(x), sizes[-1]))
    for row in range(len(x)):
        _forward(m, v, sizes, x[row], work)
        result[:, row] = work[Z_MEAN : Z_VAR + 1, -1, : sizes[-1]]
    return result
