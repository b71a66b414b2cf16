import copy
import pickle

import optuna
import pytest
from sklearn import clone
from sklearn.model_selection import cross_val_score

from netwrap.callbacks import Checkpoint, OptunaPruning
from tests.support import classifier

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
