"""EarlyStopping and OptunaPruning."""

import copy
import pickle

import numpy as np
import optuna
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import clone
from sklearn.metrics import (
    accuracy_score,
    log_loss,
    make_scorer,
    mean_absolute_error,
    zero_one_loss,
)
from sklearn.model_selection import cross_val_score

from netwrap import NeuralNetGAN, NonFiniteLossError
from netwrap.callbacks import (
    Callback,
    Checkpoint,
    EarlyStopping,
    LRScheduler,
    Metric,
    OptunaPruning,
)
from tests.support import classifier, weights

X = np.random.default_rng(0).normal(size=(60, 5)).astype(np.float32)
y = (X[:, 0] > 0).astype(int)


class Script(Callback):
    """Records given values as "value", and keeps each epoch's weights."""

    def __init__(self, values=(), error=None):
        self.values, self.error, self.weights = values, error, []

    def on_epoch_end(self, ctx):
        if ctx.epoch > len(self.values):
            raise self.error
        ctx.history.record("value", self.values[ctx.epoch - 1])
        self.weights.append(weights(ctx.modules["module"]))


@given(
    values=st.lists(st.sampled_from([0, 1, 2, 3, 5, np.nan]), min_size=1, max_size=8),
    patience=st.integers(1, 3),
    min_delta=st.sampled_from([0, 1]),
    sign=st.sampled_from([1, -1]),
)
def test_stops_and_restores_as_a_plain_loop_would(values, patience, min_delta, sign):
    best, best_epoch, last = np.inf, 0, 0
    while last < len(values) and last - best_epoch < patience:
        last += 1
        if sign * values[last - 1] < best - min_delta:
            best, best_epoch = sign * values[last - 1], last
    stopping = EarlyStopping("value", patience, min_delta, "min" if sign == 1 else "max")
    net = classifier(callbacks=[stopping, Script(values)], max_epochs=len(values)).fit(X, y)
    assert net.n_iter_ == last
    assert net.callbacks_["EarlyStopping"].best_epoch_ == (best_epoch or None)
    assert np.array_equal(weights(net.module_), net.callbacks_["Script"].weights[best_epoch - 1])


@pytest.mark.parametrize("scorer", ["accuracy", "neg_log_loss"])
def test_scores_are_maximized(blobs, scorer):
    X, y = blobs
    stopping = EarlyStopping(f"valid_{scorer}", patience=3)
    net = classifier(scoring=scorer, callbacks=[stopping], lr=0.005, max_epochs=20)
    scores = net.fit(X[:200], y[:200], X_val=X[200:], y_val=y[200:]).history_[:, f"valid_{scorer}"]
    assert max(scores) > scores[0]
    assert net.evaluate(X[200:], y[200:])[scorer] == pytest.approx(max(scores))


def test_an_unknown_direction_is_asked_for():
    callbacks = [Metric("spread", lambda a, b: 0.0), EarlyStopping("valid_spread")]
    with pytest.raises(ValueError, match="mode='min' or mode='max'"):
        classifier(callbacks=callbacks).fit(X, y)


@pytest.mark.parametrize("kind", ["stopping", "plateau", "checkpoint"])
def test_a_name_that_will_never_exist_is_refused_before_training(kind, tmp_path):
    callback = {
        "stopping": EarlyStopping("valid_acc"),
        "plateau": LRScheduler("ReduceLROnPlateau", monitor="valid_acc"),
        "checkpoint": Checkpoint(tmp_path, monitor="valid_acc"),
    }[kind]
    net = classifier(scoring="accuracy", callbacks=[callback])
    with pytest.raises(ValueError, match="train_loss, valid_loss, valid_accuracy.*Did you mean"):
        net.fit(X, y)
    assert not hasattr(net, "history_")


def test_beside_user_code_a_missing_name_is_refused_after_one_epoch():
    net = classifier(callbacks=[Script([1] * 8), EarlyStopping("valeu", mode="min")])
    with pytest.raises(ValueError, match="Did you mean 'value'"):
        net.fit(X, y)
    assert net.n_iter_ == 1


