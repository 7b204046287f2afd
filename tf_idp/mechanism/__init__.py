"""Sampling, clipping, INO weights and noise, on TensorFlow without Keras."""

# This may set off `_registration`, which must not find one of these modules half imported.
import tensorflow  # noqa: F401
