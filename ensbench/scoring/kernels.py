"""Scoring's loops over all classes and all examples, compiled, in float64.

They work on tiles of [classes, some examples], whose inner loops vectorise however few the classes are. They check
no bounds. All are in one file, because numba's cache notices only a change in a kernel's own.
"""

from math import log, sqrt
from typing import Any

import numba
import numpy as np
from numba.core import types

from ensbench.compiling import kernel

Array = np.ndarray
# What `class_sums` gives for each example. Its sums follow.
CORRECT, TRUE, RUNNER_UP, SUMS = range(4)
LANES, _BLOCK = 96, 504  # examples in a tile, and in a block of their sums
NEGLIGIBLE = -60.0  # of an exponent: a million such classes are below float64's resolution of 1

_inline = numba.njit(inline="always", error_model="numpy", fastmath={"contract"})
_LOGITS = [types.Array(kind, 2, "C", readonly=True) for kind in (types.float32, types.float64)]
_VECTOR, _MATRIX, _NUMBERS = types.float64[::1], types.float64[:, ::1], types.intp[::1]
_LN_2, _TWO_TO_52, _ROOT_HALF_BITS = log(2), 2.0**52, np.float64(sqrt(0.5)).view(np.int64)
_NODES = _LN_2 / 2 * np.polynomial.chebyshev.chebpts1(8)
_EXP_TERMS = (1.0, *np.polynomial.polynomial.polyfit(_NODES, np.expm1(_NODES) / _NODES, 6).tolist())
_LOG_TERMS = tuple(2 / (2 * power + 1) for power in range(8))


@_inline
def _polynomial(x: Any, c: tuple) -> Any:
    """Of degree 7, in parts that a core works on at once (Estrin's scheme)."""
    square = x * x
    higher = (c[4] + c[5] * x) + (c[6] + c[7] * x) * square
    return (c[0] + c[1] * x) + (c[2] + c[3] * x) * square + higher * (square * square)


# numba's exp and log call the C library for one value at a time, at five times the cost. These are within 2e-10.
@_inline
def _exp(x: Any) -> Any:
    """Of an exponent below 700. One below NEGLIGIBLE counts as that."""
    x = x if x > NEGLIGIBLE else NEGLIGIBLE
    octaves = np.rint(x * (1 / _LN_2))
    power_of_two = np.int64(np.float64(octaves + (_TWO_TO_52 + 1023)).view(np.int64) << 52).view(np.float64)
    return power_of_two * _polynomial(x - octaves * _LN_2, _EXP_TERMS)


@_inline
def _log(x: Any) -> Any:
    """Of a number from 1 up."""
    bits = np.float64(x).view(np.int64)
    octaves = np.int64(np.uint64(bits - _ROOT_HALF_BITS) >> np.uint64(52))
    rest = np.int64(bits - (octaves << 52)).view(np.float64)
    ratio = (rest - 1) / (rest + 1)
    return np.float64(np.int32(octaves)) * _LN_2 + ratio * _polynomial(ratio * ratio, _LOG_TERMS)


