"""Fits a slope and offsets to logits, so that predicted risks add up to the observed ones.

This is Platt scaling by Newton's method, from noisy sums. At its root the residuals sum to zero for
each class, and do not grow with the logits. Each number has a Kalman gain in place of the plain
Newton step. So all rounds are averaged once the root is near, and where the noise exceeds the
signal the model is left nearly as it was.
"""

import math
import warnings
from typing import NamedTuple

import numpy as np
from scipy import special

from tf_idp.correction.extents import extent
from tf_idp.correction.outputs import Affine, Outputs
from tf_idp.correction.sums import NoisySums
from tf_idp.privacy.errors import PrivacyWarning
from tf_idp.privacy.orders import Floats

_ROUNDS = 16
_SIZING_SHARE = 0.04
_OUT_OF_REACH, _IN_REACH = 16.0, 2.0  # Sizes of logits, for the rounds' bounded steps.
_CENTRING_ROUNDS = 2  # The slope waits until it is known around which logit to turn.
_WIDTH = 1.5  # Logits further than this from their centre all weigh the same on the slope.
_OFFSET_PRIOR, _SLOPE_PRIOR = 0.7, 0.5  # Standard deviations, of a logit and of the log slope.
_LONGEST_OFFSET_STEP, _LONGEST_SLOPE_STEP = 1.5, 0.6
_SLOPE_TRUST = 0.6  # Its curvature falls fast as it shrinks, so a round tells less than it seems.
# A record with a large residual has little curvature, so these keep its row within norm 1.
_OFFSET_PART, _SLOPE_PART, _CURVATURE_PART = 0.8, 0.6, 1.7


class _Newton(NamedTuple):
    """The gradient and the curvature of the log likelihood, for the offsets and the slope."""

    offset_gradient: Floats
    slope_gradient: Floats
    offset_curvature: Floats
    slope_curvature: Floats
    cross_curvature: Floats


def fit_risks(outputs: Outputs, sums: NoisySums, share: float, *, softmax: bool) -> Affine:
    """One slope, and an offset for each unit. It spends `share` of the correction's budget."""
    slope = _first_slope(outputs, sums, _SIZING_SHARE * share, softmax)
    units, share = outputs.scores.shape[-1], (1 - _SIZING_SHARE) * share
    # The largest norm of one record's residuals, and the largest product with its features.
    reach, slope_reach = (math.sqrt(2), 2) if softmax else (math.sqrt(units), units)
    offset_scale, curvature_scale = _OFFSET_PART / reach, _CURVATURE_PART / reach
    slope_scales = _SLOPE_PART / slope_reach, _CURVATURE_PART / slope_reach
    scales = offset_scale, slope_scales[0], curvature_scale, slope_scales[1], curvature_scale
    noise = _Newton(*(sums.noise(share / _ROUNDS) / np.array([each]) for each in scales))
    # Raising one offset of a softmax lowers the other classes, so their steps add up.
    coupling = units / (units - 1) if softmax else 1.0

    offsets, centre = np.zeros(units), np.zeros(units)
    by_offset = _Filter(np.full(units, _OFFSET_PRIOR**2), _LONGEST_OFFSET_STEP)
    by_slope = _Filter(np.full(1, _SLOPE_PRIOR**2), _LONGEST_SLOPE_STEP, _SLOPE_TRUST)
    for done in range(_ROUNDS):
        terms = _terms(outputs, slope * outputs.scores + offsets, centre, softmax)
        seen = _noisy(terms, scales, sums, share / _ROUNDS)
        curvature = coupling * seen.offset_curvature
        step = by_offset.step(seen.offset_gradient, curvature, noise.offset_gradient)
        factor = 1.0
        if done >= _CENTRING_ROUNDS:
            curvature = _WIDTH * seen.slope_curvature
            factor = math.exp(
                by_slope.step(seen.slope_gradient, curvature, noise.slope_gradient)[0]
            )
        slope, offsets = factor * slope, centre + factor * (offsets - centre) + step
        # Around the centre, a change of slope leaves the predicted totals as they are.
        pull = seen.cross_curvature / np.maximum(by_offset.curvature, 2 * noise.cross_curvature)
        centre += step + _WIDTH * np.clip(pull, -1, 1) / math.sqrt(done + 1)
    return Affine(np.full(units, slope), offsets)


