"""Optimizers, the private step and model checks, on Keras."""

# This may set off `_registration`, which must not find one of these modules half imported.
import keras  # noqa: F401
