"""Fits a slope and offsets to logits, so that predicted risks add up to the observed ones.

This is Platt scaling by Newton's method, from noisy sums. The root that it seeks makes the residuals
sum to zero for each class, and uncorrelated with the logits. Each number has a Kalman gain in place
of the plain Newton step. So all rounds are averaged once the root is near, and where the noise
exceeds the signal the model is left nearly as it was.
"""

from typing import NamedTuple

import numpy as np
from scipy import special

from tf_idp.correction.outputs import Affine, Outputs
from tf_idp.correction.sums import NoisySums
from tf_idp.privacy.orders import Floats

_ROUNDS = 16
_WIDTH = 1.5  # Logits further than this from their centre all weigh the same on the slope.
_OFFSET_PRIOR, _SLOPE_PRIOR = 0.7, 0.5  # Standard deviations, of a logit and of the log slope.
_LONGEST_OFFSET_STEP, _LONGEST_SLOPE_STEP = 1.5, 0.6
# A record with a large residual has little curvature, so these keep its row within norm 1.
_OFFSET_PART, _SLOPE_PART, _CURVATURE_PART = 0.8, 0.6, 1.7


class _Sums(NamedTuple):
    """The gradient and the curvature of the log likelihood, for the offsets and the slope."""

    offset_gradient: Floats
    slope_gradient: Floats
    offset_curvature: Floats
    slope_curvature: Floats
    cross_curvature: Floats


def fit_risks(outputs: Outputs, sums: NoisySums, share: float, *, softmax: bool) -> Affine:
    """Spends `share` of the correction's budget."""
    classes = outputs.scores.shape[-1]
    reach = np.sqrt(2 if softmax else classes)  # The largest norm of one record's residuals.
    scales = _Sums(*np.array([_OFFSET_PART, _SLOPE_PART / (1 if softmax else reach), *[_CURVATURE_PART] * 3]) / reach)
    if softmax:
        scales = scales._replace(slope_gradient=_SLOPE_PART / 2)
    noise = _Sums(*(sums.noise(share / _ROUNDS) / each for each in scales))
    # Each of a softmax's offsets also moves the other classes, so their steps add up.
    coupling = classes / (classes - 1) if softmax else 1.0
    slope, offsets, centre = 1.0, np.zeros(classes), np.zeros(classes)
    by_offset = _Filter(np.full(classes, _OFFSET_PRIOR**2), _LONGEST_OFFSET_STEP)
    by_slope = _Filter(np.full(1, _SLOPE_PRIOR**2), _LONGEST_SLOPE_STEP)
    for done in range(_ROUNDS):
        terms = _terms(outputs, slope * outputs.scores + offsets, centre, softmax)
        rows = np.hstack([each * scale for each, scale in zip(terms, scales, strict=True)])
        parts = np.split(sums(rows, share / _ROUNDS), np.cumsum([t.shape[1] for t in terms[:-1]]))
        seen = _Sums(*(each / scale for each, scale in zip(parts, scales, strict=True)))
        step = by_offset.step(seen.offset_gradient, coupling * seen.offset_curvature, noise.offset_gradient)
        curvature = np.maximum(by_offset.curvature, 2 * noise.cross_curvature)
        shift = _WIDTH * np.clip(seen.cross_curvature / curvature, -1, 1)
        factor = 1.0
        if done >= 2:
            factor = float(np.exp(by_slope.step(seen.slope_gradient, _WIDTH * seen.slope_curvature, noise.slope_gradient))[0])
        slope, offsets = factor * slope, factor * (offsets - centre) + centre + step
        centre = centre + step + max(0.3, 1 / (done + 1) ** 0.5) * shift
    return Affine(np.full(classes, slope), offsets)


def _terms(outputs: Outputs, logits: Floats, centre: Floats, softmax: bool) -> _Sums:
    """Each record's part in the sums."""
    risks = special.softmax(logits, axis=-1) if softmax else special.expit(logits)
    distances = (logits - centre) / _WIDTH
    if softmax:
        distances -= np.sum(risks * distances, axis=-1, keepdims=True)
    features, variances = np.clip(distances, -1, 1), risks * (1 - risks)
    residuals, tilted = outputs.targets - risks, (risks if softmax else variances) * features
    return _Sums(
        outputs.mean(residuals),
        outputs.mean(residuals * features).sum(axis=1, keepdims=True),
        outputs.mean(variances),
        outputs.mean(tilted * distances).sum(axis=1, keepdims=True),
        outputs.mean(tilted),
    )


class _Filter:
    """Steps towards the roots of some noisy gradients, each on its own."""

    def __init__(self, variance: Floats, longest: float) -> None:
        self._variance, self._longest = variance, longest
        self.curvature, self._rounds = np.zeros_like(variance), 0

    def step(self, gradient: Floats, curvature: Floats, noise: Floats) -> Floats:
        self._rounds += 1
        self.curvature += (curvature - self.curvature) / min(self._rounds, 3)
        # Far from the root the curvature vanishes, and the gradient tells more of the distance.
        clear = np.maximum(np.abs(gradient) - 2 * noise, 0)
        rate = np.maximum(np.maximum(self.curvature, clear / self._longest), 1e-9)
        variance = np.maximum(self._variance, (clear / rate) ** 2)
        gain = variance * rate / (variance * rate**2 + noise**2)
        step = np.clip(gain * gradient, -self._longest, self._longest)
        # A long step leaves the linear model behind, and with it what was known.
        self._variance = variance * (1 - gain * rate) + (0.3 * step) ** 2
        return step
