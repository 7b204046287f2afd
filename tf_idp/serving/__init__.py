"""Export for TF Serving."""

# This may set off `_registration`, which must not find one of these modules half imported.
import keras  # noqa: F401
