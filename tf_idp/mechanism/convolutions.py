"""Per-record gradients of a convolution's filter, as products of patches and output gradients."""

import dataclasses
import math
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from tf_idp.mechanism.clipping import Cleaner, Explicit, RecordGradients, Restored, on_gpu, scaled
from tf_idp.mechanism.products import gram_norms, prefers_gram

# Patches are many times larger than their image, so they are made for a few records at a time.
_PATCH_NUMBERS_ON_CPU, _PATCH_NUMBERS_ON_GPU = 2**20, 2**27
# Gathering single numbers is slow, so short rows with few channels are copied by a 0/1 matrix.
_FEW_CHANNELS, _SHORT_ROW = 4, 256


@dataclasses.dataclass(frozen=True)
class Window:
    """How a filter moves over an image with channels last. Each tuple has one entry per axis."""

    size: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    padding: str

    def patches(self, images: tf.Tensor, output_size: tuple[int, ...]) -> tf.Tensor:
        """[records, images, *space, channels] to [records, positions, filter size × channels]."""
        records, channels = images.shape[0], images.shape[-1]
        images = tf.reshape(images, [-1, *images.shape[2:]])
        axes = list(zip(self.size, self.strides, self.dilations, output_size, strict=True))
        reads = [s * np.arange(n)[:, None] + d * np.arange(k) for k, s, d, n in axes]
        if self.padding == "SAME":
            short = [max(0, r.max() + 1 - n) for r, n in zip(reads, images.shape[1:], strict=False)]
            images = tf.pad(images, [(0, 0), *((n // 2, n - n // 2) for n in short), (0, 0)])
        # One axis at a time, from the last, so that each gather copies long runs.
        done, run = 1, channels
        for axis, length in reversed(list(enumerate(images.shape[1:-1]))):
            index = reads[axis][:, None, :] * done + np.arange(done)[:, None]
            images = _picked(tf.reshape(images, [-1, length * done, run]), index.ravel())
            done, run = done * output_size[axis], run * self.size[axis]
        return tf.reshape(images, [records, -1, run])


@dataclasses.dataclass(frozen=True)
class Convolved:
    """Filter gradients whose norms come from Gram matrices."""

    window: Window
    images: tf.Tensor
    slopes: tf.Tensor

    def squared_norms(self) -> tf.Tensor:
        return _by_blocks(gram_norms, self.window, self.images, self.slopes)

    def weighted_sum(self, factors: tf.Tensor, clean: Cleaner) -> tf.Tensor:
        images, slopes = (
            tf.reshape(each, [-1, *each.shape[2:]])
            for each in (clean(self.images), scaled(clean(self.slopes), factors))
        )
        window = self.window
        is_flat = len(window.size) == 2
        backprop = tf.raw_ops.Conv2DBackpropFilter if is_flat else tf.raw_ops.Conv3DBackpropFilterV2
        return backprop(
            input=images,
            filter_sizes=[*window.size, images.shape[-1], slopes.shape[-1]],
            out_backprop=slopes,
            strides=[1, *window.strides, 1],
            padding=window.padding,
        )


def uses_gram(window: Window, images: tf.TensorShape, slopes: tf.TensorShape) -> bool:
    """For one record's shapes, [images, *space, channels]."""
    numbers = math.prod(window.size) * images[-1] * slopes[-1]
    return max(window.dilations) == 1 and prefers_gram(math.prod(slopes[:-1]), numbers)


def convolved(window: Window, images: tf.Tensor, slopes: tf.Tensor) -> RecordGradients:
    """The cheaper representation, from inputs and output gradients stacked by record."""
    if uses_gram(window, images.shape[1:], slopes.shape[1:]):
        return Convolved(window, images, slopes)
    return Restored(Explicit(_by_blocks(_summed_products, window, images, slopes)), tf.transpose)


def convolved_depthwise(window: Window, images: tf.Tensor, slopes: tf.Tensor) -> RecordGradients:
    channels = images.shape[-1]

    def products(patches: tf.Tensor, flat_slopes: tf.Tensor) -> tf.Tensor:
        left = tf.reshape(patches, [*patches.shape[:2], -1, channels, 1])
        right = tf.reshape(flat_slopes, [*patches.shape[:2], 1, channels, -1])
        return tf.reduce_sum(left * right, axis=1)

    return Explicit(_by_blocks(products, window, images, slopes))


def _picked(rows: tf.Tensor, index: np.ndarray) -> tf.Tensor:
    """`rows[:, index]`, in any shape with the same order of numbers."""
    _, length, run = rows.shape
    if run > _FEW_CHANNELS or length * run > _SHORT_ROW:
        return tf.gather(rows, index.astype(np.int32), axis=1)
    picker = np.eye(length * run)[:, (run * index[:, None] + np.arange(run)).ravel()]
    return tf.reshape(rows, [-1, length * run]) @ tf.constant(picker, rows.dtype)


def _summed_products(patches: tf.Tensor, slopes: tf.Tensor) -> tf.Tensor:
    return tf.matmul(slopes, patches, transpose_a=True)  # Faster than the other way round.


def _by_blocks(
    function: Callable[[tf.Tensor, tf.Tensor], tf.Tensor],
    window: Window,
    images: tf.Tensor,
    slopes: tf.Tensor,
) -> tf.Tensor:
    """`function(patches, slopes)` for all records, both being [records, positions, width]."""

    def one_block(block: tuple[tf.Tensor, tf.Tensor]) -> tf.Tensor:
        patches = window.patches(block[0], tuple(slopes.shape[2:-1]))
        return function(patches, tf.reshape(block[1], [*patches.shape[:2], slopes.shape[-1]]))

    records = images.shape[0]
    each = math.prod(slopes.shape[1:-1]) * math.prod(window.size) * images.shape[-1]
    room = _PATCH_NUMBERS_ON_GPU if on_gpu() else _PATCH_NUMBERS_ON_CPU
    size = max(n for n in range(1, max(1, min(records, room // each)) + 1) if records % n == 0)
    if size == records:
        return one_block((images, slopes))
    blocks = tuple(tf.reshape(v, [-1, size, *v.shape[1:]]) for v in (images, slopes))
    traced = tf.function(one_block, autograph=False).get_concrete_function(
        tuple(tf.TensorSpec(v.shape[1:], v.dtype) for v in blocks)
    )
    result = traced.structured_outputs
    stacked = tf.map_fn(
        lambda index: traced((blocks[0][index], blocks[1][index])),  # A slice needs no copy.
        tf.range(records // size),
        fn_output_signature=tf.TensorSpec(result.shape, result.dtype),
        parallel_iterations=4,
    )
    return tf.reshape(stacked, [records, *result.shape[1:]])
