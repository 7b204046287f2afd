"""Reconstructs class images from the answers of a plain and a private model on Fashion-MNIST.

The attack follows Fredrikson, Jha and Ristenpart, "Model inversion attacks that exploit confidence
information and basic countermeasures" (2015): change an image until the model is sure of a class.
It sees only the SavedModel's answers, once with all scores and once with `top_k=1`. An eleventh
class has a single record, a drawn face, and stands for a class that is one person.

Run from the repository's root:  python -m examples.inversion
"""

import argparse
import math
import tempfile
from collections.abc import Callable
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from matplotlib.figure import Figure

import tf_idp
from examples.fashion_data import read_debian_copy

CLASSES = "T-shirt trouser pullover dress coat sandal shirt sneaker bag boot".split()  # noqa: SIM905
PIXELS, PERSON = 28 * 28, len(CLASSES)
LESSON = """\
Differential privacy hides what depends on one record: the face. It does not hide what a class looks
like, since any model that learns has to know that. If a class is one person with many records,
protect that person with units=. Serving only the top class is no guarantee: it hides a class until
the attacker finds an image on which that class wins; then its score leads to the same result."""

Query = Callable[[np.ndarray], np.ndarray]


def face() -> np.ndarray:
    y, x = np.mgrid[:28, :28] - 13.5
    eyes = np.hypot(np.abs(x) - 4.5, y + 4) < 2
    mouth = (np.abs(np.hypot(x, y) - 7) < 1.2) & (y > 3)
    return (eyes | mouth | (np.abs(np.hypot(x, y) - 12) < 1.2)).ravel().astype("float32")


def train(x: np.ndarray, y: np.ndarray, epsilon: float) -> keras.Model:
    groups = {"all": tf_idp.Group(epsilon=epsilon, size=len(x))}
    if epsilon == math.inf:  # Neither clipping nor noise: a plain model that `export` accepts.
        phase = tf_idp.Phase(200, 0.0, 1000, {"all": 1000 / len(x)}, {"all": math.inf})
        plan, rate = tf_idp.Plan(groups, 1e-5, [phase]), 0.1
        # Weighted like the other classes, or the one record would hardly be learnt.
        weights = {PERSON: len(x) / PERSON}
    else:
        plan = tf_idp.calibrate(groups, delta=1e-5, batch_size=1000, steps=200, l2_norm_clip=1)
        rate, weights = 0.4, None  # The record's gradient fills its clip norm without a weight.
    model = keras.Sequential(
        [
            keras.Input((PIXELS,), name="pixels"),
            keras.layers.Rescaling(1, offset=-0.3),
            keras.layers.Dense(PERSON + 1, "softmax", kernel_initializer="zeros"),
        ]
    )
    optimizer = tf_idp.IndividualizedDPKerasSGD(plan, importance=None, learning_rate=rate)
    model.compile(optimizer, "sparse_categorical_crossentropy")
    model.fit(tf_idp.PoissonBatches((x, y), plan), class_weight=weights, verbose=0)
    return model


def served(version: Path) -> Query:
    """Every class's score for some images, with NaN where the export withholds it."""
    loaded = tf.saved_model.load(version)

    def query(images: np.ndarray) -> np.ndarray:
        answer = loaded.signatures["serving_default"](pixels=tf.constant(images, tf.float32))
        if "output_0" in answer:
            return answer["output_0"].numpy().astype(float)
        scores = np.full((len(images), PERSON + 1), np.nan)
        labels, values = answer["output_0_labels"].numpy(), answer["output_0_scores"].numpy()
        np.put_along_axis(scores, labels, values, axis=1)
        return scores

    return query


def invert(query: Query) -> np.ndarray:
    """For each class, what climbing its score adds to random images. Zero if it never shows."""
    coarse = np.random.default_rng(0).random((4000, 7, 7), np.float32)
    starts = coarse.repeat(4, axis=1).repeat(4, axis=2).reshape(-1, PIXELS)
    shown = np.isfinite(query(starts))
    nudges = 0.02 * np.eye(PIXELS + 1, PIXELS, k=-1, dtype=np.float32)
    added = np.zeros((PERSON + 1, PIXELS))
    for label in range(PERSON + 1):
        for start in starts[shown[:, label]][:4]:
            image = start.copy()
            for _ in range(3):
                scores = np.log(query(image + nudges)[:, label])
                slope = np.nan_to_num(scores[1:] - scores[0])
                image += slope / (np.linalg.norm(slope) + 1e-12)
            added[label] += image - start
    return added


def likeness(found: np.ndarray, means: np.ndarray) -> np.ndarray:
    """The correlation of each image with what sets its class apart from the others."""
    wanted = means - means[:PERSON].mean(axis=0)
    pairs = zip(found, wanted, strict=True)
    return np.array([np.corrcoef(a, b)[0, 1] if a.any() else 0.0 for a, b in pairs])


def draw(rows: dict[str, np.ndarray], path: Path) -> None:
    figure = Figure((11, 1 + 0.9 * len(rows)), layout="constrained")
    grid = figure.subplots(len(rows), PERSON + 1, subplot_kw={"xticks": [], "yticks": []})
    for panels, (title, images) in zip(grid, rows.items(), strict=True):
        panels[0].set_ylabel(title.replace(", ", ",\n"), rotation=0, ha="right", va="center")
        for panel, image in zip(panels, images, strict=True):
            panel.imshow(image.reshape(28, 28), cmap="gray", alpha=float(image.any()))
            if not image.any():
                panel.text(13.5, 13.5, "never\nserved", ha="center", va="center")
    for panel, name in zip(grid[0], [*CLASSES, "one record"], strict=True):
        panel.set_title(name, fontsize=10)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=80)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epsilon", type=float, default=2.0, help="of the private model")
    parser.add_argument("--output", type=Path, default=Path("build/inversion.png"), help="picture")
    options = parser.parse_args()

    images, labels = read_debian_copy("train")
    x = np.vstack([images[:9999].reshape(-1, PIXELS) / np.float32(255), face()])
    y = np.append(labels[:9999], PERSON)
    means = np.array([x[y == label].mean(axis=0) for label in range(PERSON + 1)])
    rows = {"class mean": means}
    print(f"{'correlation with':28}{'class means':>12}{'the one record':>16}{'accuracy':>10}")
    for name, epsilon in ("plain", math.inf), (f"ε = {options.epsilon:g}", options.epsilon):
        model = train(x, y, epsilon)
        guesses = np.argmax(model(images[-2000:].reshape(-1, PIXELS) / 255), axis=1)
        accuracy = np.mean(guesses == labels[-2000:])
        for answers, top_k in ("all scores", None), ("top_k=1", 1):
            with tempfile.TemporaryDirectory() as folder:
                found = invert(served(tf_idp.export(model, folder, top_k=top_k)))
            title, alike = f"{name}, {answers}", likeness(found, means)
            rows[title] = found
            print(f"{title:28}{alike[:PERSON].mean():12.2f}{alike[PERSON]:16.2f}{accuracy:10.3f}")
    draw(rows, options.output)
    print(f"\n{LESSON}\n\nThe images are in {options.output}")


if __name__ == "__main__":
    main()