@pytest.mark.parametrize(
    "params", [{"patience": 0}, {"min_delta": -1}, {"mode": "lowest"}, {"monitor": None}]
)
def test_bad_parameters(params):
    with pytest.raises(ValueError, match=f"EarlyStopping's {next(iter(params))}"):
        classifier(callbacks=[EarlyStopping(**params)]).fit(X, y)


def test_a_training_value_holds_out_no_rows():
    net = classifier(callbacks=[EarlyStopping("train_loss")]).fit(X, y)
    assert "valid_loss" not in net.history_[-1]


def test_validations_inside_an_epoch_count(blobs):
    X, y = blobs
    wrong = (y + 1) % 3  # the better the fit, the worse this loss
    net = classifier(callbacks=[EarlyStopping(patience=2)], validate_every_steps=3, batch_size=10)
    checks = net.fit(X, y, X_val=X, y_val=wrong).history_[-1, "validations"]
    losses = [check["valid_loss"] for check in checks]
    assert net.n_iter_ == 1 and checks[-1]["step"] < 30
    assert np.argmin(losses) == len(losses) - 3
    assert net.evaluate(X, wrong)["loss"] == pytest.approx(min(losses))


@pytest.mark.parametrize("error", [KeyboardInterrupt, NonFiniteLossError])
def test_an_interrupted_fit_has_the_best_weights(error):
    net = classifier(callbacks=[Script([3, 1, 2], error), EarlyStopping("value", mode="min")])
    with pytest.raises(error):
        net.fit(X, y)
    assert np.array_equal(weights(net.module_), net.callbacks_["Script"].weights[1])


def test_without_restoring_a_warm_start_keeps_count_and_a_stop_renews_patience():
    callbacks = [Script([1] + [2] * 9), EarlyStopping("value", 3, mode="min", restore_best=False)]
    net = classifier(callbacks=callbacks, max_epochs=2, warm_start=True).fit(X, y)
    assert net.set_params(max_epochs=5).fit(X, y).n_iter_ == 4
    assert np.array_equal(weights(net.module_), net.callbacks_["Script"].weights[-1])
    assert net.fit(X, y).n_iter_ == 7


def test_an_old_best_does_not_undo_training_on_new_data(blobs):
    X, y = blobs
    net = classifier(callbacks=[EarlyStopping()], warm_start=True, max_epochs=15).fit(X, y)
    new = (y + 1) % 3
    net.fit(X, new)
    assert min(net.history_[15:, "valid_loss"]) > min(net.history_[:15, "valid_loss"])
    assert net.score(X, new) > 0.9


@pytest.mark.cuda
def test_a_gpu_fit_resumes_on_the_cpu(tmp_path):
    callbacks = [EarlyStopping(), Checkpoint(tmp_path, resume=True)]
    net = classifier(callbacks=callbacks, device="cuda").fit(X, y)
    again = classifier(callbacks=callbacks, device="cpu").fit(X, y)
    assert torch.equal(next(net.module_.parameters()).cpu(), next(again.module_.parameters()))


@pytest.mark.filterwarnings("error::UserWarning", "ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(
    ("scoring", "monitor", "mode", "right"),
    [
        (None, "valid_loss", "max", "auto"),
        ("neg_log_loss", "valid_neg_log_loss", "min", "auto"),
        (make_scorer(zero_one_loss), "valid_score", "auto", "min"),
        ({"mae": make_scorer(mean_absolute_error)}, "valid_mae", "auto", "min"),
        ("accuracy", "valid_accuracy", "min", "auto"),
        (["accuracy", make_scorer(zero_one_loss)], "valid_score", "auto", "min"),
        (make_scorer(accuracy_score, greater_is_better=False), "valid_score", "auto", "min"),
        (None, "train_loss", "max", "auto"),
        (lambda net, X, y: log_loss(y, net.predict_proba(X)), "valid_score", "auto", "min"),
    ],
)
def test_a_backwards_direction_is_refused(scoring, monitor, mode, right, blobs):
    net = classifier(scoring=scoring, callbacks=[EarlyStopping(monitor, mode=mode)])
    with pytest.raises(ValueError, match="take the worst.*Give it mode=.*monitor_direction"):
        net.fit(*blobs)
    assert net.set_params(callbacks__EarlyStopping__mode=right).fit(*blobs).score(*blobs) > 0.9


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_negated_error_passes(blobs):
    scoring = make_scorer(zero_one_loss, greater_is_better=False)
    classifier(scoring=scoring, callbacks=[EarlyStopping("valid_score")]).fit(*blobs)