@_inline
def _tile(logits: Array) -> Array:
    return np.empty((logits.shape[1], LANES // 3 if logits.shape[1] > 200 else LANES), logits.dtype)


@_inline
def _load(logits: Array, start: int, tile: Array, top: Array, second: Array) -> int:
    """Fills the tile, and finds each example's two highest logits. Returns how many examples it holds."""
    count = min(tile.shape[1], len(logits) - start)
    for column in range(len(tile)):
        row = tile[column]
        for lane in range(count):
            row[lane] = logits[np.uintp(start + lane), column]
    for lane in range(count):
        top[lane] = second[lane] = -np.inf
    for row in tile:
        for lane in range(count):
            value, best = row[lane], top[lane]
            lower = value if value < best else best
            top[lane], second[lane] = value if value > best else best, lower if lower > second[lane] else second[lane]
    return count


@kernel(*((kind, _VECTOR, types.intp, types.intp) for kind in _LOGITS))
def add_probabilities(logits: Array, total: Array, first: int, last: int) -> None:
    """total = log(exp(total) + softmax(logits)) for the examples from `first` to `last`. `total` is flat."""
    tile = _tile(logits)
    classes, lanes = tile.shape
    top, second = np.empty(lanes, logits.dtype), np.empty(lanes, logits.dtype)
    sums, flat = np.empty(lanes), np.empty(tile.size)
    for start in range(first, last, lanes):
        count = _load(logits, start, tile, top, second)
        for lane in range(count):
            sums[lane] = 0
        for row in tile:
            for lane in range(count):
                sums[lane] += _exp(np.float64(row[lane]) - top[lane])
        for lane in range(count):
            sums[lane] = _log(sums[lane])
        for lane in range(count):
            source, target, best, log_sum = logits[start + lane], flat[lane * classes :], top[lane], sums[lane]
            for column in range(classes):
                target[column] = (np.float64(source[column]) - best) - log_sum
        part = total[start * classes : (start + count) * classes]
        for cell in range(len(part)):
            old, new = part[cell], flat[cell]
            part[cell] = (old if old > new else new) + _log(1 + _exp(-abs(old - new)))


@kernel(
    *((kind, _NUMBERS, types.float64, types.float64, types.intp, _MATRIX, types.intp, types.intp) for kind in _LOGITS)
)
def class_sums(
    logits: Array, labels: Array, beta: float, tie: float, sums: int, result: Array, first: int, last: int
) -> None:
    """Fills the columns of those examples: CORRECT; then TRUE and RUNNER_UP, less the top logit; then the sums.

    They run over the classes below the top one. With e = β · (logit − the runner-up's), they are Σ eᵐ exp(e) for
    `sums` powers m from 0, and Σ eᵐ exp(2e) in the rows that are left.
    """
    tile, squares = _tile(logits), len(result) - SUMS - sums
    lanes = tile.shape[1]
    top, second = np.empty(lanes, logits.dtype), np.empty(lanes, logits.dtype)
    exponents, terms, doubled = np.empty(lanes), np.empty(lanes), np.empty(lanes)
    totals = np.empty((sums + squares, lanes))
    for start in range(first, last, lanes):
        count = _load(logits, start, tile, top, second)
        for lane in range(count):
            label, best = np.uintp(labels[start + lane]), np.float64(top[lane])
            correct = tile[label, lane] >= best - tie
            if second[lane] >= best - tie:  # the first class within `tie` of the top is predicted
                for column in range(label):
                    correct &= tile[column, lane] < best - tie
            result[CORRECT, start + lane] = correct
            result[TRUE, start + lane], result[RUNNER_UP, start + lane] = tile[label, lane] - best, second[lane] - best
        totals.fill(0)
        totals[0].fill(-1)  # the top class counts as a second runner-up below
        totals[sums].fill(-1)
        for row in tile:
            plain, squared = totals[0], totals[sums]
            for lane in range(count):
                exponent = beta * (np.float64(row[lane] if row[lane] < second[lane] else second[lane]) - second[lane])
                exponents[lane] = exponent if exponent > NEGLIGIBLE else NEGLIGIBLE
            for lane in range(count):
                terms[lane] = term = _exp(exponents[lane])
                plain[lane] += term
                squared[lane] += term * term
            for lane in range(count if sums > 1 else 0):
                doubled[lane] = terms[lane] * terms[lane]
            for power in range(1, sums + squares):
                if power != sums:
                    total, values = totals[power], terms if power < sums else doubled
                    for lane in range(count):
                        values[lane] = value = values[lane] * exponents[lane]
                        total[lane] += value
        for power in range(sums + squares):
            target, total = result[SUMS + power, start:], totals[power]
            for lane in range(count):
                target[lane] = total[lane]


@_inline
def _series(terms: Array, step: float, out: Array) -> None:
    """Σ terms[m] · stepᵐ / m!, for as many examples as `out` holds."""
    last = terms[-1]
    for example in range(len(out)):
        out[example] = last[example]
    for power in range(len(terms) - 2, -1, -1):
        row, factor = terms[power], step / (power + 1)
        for example in range(len(out)):
            out[example] = out[example] * factor + row[example]


@_inline
def _gather(table: Array, examples: Array, block: Array) -> None:
    for quantity in range(len(table)):
        source, target = table[quantity], block[quantity]
        for place, example in enumerate(examples):
            target[place] = source[np.uintp(example)]


@kernel((_MATRIX, types.intp, types.float64, _VECTOR, _MATRIX), fastmath={"contract", "reassoc"})
def fold_slopes(table: Array, sums: int, anchor: float, betas: Array, folds: Array) -> Array:
    """The derivative of −Σ ll in β, as [folds, betas], from the `class_sums` at `anchor` and each fold's weights."""
    result, block = np.zeros((len(folds), len(betas))), np.empty((SUMS + sums, _BLOCK))
    others, slopes = np.empty(_BLOCK), np.empty(_BLOCK)
    true, gaps, widest = block[TRUE], block[RUNNER_UP], NEGLIGIBLE / anchor
    for start in range(0, table.shape[1], _BLOCK):
        count = min(_BLOCK, table.shape[1] - start)
        for quantity in range(len(block)):
            source, target = table[quantity, start:], block[quantity]
            for example in range(count):
                target[example] = source[example]
        for column, beta in enumerate(betas):
            _series(block[SUMS:], beta / anchor - 1, others[:count])
            _series(block[SUMS + 1 :], beta / anchor - 1, slopes[:count])
            for example in range(count):
                # Clipped like `scale`, or the enormous gap of a zero probability would outweigh its tiny weight.
                gap = max(gaps[example], widest)
                scale, derivative = _exp(beta * gap), others[example] * gap + slopes[example] / anchor
                slopes[example] = scale * derivative / (1 + scale * others[example]) - true[example]
            for fold in range(len(folds)):
                weights, total = folds[fold, start:], 0.0
                for example in range(count):
                    total += weights[example] * slopes[example]
                result[fold, column] += total
    return result


@kernel((_MATRIX, types.intp, types.float64, _VECTOR, types.intp[:, ::1]))
def example_scores(table: Array, sums: int, anchor: float, betas: Array, examples: Array) -> Array:
    """Correctness, ll, Brier score and doubt of each row's `examples` at its β, as [4, rows, examples]."""
    result, block = np.empty((4, len(betas), examples.shape[1])), np.empty((len(table), _BLOCK))
    others, squares = np.empty(_BLOCK), np.empty(_BLOCK)
    true, gaps = block[TRUE], block[RUNNER_UP]
    for row, beta in enumerate(betas):
        for start in range(0, examples.shape[1], _BLOCK):
            count = min(_BLOCK, examples.shape[1] - start)
            _gather(table, examples[row, start : start + count], block)
            _series(block[SUMS : SUMS + sums], beta / anchor - 1, others[:count])
            _series(block[SUMS + sums :], 2 * (beta / anchor - 1), squares[:count])
            correct, ll = result[0, row, start:], result[1, row, start:]
            brier, doubt = result[2, row, start:], result[3, row, start:]
            for example in range(count):
                scale = _exp(beta * gaps[example])
                others_too = 1 + scale * others[example]
                squared = (1 + scale * scale * squares[example]) / others_too
                brier[example] = (squared - 2 * _exp(beta * true[example])) / others_too + 1
                squares[example] = others_too
            for example in range(count):
                ll[example] = beta * true[example] - _log(squares[example])
            for example in range(count):
                doubt[example] = beta * gaps[example] + _log(others[example])
            for example in range(count):
                correct[example] = block[CORRECT, example]
    return result


@kernel((_MATRIX, _MATRIX, types.float64))
def marked(doubt: Array, correct: Array, least: float) -> Array:
    """1 + how far each doubt is above `least`, with its last bit set for an error, so that one sort ranks both."""
    result = np.empty(doubt.shape)
    for row in range(len(doubt)):
        doubts, right, target = doubt[row], correct[row], result[row]
        for example in range(len(doubts)):
            bits = np.float64(1 + (doubts[example] - least if doubts[example] > least else 0)).view(np.int64)
            target[example] = np.int64(bits & ~1 | (right[example] == 0)).view(np.float64)
    return result


@kernel((_MATRIX, types.float64, _VECTOR, types.float64, _VECTOR), fastmath={"contract", "reassoc"})
def sum_ranked(ranked: Array, least: float, edges: Array, tie: float, summed_weights: Array) -> Array:
    """`aurc` times the example count, then each bin's sum of confidence minus correctness, as [rows, 1 + bins].

    `ranked` holds sorted `marked` rows. `edges` are the doubts between bins, and doubts within `tie` are tied.
    """
    result, count = np.zeros((len(ranked), 1 + len(edges))), ranked.shape[1]
    for row in range(len(ranked)):
        doubts, bits, start = ranked[row], ranked[row].view(np.int64), 0
        for bin_index, edge in enumerate(edges):
            stop, high = start, count
            while stop < high:
                middle = (stop + high) // 2
                stop, high = (middle + 1, high) if doubts[middle] + (least - 1) < edge else (stop, middle)
            inside, gap, wrong = doubts[start:stop], 0.0, np.int64(0)
            for example in range(len(inside)):
                gap += 1 / (1 + _exp(inside[example] + (least - 1))) - 1
                wrong += np.float64(inside[example]).view(np.int64) & 1
            result[row, 1 + bin_index], start = gap + wrong, stop
        first = last = 0
        for rank in range(count):
            if bits[rank] & 1:
                doubt, last = doubts[rank], max(last, rank + 1)
                first = rank if doubts[rank - 1] < doubt - tie else first
                while doubts[first] < doubt - tie:
                    first += 1
                while last < count and doubts[last] <= doubt + tie:
                    last += 1
                result[row, 0] += (summed_weights[last] - summed_weights[first]) / (last - first)
    return result
