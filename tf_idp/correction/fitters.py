"""How the slope and offsets are fitted, for each link between a last layer and its output."""

import functools
from collections.abc import Callable, Mapping

import numpy as np

from tf_idp.correction.amounts import fit_amounts, fit_ratios
from tf_idp.correction.outputs import Affine, Outputs
from tf_idp.correction.risks import fit_risks
from tf_idp.correction.sums import NoisySums

# Takes one head's outputs, the sums, and the share of them that it may spend.
Fitter = Callable[[Outputs, NoisySums, float], Affine]


def _fit_relu(outputs: Outputs, sums: NoisySums, share: float) -> Affine:
    ratios = fit_ratios(outputs, sums, share)
    return Affine(ratios, np.zeros_like(ratios))


def _fit_exponential(outputs: Outputs, sums: NoisySums, share: float) -> Affine:
    ratios = fit_ratios(outputs, sums, share)
    return Affine(np.ones_like(ratios), np.log(ratios))


FITTERS: Mapping[str, Fitter] = {
    "sigmoid": functools.partial(fit_risks, softmax=False),
    "softmax": functools.partial(fit_risks, softmax=True),
    "linear": fit_amounts,
    "relu": _fit_relu,
    "exponential": _fit_exponential,
}
