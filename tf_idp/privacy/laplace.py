"""Discrete Laplace noise, in exact arithmetic and from the operating system's randomness.

The method is that of Canonne, Kamath and Steinke, "The discrete Gaussian for differential privacy"
(2020). No floating-point number takes part, so a result's digits say nothing of the true count.
"""

import secrets
from fractions import Fraction


def discrete_laplace(epsilon: float) -> int:
    """An integer k, with a chance in proportion to exp(-epsilon |k|)."""
    return _geometric(Fraction(epsilon)) - _geometric(Fraction(epsilon))


def _geometric(decay: Fraction) -> int:
    """An integer k ≥ 0, with a chance in proportion to exp(-decay k)."""
    unit = decay.denominator
    remainder = secrets.randbelow(unit)
    while not _survives(remainder, unit):
        remainder = secrets.randbelow(unit)
    wholes = 0
    while _survives(1, 1):
        wholes += 1
    return (wholes * unit + remainder) // decay.numerator


def _survives(numerator: int, denominator: int) -> bool:
    """True with chance exp(-numerator / denominator), for a quotient from 0 to 1."""
    trial = 1
    while secrets.randbelow(denominator * trial) < numerator:
        trial += 1
    return trial % 2 == 1
