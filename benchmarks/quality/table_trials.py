"""One run of a linear model on a table."""

import dataclasses
import functools
import hashlib
from typing import Any, NamedTuple

import keras
import numpy as np
from sklearn import linear_model, metrics

import tf_idp
from benchmarks.quality.tables import Rows, Table
from benchmarks.quality.trials import DELTA

TWO_TIERS, THREE_TIERS = (0.5, 4.0), (0.5, 2.0, 8.0)


class Method(NamedTuple):
    """Tiers before number `first_tier` are left out. With `is_pooled` the rest share its budget."""

    title: str
    seeds: int = 3
    options: tuple[tuple[str, Any], ...] = ()
    importance: Any = "auto"
    first_tier: int = 0
    is_pooled: bool = False


PLAIN = Method("No privacy", 1)
DEFAULT = Method("The default", 10)
UNIFORM = Method("Uniform, corrected", 10, is_pooled=True)
STRICT_OUT = Method("The strict tier left out", first_tier=1)
ONE_BUDGET = Method("One budget of ε = 2, the strict tier left out", first_tier=1, is_pooled=True)
WITH_INO = Method("The default with `BetaTail()`", importance=tf_idp.BetaTail())
UNCORRECTED = Method("Balanced with INO, `correction=0`", options=(("correction", 0),))
SCALE = Method("Scale with INO", options=(("method", "scale"),))

_HEADS = {
    "risk": (1, "sigmoid", "binary_crossentropy"),
    "classes": (3, "softmax", "sparse_categorical_crossentropy"),
    "cost": (1, None, "mse"),
}


@dataclasses.dataclass(frozen=True)
class TableTrial:
    table: Table
    method: Method
    epsilons: tuple[float, ...]
    seed: int

    @functools.cached_property
    def _training(self) -> tuple[Rows, np.ndarray]:
        """The rows that take part, and each one's tier. Relaxed rows take turns among theirs."""
        rows = self.table.split[0]
        tiers = np.where(rows.is_strict, 0, 1 + np.arange(len(rows.y)) % (len(self.epsilons) - 1))
        kept = tiers >= self.method.first_tier
        if self.method.is_pooled:
            tiers[:] = self.method.first_tier
        return rows.where(kept), tiers[kept]

    @functools.cached_property
    def plan(self) -> tf_idp.Plan:
        rows, tiers = self._training
        people = np.unique(rows.people, return_inverse=True)[1]
        np.minimum.at(strictest := np.full(people.max() + 1, tiers.max()), people, tiers)
        groups = {
            int(tier): tf_idp.Group(epsilon=self.epsilons[tier], size=int(size))
            for tier, size in zip(*np.unique(strictest, return_counts=True), strict=True)
        }
        run = {"batch_size": len(strictest) / 16, "steps": 300, "l2_norm_clip": 1.0}
        return tf_idp.calibrate(groups, delta=DELTA, **run, **dict(self.method.options))

    @property
    def key(self) -> str:
        """Changes with the plan and the settings, so that no stale result is reused."""
        plan = None if self.method is PLAIN else self.plan
        settings = repr((self.table.name, plan, self.method.importance, self.seed))
        return f"table-{hashlib.sha256(settings.encode()).hexdigest()[:16]}"

    @property
    def about(self) -> dict[str, Any]:
        return {"table": self.table.name, "method": self.method.title, "seed": self.seed}

    def run(self) -> dict[str, Any]:
        held = self.table.split[1]
        predicted = self._plain(held.x) if self.method is PLAIN else self._private(held.x)
        observed = np.eye(3)[held.y.astype(int)] if self.table.kind == "classes" else held.y
        predicted = np.reshape(predicted, observed.shape).astype(np.float64)
        found = {"predicted": predicted.mean(axis=0), "observed": observed.mean(axis=0)}
        if self.table.kind == "cost":
            found["r2"] = metrics.r2_score(held.y, predicted)
        if self.table.kind == "risk":
            found["auc"] = metrics.roc_auc_score(held.y, predicted)
            for name, rows in (
                ("all", ...),
                ("strict", held.is_strict),
                ("relaxed", ~held.is_strict),
            ):
                found[name] = metrics.log_loss(held.y[rows], predicted[rows])
        return {name: np.float64(value).round(5).tolist() for name, value in found.items()}

    def _plain(self, x: np.ndarray) -> np.ndarray:
        rows = self.table.split[0]
        if self.table.kind == "cost":
            return linear_model.Ridge().fit(rows.x, rows.y).predict(x)
        risks = linear_model.LogisticRegression(max_iter=1000).fit(rows.x, rows.y).predict_proba(x)
        return risks[:, 1] if self.table.kind == "risk" else risks

    def _private(self, x: np.ndarray) -> np.ndarray:
        (rows, tiers), (units, activation, loss) = self._training, _HEADS[self.table.kind]
        keras.utils.clear_session()
        keras.utils.set_random_seed(self.seed)
        model = keras.Sequential([keras.Input(x.shape[1:]), keras.layers.Dense(units, activation)])
        optimizer = tf_idp.IndividualizedDPKerasSGD(
            self.plan, importance=self.method.importance, learning_rate=0.1, momentum=0.9
        )
        model.compile(optimizer, loss)
        people = rows.people if self.table.person else None
        model.fit(
            tf_idp.PoissonBatches((rows.x, rows.y), self.plan, tiers, units=people), verbose=0
        )
        return np.asarray(model(x))
