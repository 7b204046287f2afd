"""Imports KerasHub, whose release 0.32 asks for two functions that Keras 3.16 has moved."""

import importlib

from keras.src import backend

if not hasattr(backend, "get_keras_mask"):
    from keras.src.backend.common import masking

    backend.get_keras_mask, backend.set_keras_mask = masking.get_keras_mask, masking.set_keras_mask

keras_hub = importlib.import_module("keras_hub")
