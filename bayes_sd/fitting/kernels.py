"""The change of variables that runs around every gradient. See `whitening`. `density` compiles this file."""

from typing import NamedTuple

import numpy as np


class Change(NamedTuple):
    """Past `order`, which maps it to the model's, everything is in the order of elimination."""

    centre: np.ndarray
    order: np.ndarray
    # A row of the factor starts at its diagonal. Entries from `split[row]` on are not the factor's: they
    # are the slopes of the row's log width in the scales.
    starts: np.ndarray
    split: np.ndarray
    columns: np.ndarray
    entries: np.ndarray
    children: np.ndarray  # two for each pair: a row, or from the number of rows on an earlier pair
    shares: np.ndarray  # the first child's, of the pair's sum
    followers: np.ndarray  # (effect, cost)
    follow_by: np.ndarray
    axes: np.ndarray  # (axis, row): how far along each loose axis a point is
    axis_by: np.ndarray
    bows: np.ndarray  # (row, axis, axis): how the row moves with their product
    bow_by: np.ndarray


def log(value: float) -> float:
    """Good to 1e-13, in plain arithmetic: a call into the C library keeps a loop from being vectorised."""
    bits = np.float64(value).view(np.int64)
    exponent = (bits - 0x3FE6A09E667F3BCD) >> 52  # which leaves a mantissa between √½ and √2
    mantissa = np.int64(bits - (exponent << 52)).view(np.float64)
    ratio = (mantissa - 1) / (mantissa + 1)
    square = ratio * ratio
    series = 1 / 9 + square * (1 / 11 + square * (1 / 13 + square / 15))
    series = 1 + square * (1 / 3 + square * (1 / 5 + square * (1 / 7 + square * series)))
    return 2 * ratio * series + np.int32(exponent) * 0.6931471805599453 if 0 < value < np.inf else np.nan


def to_model(white: np.ndarray, change: Change) -> tuple[np.ndarray, float, np.ndarray]:
    """The model's point, the log Jacobian, and for `pull_back` the widths, pairs' shares and axes."""
    centre, order, starts, split, columns, entries = change[:6]
    children, shares, followers, follow_by, axes, axis_by, bows, bow_by = change[6:]
    size, pairs = len(white), len(shares)
    move, shift, kept = np.empty(size + pairs), np.zeros(size + pairs), np.zeros(2 * size + pairs)
    log_jacobian, along = 0.0, kept[size + pairs :]
    for row in range(size - 1, -1, -1):
        total, log_width = 0.0, 0.0
        for entry in range(starts[row] + 1, split[row]):
            total += entries[entry] * move[columns[entry]]
        for entry in range(split[row], starts[row + 1]):
            log_width += entries[entry] * move[columns[entry]]
        log_jacobian += log_width
        kept[row] = np.exp(log_width) if log_width else 1.0
        move[row] = (white[row] * kept[row] - total) / entries[starts[row]]
    for link in range(len(axis_by)):
        along[axes[link, 0]] += axis_by[link] * move[axes[link, 1]]
    for link in range(len(bow_by)):
        move[bows[link, 0]] += bow_by[link] * along[bows[link, 1]] * along[bows[link, 2]]
    for pair in range(pairs):
        first, second, share = move[children[pair, 0]], move[children[pair, 1]], shares[pair]
        line = move[size + pair] = share * first + (1 - share) * second
        part = share * np.exp(first - line)
        whole = part + (1 - share) * np.exp(second - line)
        shift[size + pair], kept[size + pair] = -np.log(whole), part / whole
    for pair in range(pairs - 1, -1, -1):
        shift[children[pair, 0]] += shift[size + pair]
        shift[children[pair, 1]] += shift[size + pair]
    for link in range(len(follow_by)):
        shift[followers[link, 0]] += follow_by[link] * shift[followers[link, 1]]
    point = np.empty(size)
    for row in range(size):
        point[order[row]] = centre[order[row]] + move[row] + shift[row]
    return point, log_jacobian, kept


def pull_back(gradient: np.ndarray, white: np.ndarray, kept: np.ndarray, change: Change) -> np.ndarray:
    """The gradient in the sampler's coordinates, Jacobian included, from that in the model's."""
    _, order, starts, split, columns, entries = change[:6]
    children, shares, followers, follow_by, axes, axis_by, bows, bow_by = change[6:]
    size, pairs = len(gradient), len(shares)
    below, pulled = np.zeros(size + pairs), np.zeros(size + pairs)
    for row in range(size):
        below[row] = pulled[row] = gradient[order[row]]
    for link in range(len(follow_by)):
        below[followers[link, 1]] += follow_by[link] * pulled[followers[link, 0]]
    for pair in range(pairs):
        below[size + pair] = below[children[pair, 0]] + below[children[pair, 1]]
    for pair in range(pairs - 1, -1, -1):
        bent = below[size + pair] * (shares[pair] - kept[size + pair])
        pulled[children[pair, 0]] += shares[pair] * pulled[size + pair] + bent
        pulled[children[pair, 1]] += (1 - shares[pair]) * pulled[size + pair] - bent
    along, on_axis = kept[size + pairs :], np.zeros(size)
    for link in range(len(bow_by)):
        value = bow_by[link] * pulled[bows[link, 0]]
        on_axis[bows[link, 1]] += value * along[bows[link, 2]]
        on_axis[bows[link, 2]] += value * along[bows[link, 1]]
    for link in range(len(axis_by)):
        pulled[axes[link, 1]] += axis_by[link] * on_axis[axes[link, 0]]
    result = np.empty(size)
    for row in range(size):
        value = pulled[row] / entries[starts[row]]
        result[row] = value * kept[row]
        for entry in range(starts[row] + 1, split[row]):
            pulled[columns[entry]] -= entries[entry] * value
        for entry in range(split[row], starts[row + 1]):
            pulled[columns[entry]] += entries[entry] * (1 + result[row] * white[row])
    return result
