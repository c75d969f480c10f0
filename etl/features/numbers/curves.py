"""Monotonic functions that reshape a distribution, with their inverses: power transforms and quantile scaling."""

import math

import numpy as np

from etl.compiled import kernel

# As in scikit-learn: a level is kept this far from 0 and 1, whose normal quantiles are infinite.
_TAIL = 1e-7
_GOLDEN = (5**0.5 - 1) / 2


def box_cox(values: np.ndarray, power: float) -> np.ndarray:
    return _power(np.log(values), power)


def box_cox_inverse(values: np.ndarray, power: float) -> np.ndarray:
    return np.exp(_power_inverse(values, power))


def yeo_johnson(values: np.ndarray, power: float) -> np.ndarray:
    logs = np.log1p(np.abs(values))
    return np.where(values >= 0, _power(logs, power), -_power(logs, 2 - power))


def yeo_johnson_inverse(values: np.ndarray, power: float) -> np.ndarray:
    return np.where(values >= 0, np.expm1(_power_inverse(values, power)), -np.expm1(_power_inverse(-values, 2 - power)))


POWERS = {"box-cox": (box_cox, box_cox_inverse), "yeo-johnson": (yeo_johnson, yeo_johnson_inverse)}


def best_power(kind: str, values: np.ndarray, weights: np.ndarray) -> float:
    """Find the maximum-likelihood power for the weighted values, by golden-section search."""
    if not len(values) or values.min() == values.max():
        return 1.0
    logs = np.log(values) if kind == "box-cox" else np.sign(values) * np.log1p(np.abs(values))
    mean_log = np.average(logs, weights=weights)

    def cost(power: float) -> float:
        variance = weighted_moments(POWERS[kind][0](values, power), weights)[1] ** 2
        return math.log(variance) / 2 - power * mean_log if 0 < variance < math.inf else math.inf

    # Beyond this, float64 could no longer tell the transformed values apart.
    high = float(np.clip(30 / np.abs(logs).max(), 2, 20))
    low = -high
    while high - low > 1e-9:
        left, right = high - _GOLDEN * (high - low), low + _GOLDEN * (high - low)
        costs = cost(left), cost(right)
        keeps_left = costs[0] < costs[1] or (costs[0] == costs[1] and left > 0)
        low, high = (low, right) if keeps_left else (left, high)
    return (low + high) / 2


def weighted_moments(values: np.ndarray, weights: np.ndarray) -> tuple[float, float]:
    """Return the weighted mean and population standard deviation."""
    if values.min() == values.max():
        return float(values[0]), 0.0
    mean = np.average(values, weights=weights)
    return float(mean), float(np.sqrt(np.average((values - mean) ** 2, weights=weights)))


def levels_of(values: np.ndarray, knots: np.ndarray) -> np.ndarray:
    """Interpolate each value's level among evenly spaced quantiles. A value equal to several gets their middle."""
    levels = np.linspace(0, 1, len(knots))
    ranks = (np.interp(values, knots, levels) - np.interp(-values, -knots[::-1], -levels[::-1])) / 2
    return np.where(values <= knots[0], 0.0, np.where(values >= knots[-1], 1.0, ranks))


def normal_quantiles(levels: np.ndarray) -> np.ndarray:
    return _normal_quantiles(np.clip(levels, _TAIL, 1 - _TAIL))


def normal_levels(scores: np.ndarray) -> np.ndarray:
    return np.array([math.erfc(-score / math.sqrt(2)) / 2 for score in scores.tolist()])


def _power(logs: np.ndarray, power: float) -> np.ndarray:
    return np.expm1(power * logs) / power if power else logs


def _power_inverse(values: np.ndarray, power: float) -> np.ndarray:
    return np.log1p(power * values) / power if power else values


@kernel
def _normal_quantiles(levels: np.ndarray) -> np.ndarray:
    """Halley's method on the lower tail, from a guess that is right within about a tenth."""
    scores = np.empty(len(levels))
    for i in range(len(levels)):
        tail = min(levels[i], 1 - levels[i])
        score = -5.5556 * (1 - (tail / (1 - tail)) ** 0.1186)
        for _ in range(4):
            step = (math.erfc(-score / math.sqrt(2)) / 2 - tail) * math.sqrt(2 * math.pi) * math.exp(score * score / 2)
            score -= step / (1 + score * step / 2)
        scores[i] = score if levels[i] < 0.5 else -score
    return scores
