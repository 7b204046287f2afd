"""Imports the libraries that only reports need."""

import importlib
from typing import Any


def require(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"This needs {module.partition('.')[0]}. Install tf-idp with its 'report' extra."
        ) from error