def test_the_name_from_other_libraries_gets_the_right_hint(blobs):
    with pytest.raises(ValueError, match="Did you mean 'valid_loss'"):
        classifier(callbacks=[EarlyStopping("val_loss")]).fit(*blobs)


def test_a_metric_of_ones_own_in_the_wrong_direction_is_refused(blobs):
    def confidence(y_pred, y):
        return y_pred.softmax(1).gather(1, y[:, None]).mean()

    callbacks = [Metric("sure", confidence), EarlyStopping("valid_sure", mode="min")]
    net = classifier(callbacks=callbacks)
    with pytest.raises(ValueError, match="while valid_loss fell.*mode='max'"):
        net.fit(*blobs)
    net.set_params(callbacks__EarlyStopping__mode="max").fit(*blobs)
    assert net.callbacks_["EarlyStopping"].best_epoch_ == 8


@pytest.mark.parametrize(
    "callback",
    [
        EarlyStopping(),
        EarlyStopping("train_adversarial_loss"),
        LRScheduler("ReduceLROnPlateau", monitor="train_critic_loss"),
    ],
)
def test_a_gan_is_not_steered_by_its_loss(blobs, callback):
    gan = NeuralNetGAN(callbacks=[callback], max_epochs=1, random_state=0)
    with pytest.raises(ValueError, match="monitor 'valid_score'.*gan_monitor"):
        gan.fit(blobs[0])
    remedy = {f"callbacks__{type(callback).__name__}__monitor": "valid_score"}
    assert gan.set_params(scoring=NeuralNetGAN.score, **remedy).fit(blobs[0]).n_iter_ == 1


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.UndefinedMetricWarning")
def test_a_score_that_is_never_a_number_is_an_error_and_no_early_stop(blobs):
    X = blobs[0]
    y = np.c_[X[:, :2] > 1, np.arange(300) == 0].astype(int)  # the last label's one row trains
    net = classifier(scoring="roc_auc", callbacks=[EarlyStopping("valid_roc_auc")])
    with pytest.raises(ValueError, match="was nan at each of its first 5 checks"):
        net.fit(X, y)
    assert net.set_params(callbacks=[EarlyStopping()]).fit(X, y).score(X, y) > 0.8


PRUNED, COMPLETE = optuna.trial.TrialState.PRUNED, optuna.trial.TrialState.COMPLETE
RATES = [0.03, 0.02, 1e-6, 0.05]


def new_study(**settings):
    study = optuna.create_study(pruner=optuna.pruners.MedianPruner(2), **settings)
    for lr in RATES:
        study.enqueue_trial({"lr": lr})
    return study


def net_for(trial, *monitor, **params):
    lr = trial.suggest_float("lr", 1e-6, 1)
    return classifier(lr=lr, max_epochs=4, callbacks=[OptunaPruning(trial, *monitor)], **params)


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize(("direction", "sign"), [("minimize", 1), ("maximize", -1)])
def test_a_median_pruner_stops_a_hopeless_trial(blobs, tmp_path, stored, direction, sign):
    study = new_study(
        storage=f"sqlite:///{tmp_path}/study.db" if stored else None, direction=direction
    )
    nets = []

    def objective(trial):
        nets.append(clone(net_for(trial)))
        return sign * nets[-1].fit(*blobs).history_[-1, "valid_loss"]

    study.optimize(objective, n_trials=4)
    assert [trial.state for trial in study.trials] == [COMPLETE, COMPLETE, PRUNED, COMPLETE]
    assert [net.n_iter_ for net in nets] == [4, 4, 1, 4]
    for trial, net in zip(study.trials, nets, strict=True):
        expected = {row["epoch"]: sign * row["valid_loss"] for row in net.history_}
        assert trial.intermediate_values == pytest.approx(expected)


