"""Corrects a regression's predictions, so that they add up to the targets.

Nothing is known of the targets' scale, so noisy histograms over powers of two first bound the
residuals and the predictions. Where too few records stand out of their noise, nothing changes.
"""

from collections.abc import Callable

import numpy as np

from tf_idp.correction.extents import SURE, extent
from tf_idp.correction.outputs import Affine, Outputs
from tf_idp.correction.sums import NoisySums
from tf_idp.privacy.orders import Floats

_HEADROOM = 2.5  # Costs have a long tail. This weighs the part that is cut off against the noise.


def fit_amounts(outputs: Outputs, sums: NoisySums, share: float) -> Affine:
    """A slope and an offset for each unit, for which `share` is spent in equal parts."""
    return Affine(*_by_unit(_fit_line, outputs, sums, share).T)


def fit_ratios(outputs: Outputs, sums: NoisySums, share: float) -> Floats:
    """A factor for each unit, for outputs that cannot be negative."""
    return _by_unit(_fit_ratio, outputs, sums, share)


def _by_unit(fit: Callable[..., object], outputs: Outputs, sums: NoisySums, share: float) -> Floats:
    units = outputs.scores.shape[-1]
    arrays = np.broadcast_arrays(outputs.scores, outputs.targets, outputs.weights)
    columns = (Outputs(*(each[..., [unit]] for each in arrays)) for unit in range(units))
    return np.array([fit(each, sums, share / units) for each in columns])


def _fit_line(outputs: Outputs, sums: NoisySums, share: float) -> tuple[float, float]:
    def total(values: Floats, bound: float, part: float) -> float:
        return bound * sums(outputs.mean(values / bound), part * share)[0]

    scores = outputs.scores
    errors = extent(outputs, outputs.targets - scores, sums, 0.15 * share)
    if not errors.records:
        return 1.0, 0.0
    bound = _HEADROOM * errors.edge
    count = max(total(np.ones_like(scores), 1, 0.02), errors.records)
    offset = total(outputs.targets - scores, bound, 0.1) / count

    slope, spread = 1.0, 0.0
    if size := extent(outputs, scores, sums, 0.04 * share).edge:
        centre = total(scores, 1.5 * size, 0.03) / count
        spread = extent(outputs, scores - centre, sums, 0.04 * share).typical
    if spread:
        # Least squares with a bounded instrument, drawn towards the slope 1 as the noise demands.
        features = np.clip((scores - centre) / spread, -1, 1)
        curvature = max(total(features * (scores - centre), 3 * spread, 0.02), 0.1 * count * spread)
        gradient = total(features * (outputs.targets - scores - offset), errors.edge, 0.12)
        noise, prior = errors.edge * sums.noise(0.12 * share), errors.typical / spread / 2
        slope = max(0.1, 1 + gradient * curvature / (curvature**2 + (noise / prior) ** 2))
        offset += (1 - slope) * centre
    # The first estimate of the mean keeps a weight in step with its share.
    gain = 0.85 if slope < 2 else 1.0
    residuals = outputs.targets - slope * scores - offset
    return slope, offset + gain * total(residuals, bound, 0.48) / count


def _fit_ratio(outputs: Outputs, sums: NoisySums, share: float) -> float:
    residuals = outputs.targets - outputs.scores
    errors = extent(outputs, residuals, sums, 0.15 * share)
    size = _HEADROOM * extent(outputs, outputs.scores, sums, 0.1 * share).edge
    if not (errors.records and size):
        return 1.0
    bound = _HEADROOM * errors.edge
    predicted = sums(outputs.mean(outputs.scores / size), 0.2 * share)[0]
    missing = sums(outputs.mean(residuals / bound), 0.55 * share)[0]
    if predicted < SURE * sums.noise(0.2 * share):
        return 1.0
    return max(0.01, 1 + bound * missing / (size * predicted))
