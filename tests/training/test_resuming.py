"""Crashes, unfit checkpoints, and the ways by which weights could lose their ledger."""

import os
import shutil

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_idp
from tests.helpers import (
    RELEASED,
    flat_weights,
    run_python,
    small_batches,
    small_model,
    small_plan,
)
from tf_idp import IndividualizedDPKerasSGD, Ledger, PrivacyError, PrivacyWarning

PLAN = small_plan(epochs=4)
LIFETIME = {"strict": tf_idp.Group(epsilon=3, size=32), "relaxed": tf_idp.Group(epsilon=9, size=32)}


def crash_after(model, steps):
    def check(batch, logs):
        if model.optimizer._account.run.steps == steps:
            raise KeyboardInterrupt

    return keras.callbacks.LambdaCallback(on_train_batch_end=check)


def fit(model, *callbacks, epochs=PLAN.epochs):
    batches = small_batches(model.optimizer.plan)
    return model.fit(batches, epochs=epochs, callbacks=list(callbacks), verbose=0)


@pytest.fixture
def path(tmp_path):
    Ledger(tmp_path / "ledger.json", groups=LIFETIME, delta=1e-5, create=True)
    return tmp_path / "ledger.json"


@pytest.fixture(scope="module")
def trained():
    model = small_model(PLAN)
    fit(model, epochs=1)
    return model


@pytest.mark.filterwarnings("error::tf_idp.PrivacyWarning")
def test_a_backup_resumes_beyond_the_lost_steps_in_their_epoch(path, tmp_path):
    def backup():
        return keras.callbacks.BackupAndRestore(tmp_path / "b", 6, delete_checkpoint=False)

    model = small_model(PLAN, ledger=Ledger(path))
    with pytest.raises(KeyboardInterrupt):
        fit(model, backup(), crash_after(model, 9))
    (tmp_path / "b/training_metadata.json").write_text("")  # As a kill in mid-write leaves it.
    model = small_model(PLAN, ledger=Ledger(path))
    assert fit(model, backup()).epoch == [2, 3]
    assert int(model.optimizer.iterations) == 6 + 7
    assert Ledger(path).epsilons() == PLAN.epsilons()

    model = small_model(PLAN, ledger=Ledger(path))
    with pytest.warns(PrivacyWarning, match="no step left"):
        assert fit(model, backup()).history == {}
    assert model.optimizer.privacy_statement() == PLAN.statement()


def test_a_crash_before_any_checkpoint_resumes_in_the_right_phase(path):
    rates = dict.fromkeys(LIFETIME, 0.0)
    phases = [tf_idp.Phase(4, noise, 1, rates, rates) for noise in (1e3, 1e-6)]
    plan = tf_idp.Plan(LIFETIME, 1e-5, phases, epochs=4)
    model = small_model(plan, ledger=Ledger(path), importance=None)
    with pytest.raises(KeyboardInterrupt):
        fit(model, crash_after(model, 4))
    model = small_model(plan, ledger=Ledger(path), importance=None)
    before = flat_weights(model)
    with pytest.warns(PrivacyWarning, match="first 4 of 8 steps stay charged"):
        assert fit(model).epoch == [2, 3]
    np.testing.assert_allclose(flat_weights(model), before, atol=1e-5)


@pytest.mark.parametrize("name", ["m.keras", "m.weights.h5"])
def test_an_unfit_checkpoint_is_refused_and_changes_nothing(trained, name, tmp_path):
    file = tmp_path / name
    (trained.save if name == "m.keras" else trained.save_weights)(file)
    whole = file.read_bytes()
    cases = [(small_plan(), whole, PrivacyError, "another plan")]
    cases += [(PLAN, whole[:size], ValueError, "cut off") for size in (0, len(whole) // 2, -9)]
    for plan, content, error, message in cases:
        file.write_bytes(content)
        model = small_model(plan)
        before = flat_weights(model)
        with pytest.raises(error, match=message):
            model.load_weights(file)
        np.testing.assert_array_equal(flat_weights(model), before)
        assert file.read_bytes() == content
        assert not any(model.optimizer.privacy_spent().values())


def test_a_backup_of_another_plan_is_refused_and_kept(trained, tmp_path):
    trained.save_weights(tmp_path / "latest.weights.h5")
    (tmp_path / "training_metadata.json").write_text('{"epoch": 1, "batch": 0}')
    before = {each: each.read_bytes() for each in tmp_path.iterdir()}
    with pytest.raises(PrivacyError, match="another plan"):
        fit(small_model(small_plan()), keras.callbacks.BackupAndRestore(tmp_path))
    assert {each: each.read_bytes() for each in tmp_path.iterdir()} == before


@pytest.mark.parametrize("name", ["m.keras", "m.weights.h5"])
def test_a_failed_save_leaves_the_earlier_checkpoint(trained, name, tmp_path, monkeypatch):
    def fail(_):
        raise OSError("No space left on device")

    save = trained.save if name == "m.keras" else trained.save_weights
    (abandoned := tmp_path / f".draft-{'0' * 16}{name[1:]}").touch()
    os.utime(abandoned, (0, 0))
    save(tmp_path / name)
    before = (tmp_path / name).read_bytes()
    monkeypatch.setattr("tf_idp.storage.checkpoints.encoded", fail)
    with pytest.raises(OSError, match="No space"):
        save(tmp_path / name)
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [before]


@pytest.mark.parametrize("name", ["m.keras", "m.h5", "m.weights.h5"])
@pytest.mark.parametrize("is_recompiled", [False, True])
def test_the_ledger_travels_without_a_private_optimizer(trained, name, is_recompiled, tmp_path):
    source = keras.Sequential([keras.Input((4,)), *trained.layers]) if is_recompiled else trained
    if is_recompiled:
        source.compile("adam", "mse")
    if name == "m.weights.h5":
        keras.saving.save_weights(source, tmp_path / name)
        keras.saving.load_weights(model := small_model(), tmp_path / name)
    else:
        keras.saving.save_model(source, tmp_path / name)
        model = tf.keras.models.load_model(tmp_path / name, compile=False)
    np.testing.assert_array_equal(flat_weights(model), flat_weights(trained))
    model.compile(IndividualizedDPKerasSGD(small_plan()), "mse")
    assert model.optimizer.privacy_spent() == PLAN.epsilons(4)


@pytest.mark.slow
def test_keras_alone_opens_a_checkpoint_with_an_added_ledger(tmp_path):
    file = shutil.copy(RELEASED / "half_plain_optimizer.keras", tmp_path)
    code = "import sys, keras; print(keras.models.load_model(sys.argv[1]).count_params())"
    assert run_python(code, file).strip() == "5"