@pytest.mark.filterwarnings("error:The reported value is ignored")
def test_in_cross_validation_the_first_fold_decides(blobs):
    def objective(trial):
        net = net_for(trial, "valid_accuracy", scoring="accuracy")
        return cross_val_score(net, *blobs, cv=2, error_score="raise").mean()

    study = new_study(direction="maximize")
    study.optimize(objective, n_trials=3)
    assert [trial.state for trial in study.trials[:3]] == [COMPLETE, COMPLETE, PRUNED]
    assert list(study.trials[0].intermediate_values) == [1, 2, 3, 4]


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.FitFailedWarning")
def test_a_pruning_that_scikit_learn_catches_is_warned_of(blobs):
    with pytest.warns(UserWarning, match="error_score='raise'"):
        cross_val_score(net_for(always_pruned()[1]), *blobs, cv=2)


def always_pruned():
    study = optuna.create_study(pruner=optuna.pruners.ThresholdPruner(upper=0.0))
    return study, study.ask()


def test_validations_inside_an_epoch_report_by_step(blobs):
    study, trial = always_pruned()
    with pytest.raises(optuna.TrialPruned, match="valid_loss is"):
        net_for(trial, validate_every_steps=3, batch_size=8).fit(*blobs)
    assert list(study.trials[0].intermediate_values) == [3]


def test_a_loop_of_partial_fits_is_pruned(blobs):
    net = net_for(always_pruned()[1]).partial_fit(*blobs)
    with pytest.raises(optuna.TrialPruned):
        net.partial_fit(*blobs)


def test_the_pruned_epoch_is_saved_and_another_trial_resumes_it(blobs, tmp_path):
    def fit(trial):
        callbacks = [OptunaPruning(trial), Checkpoint(tmp_path, resume=True)]
        return classifier(callbacks=callbacks).fit(*blobs)

    with pytest.raises(optuna.TrialPruned):
        fit(always_pruned()[1])
    net = fit(optuna.trial.FixedTrial({}))
    assert net.callbacks_["Checkpoint"].resumed_from_.name == "epoch-000001.pt"


def test_copies_share_the_trial_and_pickles_leave_it_out(blobs, path):
    study = new_study()
    net = net_for(trial := study.ask()).fit(*blobs)
    study.tell(trial, 0.0)
    assert copy.deepcopy(net).callbacks_["OptunaPruning"].trial is trial
    assert b"optuna" not in pickle.dumps(net)
    net.save(path)
    assert net_for(study.best_trial).load(path).partial_fit(*blobs).n_iter_ == 5
    assert clone(net).fit(*blobs).n_iter_ == 4
    with pytest.warns(UserWarning, match="has no trial"):
        pickle.loads(pickle.dumps(net)).partial_fit(*blobs)
    with pytest.warns(UserWarning, match="goes on without it") as caught:  # the trial is over
        net.set_params(warm_start=True).fit(*blobs)
    assert (net.n_iter_, len(caught)) == (8, 1)


def test_pruning_refuses(blobs):
    several = optuna.create_study(directions=["minimize"] * 2)
    for callback, message in [
        (OptunaPruning(several), "trial first"),
        (OptunaPruning(several.ask()), "several objectives"),
        (OptunaPruning(new_study().ask(), "valid_los"), "Did you mean 'valid_loss'"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            classifier(callbacks=[callback]).fit(*blobs)
