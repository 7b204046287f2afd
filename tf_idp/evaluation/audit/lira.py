"""The online likelihood-ratio attack of Carlini et al., "Membership inference attacks from first
principles" (2022)."""

import numpy as np

from tf_idp.evaluation.heldout import Scores
from tf_idp.evaluation.metrics import Array

_OWN_VARIANCES_FROM = 64  # With fewer shadow models, the paper finds a shared variance better.


def fit_statistic(scores: Scores) -> Array:
    """How well a model fits each record, on a scale where models differ about normally.

    That is the logit of the true class's probability, or else minus the logarithm of the loss,
    continued through zero.
    """
    if scores.labels is None or scores.probabilities is None:
        return -np.arcsinh(scores.losses / 1e-6)
    is_true = np.arange(scores.probabilities.shape[1]) == scores.labels[:, None]
    true, rest = ((scores.probabilities * part).sum(axis=1) for part in (is_true, ~is_true))
    return np.log(true + 1e-30) - np.log(rest + 1e-30)


def likelihood_ratios(target: Array, shadows: Array, trained_on: Array) -> Array:
    """For each record, the log-odds that `target` is from a model that trained on it.

    `shadows` and `trained_on` have the axes [shadow model, record]; each record is in half.
    """

    def log_density(chosen: Array) -> Array:
        values = shadows.T[chosen.T].reshape(len(target), -1)
        variance = values.var(axis=1, ddof=1)
        if len(shadows) < _OWN_VARIANCES_FROM:
            variance = variance.mean()
        variance += 1e-12
        return -((target - values.mean(axis=1)) ** 2 / variance + np.log(variance)) / 2

    return log_density(trained_on) - log_density(~trained_on)
