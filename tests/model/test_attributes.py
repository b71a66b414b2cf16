"""What a module holds outside its state_dict comes back, or the user is told."""

import argparse
import collections
import copy
import dataclasses
import enum
import logging
import pickle
import random
import time
import types
import warnings

import numpy as np
import pytest
import torch
from sklearn.base import clone
from sklearn.preprocessing import StandardScaler
from torch import nn
from torch.nn import functional as F

import netwrap
from netwrap.callbacks import Checkpoint, EarlyStopping
from tests.support import classifier

pytestmark = [
    pytest.mark.filterwarnings("error::UserWarning"),
    pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning"),
]


def unseeded(*shape):
    return torch.tensor(np.random.default_rng().normal(size=shape), dtype=torch.float32)


class Base(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.head, self.dropout = nn.Linear(5, 3), dropout
        self.setup()

    def setup(self):
        pass

    def forward(self, x):
        return self.head(F.dropout(self.features(x), self.dropout, self.training))


class Projection(Base):
    def setup(self):
        self.W = unseeded(5, 5)

    def features(self, x):
        return x @ self.W


class Nested(Base):
    def setup(self):
        self.parts = {"p": self.dropout, "f": torch.tanh, 1: [(unseeded(5), unseeded(5).numpy())]}

    def features(self, x):
        ((scale, shift),) = self.parts[1]
        return self.parts["f"](x * scale + torch.from_numpy(shift))


class NonPersistent(Base):
    def setup(self):
        self.inner = nn.Identity()
        self.inner.register_buffer("W", unseeded(5, 5), persistent=False)

    def features(self, x):
        return x @ self.inner.W


class Unregistered(Base):
    def setup(self):
        self.layers = [nn.Linear(5, 5).requires_grad_(False)]
        self.layers[0].weight.data = unseeded(5, 5)

    def features(self, x):
        return self.layers[0](x)


class Counter(Base):
    def setup(self):
        self.steps, self.phase, self.seen = 0, "warm", collections.deque(maxlen=3)

    def features(self, x):
        if self.training:
            self.steps += 1
            self.phase = "warm" if self.steps < 4 else "hot"
            self.seen.append(x.mean().item())
        return x * (1 + self.steps / 10) + (self.phase == "hot") + sum(self.seen)


class SetInForward(Base):
    def features(self, x):
        if self.training:
            self.means = [*getattr(self, "means", []), x.mean(0)]
        return x - sum(getattr(self, "means", []))


class LateBuffers(Base):
    def setup(self):
        self.register_buffer("bank", torch.zeros(0, 5))
        self.register_buffer("last", None)

    def features(self, x):
        if self.training:
            self.bank, self.last = torch.cat([self.bank, x[:1]]), x[1]
            self.register_buffer("spread", x.std(0), persistent=False)
        shift = 0 if self.last is None else self.last + self.spread
        return x + self.bank.sum(0) / 10 + shift


class Views(Base):
    def setup(self):
        self.rnn, self.norm = nn.GRU(5, 5), nn.LazyBatchNorm1d()
        self.tied, self.both = self.head.weight.detach()[0], [self.head, self.head.bias]

    def features(self, x):
        return self.norm(self.rnn(x[None])[0][0]) + self.tied + self.both[1].sum()


class Closures(Base):
    def setup(self):
        self.norm = nn.BatchNorm1d(5)
        self.steps = [lambda x: self.norm(x)]

    def features(self, x):
        return self.steps[0](x)


STATEFUL = [Counter, SetInForward, LateBuffers, Views]
RANDOM = [Projection, Nested, NonPersistent, Unregistered]


@pytest.mark.parametrize("as_instance", [False, True])
@pytest.mark.parametrize("module", RANDOM + STATEFUL)
@pytest.mark.cpu
def test_a_loaded_net_predicts_and_trains_as_the_saved_one(blobs, path, module, as_instance):
    net, loaded = (classifier(module() if as_instance else module, max_epochs=2) for _ in "ab")
    net.fit(*blobs).save(path)
    loaded.load(path)
    for _ in range(2):
        assert np.array_equal(loaded.predict_proba(blobs[0]), net.predict_proba(blobs[0]))
        net.partial_fit(*blobs), loaded.partial_fit(*blobs)


@pytest.mark.parametrize("module", RANDOM + STATEFUL)
@pytest.mark.cpu
def test_a_resumed_fit_equals_one_that_went_on(blobs, tmp_path, module):
    net = classifier(module, callbacks=[Checkpoint(tmp_path, resume=True)], max_epochs=2)
    resumed = clone(net.fit(*blobs)).set_params(max_epochs=3).fit(*blobs)
    assert resumed.callbacks_["Checkpoint"].resumed_from_.name == "epoch-000002.pt"
    net.set_params(callbacks=None).partial_fit(*blobs)
    assert np.array_equal(resumed.predict_proba(blobs[0]), net.predict_proba(blobs[0]))


@pytest.mark.parametrize("module", [*STATEFUL, Closures])
@pytest.mark.cpu
def test_checkpoints_change_nothing(blobs, tmp_path, module):
    net = classifier(module, module__dropout=0.3, max_epochs=3)
    saving = clone(net).set_params(callbacks=[Checkpoint(tmp_path)]).fit(*blobs)
    assert np.array_equal(saving.predict_proba(blobs[0]), net.fit(*blobs).predict_proba(blobs[0]))


@pytest.mark.parametrize("module", STATEFUL)
@pytest.mark.cpu
def test_early_stopping_returns_the_whole_best_model(blobs, module):
    X, y = blobs
    net = classifier(module, callbacks=[EarlyStopping(patience=2)])
    net.fit(X, y, X_val=X, y_val=(y + 1) % 3)
    stopping = net.callbacks_["EarlyStopping"]
    assert stopping.best_epoch_ < net.n_iter_
    assert net.evaluate(X, (y + 1) % 3)["loss"] == pytest.approx(stopping.best_score_)


@pytest.mark.parametrize("module", [Counter, Nested, Projection])
@pytest.mark.cpu
def test_a_setting_given_otherwise_takes_over_and_the_state_comes_back(blobs, path, module):
    net = classifier(module, module__dropout=0.1, max_epochs=2).fit(*blobs)
    pickle.loads(pickle.dumps(net)).save(path)
    loaded = classifier(module, module__dropout=0.4).load(path)
    assert loaded.module_.dropout == getattr(loaded.module_, "parts", {"p": 0.4})["p"] == 0.4
    assert np.array_equal(loaded.predict_proba(blobs[0]), net.predict_proba(blobs[0]))


@pytest.mark.cpu
def test_arrays_that_follow_from_a_setting_take_over_and_the_others_come_back(blobs, path):
    class Masked(Base):
        def __init__(self, mask, heat=1.0):
            super().__init__()
            self.mask, self.heat = torch.as_tensor(mask / mask.max()).float(), [torch.tensor(heat)]
            self.W, self.mean = torch.randn(int(5 * heat), 5)[-5:], torch.zeros(5)

        def features(self, x):
            self.mean += self.training * x.mean(0) / 10
            return (x - self.mean) @ self.W * self.mask / self.heat[0]

    net = classifier(Masked, module__mask=np.ones(5), max_epochs=1).fit(*blobs)
    net.save(path)
    loaded = classifier(Masked, module__mask=np.arange(5), module__heat=2.0).load(path).module_
    assert loaded.mask.tolist() == [0, 0.25, 0.5, 0.75, 1] and loaded.heat == [2]
    assert loaded.W.equal(net.module_.W) and loaded.mean.equal(net.module_.mean)


@pytest.mark.cpu
def test_a_criterion_that_is_no_module_keeps_its_state(blobs, path):
    class Annealed:
        def __init__(self):
            self.calls, self.offset = 0, unseeded(3)

        def __call__(self, output, target):
            self.calls += 1
            return F.cross_entropy(output + self.offset, target) / self.calls

    net = classifier(criterion=Annealed, max_epochs=2).fit(*blobs)
    net.save(path)
    loaded = clone(net).load(path).criterion_
    assert loaded.calls == net.criterion_.calls and loaded.offset.equal(net.criterion_.offset)


class Noisy(Base):
    def setup(self):
        self.torchs = torch.Generator().manual_seed(0)
        self.others = [np.random.default_rng(0), np.random.RandomState(0), random.Random(0)]
        self.prior = torch.distributions.Normal(0.0, 1.0)

    def features(self, x):
        if not self.training:
            return x
        return x + torch.randn(5, generator=self.torchs) + sum(g.random() for g in self.others)


class RunningMean:
    def __init__(self):
        self.total, self.count = torch.zeros(5), 0

    def __call__(self, x, updates):
        if updates:
            self.total, self.count = self.total + x.mean(0), self.count + 1
        return x - self.total / max(self.count, 1)


class Phase(enum.Enum):
    WARM, HOT = 1, 2


class Centered(Base):
    def setup(self):
        self.steps, self.phase = {"center": [RunningMean()]}, Phase.WARM

    def features(self, x):
        self.phase = Phase.HOT if self.training else self.phase
        return self.steps["center"][0](x, self.training) * self.phase.value


class Scaling(Base):
    def setup(self):
        self.scaler = StandardScaler().fit(np.eye(5))

    def features(self, x):
        if self.training:
            self.scaler.partial_fit(x.numpy())
        return torch.from_numpy(self.scaler.transform(x.numpy()))


class ByChance(Base):
    def setup(self):
        self.order = np.random.default_rng().permutation(5).tolist()
        self.shift = types.SimpleNamespace(by=np.random.default_rng().random())
        self.built_at = time.time()

    def features(self, x):
        return x[:, self.order] + self.shift.by


@pytest.mark.parametrize("module", [Noisy, Centered, Scaling, ByChance])
@pytest.mark.cpu
def test_state_in_plain_objects_comes_back(blobs, tmp_path, path, module):
    net = classifier(module, callbacks=[Checkpoint(tmp_path, resume=True)], max_epochs=2)
    net.fit(*blobs).save(path)
    loaded = netwrap.load(path, module=module, callbacks=None).partial_fit(*blobs)
    resumed = clone(net).set_params(max_epochs=3).fit(*blobs)
    assert resumed.callbacks_["Checkpoint"].resumed_from_.name == "epoch-000002.pt"
    expected = net.set_params(callbacks=None).partial_fit(*blobs).predict_proba(blobs[0])
    assert np.array_equal(loaded.predict_proba(blobs[0]), expected)
    assert np.array_equal(resumed.predict_proba(blobs[0]), expected)


class Late(Base):
    """Makes its object in the first step, so that a new module has none to fill."""

    def setup(self):
        self.center = None

    def features(self, x):
        if self.training and self.center is None:
            self.center = RunningMean()
        return self.center(x, self.training) if self.center else x


class KeptLate(Late):
    def get_extra_state(self):
        return vars(self.center) if self.center else None

    def set_extra_state(self, state):
        if state:
            self.center = RunningMean()
            vars(self.center).update(state)


class Slotted(Base):
    @dataclasses.dataclass(slots=True)
    class Count:
        steps: int = 0

    def setup(self):
        self.center = self.Count()

    def features(self, x):
        self.center.steps += self.training
        return x - self.center.steps


@pytest.mark.parametrize("module", [Late, Slotted])
@pytest.mark.cpu
def test_state_that_no_file_can_hold_is_refused_before_it_is_lost(blobs, path, module):
    net = classifier(module, max_epochs=1).fit(*blobs)
    message = r"state of module\.center.*get_extra_state.*unsaved_state"
    with pytest.raises(ValueError, match=message):
        net.save(path)
    assert not path.exists()
    with pytest.raises(ValueError, match=message):
        clone(net).set_params(callbacks=[Checkpoint(path.parent)]).fit(*blobs)
    expected = net.predict_proba(blobs[0])
    assert np.array_equal(pickle.loads(pickle.dumps(net)).predict_proba(blobs[0]), expected)
    net.set_params(skip_checks=["unsaved_state"]).save(path)
    assert not np.allclose(netwrap.load(path, module=module).predict_proba(blobs[0]), expected)


@pytest.mark.cpu
def test_extra_state_is_a_remedy(blobs, path):
    net = classifier(KeptLate, max_epochs=1).fit(*blobs)
    net.save(path)
    loaded = netwrap.load(path, module=KeptLate)
    assert np.array_equal(loaded.predict_proba(blobs[0]), net.predict_proba(blobs[0]))


def test_settings_are_neither_stored_nor_refused(blobs, tmp_path, path):
    from tokenizers import Tokenizer, models
    from transformers import BertConfig

    builds = []

    class Configured(Base):
        def setup(self):
            builds.append(None)
            self.config, self.log = BertConfig(), logging.getLogger("model")
            self.tokenizer = Tokenizer(models.WordLevel({"a": 0}, unk_token="a"))
            self.args = argparse.Namespace(gain=2.0, table=np.ones(10**5), log=self.log)

        def features(self, x):
            self.config.problem_type = "regression"  # as transformers' own models note it
            self.tokenizer.enable_truncation(len(x))
            self.log.debug("a step")
            return x * self.args.gain

    net = classifier(Configured, max_epochs=1).fit(*blobs)
    net.save(path)
    builds.clear()
    net.partial_fit(*blobs).save(path)
    assert not builds and path.stat().st_size < 50_000
    loaded = netwrap.load(path, module=Configured)
    assert np.array_equal(loaded.predict_proba(blobs[0]), net.predict_proba(blobs[0]))


@pytest.mark.parametrize("wrap", [list, lambda order: types.SimpleNamespace(columns=order)])
def test_an_instance_that_is_built_otherwise_is_refused(blobs, path, wrap):
    class Shuffled(Base):
        def __init__(self, order):
            super().__init__()
            self.order = wrap(order)

        def features(self, x):
            return x[:, getattr(self.order, "columns", self.order)]

    net = classifier(Shuffled([4, 3, 2, 1, 0]), max_epochs=1).fit(*blobs)
    net.save(path)
    with pytest.raises(ValueError, match=r"other values of module\.order.*as it was built"):
        classifier(Shuffled([0, 1, 2, 3, 4])).load(path)
    loaded = classifier(Shuffled([4, 3, 2, 1, 0])).load(path)
    assert np.array_equal(loaded.predict_proba(blobs[0]), net.predict_proba(blobs[0]))


def of_torch(p):
    with warnings.catch_warnings(action="ignore"):
        layers = nn.utils.weight_norm(nn.Linear(5, 4)), torch.jit.script(nn.Linear(4, 3))
    return nn.Sequential(nn.Dropout(p), *layers)


def test_torch_s_own_layers_load_without_a_warning(blobs, path):
    net = classifier(of_torch(0.1), max_epochs=1).fit(*blobs)
    net.save(path)
    loaded = classifier(of_torch(0.5)).load(path)
    assert np.array_equal(loaded.predict_proba(blobs[0]), net.predict_proba(blobs[0]))
    assert loaded.module_[0].p == 0.5


@pytest.mark.parametrize("lengths", [(1000, 1000), (1000, 1200), (3, 1000), (1000, 3)])
@pytest.mark.parametrize("kind", [list, tuple, set, lambda keys: dict.fromkeys(keys, 0.1)])
@pytest.mark.cpu
def test_a_long_vocabulary_is_stored_as_one_text_and_comes_back(blobs, tmp_path, kind, lengths):
    first, last = (kind([7, None, *map(str, range(n))]) for n in lengths)

    class Words(nn.Linear):
        def __init__(self):
            super().__init__(5, 3)
            self.words = copy.copy(first)

    net = classifier(Words).initialize(*blobs)
    net.module_.words = last
    net.save(tmp_path / "net.pt")
    assert classifier(Words).load(tmp_path / "net.pt").module_.words == last
    stored = torch.load(tmp_path / "net.pt")["attributes"]["module"]["tree"][1]["words"][1]
    assert isinstance(stored, str) == (lengths[1] > 3)
