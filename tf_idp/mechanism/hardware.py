"""What the graph that is being traced will run on. It picks kernels, never results."""

import contextlib
import contextvars
from collections.abc import Iterator

import tensorflow as tf

_WITHOUT_XLA = contextvars.ContextVar("without_xla", default=False)


def on_gpu() -> bool:
    return bool(tf.config.get_visible_devices("GPU"))


def on_plain_cpu() -> bool:
    """Whether shapes may vary and any op may be used, as on a CPU without XLA."""
    return _WITHOUT_XLA.get() and not on_gpu()


@contextlib.contextmanager
def compiled_with(*, xla: bool) -> Iterator[None]:
    token = _WITHOUT_XLA.set(not xla)
    try:
        yield
    finally:
        _WITHOUT_XLA.reset(token)