def _first_slope(outputs: Outputs, sums: NoisySums, share: float, softmax: bool) -> float:
    """Brings logits that are absurdly large within the reach of the rounds."""
    scores = outputs.scores
    if softmax:
        scores = np.broadcast_to(scores.std(axis=-1, keepdims=True), scores.shape)
    if (size := extent(outputs, scores, sums, share).typical) <= _OUT_OF_REACH:
        return 1.0
    warnings.warn(
        f"Training ended with logits of about {size:.0f}. They were corrected, but the model "
        "probably ranks badly. Scale the features to about 1, by public values or with "
        "tf_idp.noisy_normalization, or lower the learning rate.",
        PrivacyWarning,
        stacklevel=2,
    )
    return _IN_REACH / size


def _terms(outputs: Outputs, logits: Floats, centre: Floats, softmax: bool) -> _Newton:
    """Each record's part in the sums."""
    risks = special.softmax(logits, axis=-1) if softmax else special.expit(logits)
    distances = (logits - centre) / _WIDTH
    if softmax:
        distances -= np.sum(risks * distances, axis=-1, keepdims=True)
    features, variances = np.clip(distances, -1, 1), risks * (1 - risks)
    residuals, tilted = outputs.targets - risks, (risks if softmax else variances) * features
    return _Newton(
        outputs.mean(residuals),
        outputs.mean(residuals * features).sum(axis=1, keepdims=True),
        outputs.mean(variances),
        outputs.mean(tilted * distances).sum(axis=1, keepdims=True),
        outputs.mean(tilted),
    )


def _noisy(terms: _Newton, scales: tuple[float, ...], sums: NoisySums, share: float) -> _Newton:
    """All five as one sum, in which each takes part at its scale."""
    rows = np.hstack([each * scale for each, scale in zip(terms, scales, strict=True)])
    parts = np.split(sums(rows, share), np.cumsum([each.shape[1] for each in terms[:-1]]))
    return _Newton(*(each / scale for each, scale in zip(parts, scales, strict=True)))


class _Filter:
    """Steps towards the roots of some noisy gradients, each on its own."""

    def __init__(self, variance: Floats, longest: float, trust: float = 1.0) -> None:
        self._variance, self._longest, self._trust, self._rounds = variance, longest, trust, 0
        self.curvature, self._drift = np.zeros_like(variance), np.zeros_like(variance)

    def step(self, gradient: Floats, curvature: Floats, noise: Floats) -> Floats:
        self._rounds += 1
        self.curvature += (curvature - self.curvature) / min(self._rounds, 3)
        # Far from the root the curvature vanishes, and a gradient that stands out of the noise,
        # now or over the last rounds, tells that the way is longer than it seemed.
        self._drift += (gradient - self._drift) / 3
        lasting = (np.abs(self._drift) - 1.5 * noise) * (self._drift * gradient > 0)
        clear = np.maximum(np.maximum(np.abs(gradient) - 3.5 * noise, lasting), 0)
        rate = np.maximum(np.maximum(self.curvature, clear / self._longest), 1e-9)
        variance = np.maximum(self._variance, (clear / rate) ** 2)
        gain = variance * rate / (variance * rate**2 + noise**2)
        step = np.clip(gain * gradient, -self._longest, self._longest)
        # A long step leaves the linear model behind, and with it what was known.
        self._variance = variance * (1 - self._trust * gain * rate) + (0.4 * step) ** 2
        return step
