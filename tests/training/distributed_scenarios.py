"""Fits for test_distributed.py. Run as a module, this file is a worker that runs them all."""

import operator
import os
import pickle
import sys
import traceback
from collections import OrderedDict
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import scipy.sparse as sp
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, TensorDataset

import netwrap
from netwrap import NeuralNet, NeuralNetClassifier, NeuralNetRegressor, callbacks
from netwrap._capture import compiler
from netwrap._utils.accumulators import Accumulator

RANK = int(os.environ.get("RANK", 0))
N_ROWS = 97  # divides by neither 2 nor 3, and leaves one row after batches of 32

rng = np.random.default_rng(0)
X = rng.normal(size=(N_ROWS, 5)).astype(np.float32)
LABELS = (X[:, :3] + 0.5 * rng.normal(size=(N_ROWS, 3))).argmax(1)
NUMBERS = X[:, 0] - 2 * X[:, 1]
WEIGHTS = rng.uniform(0.1, 3, N_ROWS)
TOKENS = rng.integers(1, 11, size=(N_ROWS, 6))
HELD_OUT = {"X_val": X[:35], "y_val": LABELS[:35]}
SETTINGS = {"max_epochs": 3, "batch_size": 32, "lr": 0.01, "random_state": 0, "device": "cpu"}

SAME_AS_ALONE = {}  # name: function of a builder, which returns a fitted net
OBSERVATIONS = {}  # name: function of a builder and a folder, which returns anything


def same_as_alone(function):
    SAME_AS_ALONE[function.__name__] = function
    return function


def observation(function):
    OBSERVATIONS[function.__name__] = function
    return function


def build(distributed, kind=NeuralNetClassifier, **params):
    small = {} if "module" in params else {"module__hidden": (8,)}
    return kind(**SETTINGS | small | params, distributed=distributed)


def outcome(net):
    parts = {"module": net.module_, "critic": getattr(net, "critic_", None)}
    weights = {name: part.state_dict() for name, part in parts.items() if part is not None}
    return weights, [{k: v for k, v in row.items() if k != "dur"} for row in net.history_]


def error_of(function):
    try:
        function()
    except (ValueError, netwrap.NonFiniteLossError) as error:
        return str(error)


class Stream(IterableDataset):
    def __iter__(self):
        return zip(X, LABELS, WEIGHTS, strict=True)


class Branching(nn.Module):
    """One layer is never used, and one only by some workers in some steps."""

    def __init__(self):
        super().__init__()
        self.always, self.rarely, self.never = (nn.Linear(5, 3) for _ in range(3))

    def forward(self, x):
        rare = x[:, :1] > 1.8
        return self.always(x) + rare * self.rarely(x) if rare.any() else self.always(x)


class LastState(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.GRU(1, 3)

    def forward(self, packed):
        return self.rnn(packed)[1][0]


def tagger(sparse=False):
    return nn.Sequential(nn.Embedding(11, 4, sparse=sparse), nn.Linear(4, 11))


def normalizing():
    return nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 3))


@same_as_alone
def weighted_rows(net):
    return net().fit(X, LABELS, WEIGHTS)


@same_as_alone
def sgd_with_two_rows_left(net):
    """Unlike Adam, SGD shows a gradient of the wrong scale."""
    fitted = net(optimizer=torch.optim.SGD, lr=0.3, batch_size=19, shuffle=False)
    return fitted.fit(X, LABELS, WEIGHTS)


@same_as_alone
def scores_and_class_weights(net):
    scoring = ["accuracy", "neg_log_loss", "roc_auc_ovr"]
    fitted = net(scoring=scoring, class_weight="balanced", predict_batch_size=9)
    return fitted.fit(X, LABELS, WEIGHTS)


@same_as_alone
def accumulation_and_clipping(net):
    options = {"accumulate_batches": 3, "clip_grad_norm": 0.4, "batch_size": 16}
    return net(optimizer=torch.optim.SGD, lr=0.3, **options).fit(X, LABELS, WEIGHTS)


@same_as_alone
def summed_loss(net):
    options = {"criterion": nn.MSELoss(reduction="sum"), "optimizer": torch.optim.SGD, "lr": 1e-3}
    return net(NeuralNetRegressor, valid_split=0.2, **options).fit(X, NUMBERS, WEIGHTS)


@same_as_alone
def ignored_tokens(net):
    targets = np.where(TOKENS > 6, -100, TOKENS[:, ::-1])
    options = {"optimizer": torch.optim.SGD, "lr": 0.3, "valid_split": 0.2}
    return net(NeuralNet, module=tagger, **options).fit(TOKENS, targets)


@same_as_alone
def sparse_gradients(net):
    options = {"module__sparse": True, "optimizer": torch.optim.SGD, "lr": 0.3}
    return net(NeuralNet, module=tagger, **options).fit(TOKENS, TOKENS)


@same_as_alone
def line_search(net):
    options = {"optimizer__line_search_fn": "strong_wolfe", "optimizer__max_iter": 3, "lr": 1}
    fitted = net(optimizer=torch.optim.LBFGS, batch_size=None, precision="64", **options)
    return fitted.fit(X, LABELS, WEIGHTS)


@same_as_alone
def unused_parameters(net):
    options = {"optimizer__weight_decay": 0.1, "batch_size": 8, "accumulate_batches": 2}
    return net(module=Branching, **options).fit(X, LABELS)


@same_as_alone
def sparse_matrix(net):
    return net().fit(sp.csr_array(X * (X > 0)), LABELS)


@same_as_alone
def dataset(net):
    data = TensorDataset(torch.tensor(X), torch.tensor(LABELS))
    return net(scoring="accuracy", predict_batch_size=9).fit(data)


@same_as_alone
def stream(net):
    return net(scoring="accuracy").fit(Stream(), X_val=Stream())


@same_as_alone
def shuffling_loader(net):
    data = TensorDataset(torch.tensor(X), torch.tensor(LABELS))
    return net(batch_size=24).fit(DataLoader(data, batch_size=24, shuffle=True))


@same_as_alone
def packed_sequences(net):
    rows = [row[: 1 + i % 5, None] for i, row in enumerate(X)]
    return net(module=LastState, loader__collate_fn=netwrap.pack_sequences).fit(rows, LABELS)


@same_as_alone
def continued(net):
    return net(warm_start=True).fit(X, LABELS).fit(X, LABELS).partial_fit(X[:50], LABELS[:50])


class StopOnLastWorker(callbacks.Callback):
    def on_step_end(self, ctx, optimizer_name):
        if ctx.step == 6 and int(os.environ.get("WORLD_SIZE", 1)) == RANK + 1:
            ctx.stop()


@same_as_alone
def stopped_by_one_worker(net):
    return net(callbacks=[StopOnLastWorker()], validate_every_steps=2).fit(X, LABELS, **HELD_OUT)


@same_as_alone
def early_stopping(net):
    stopping = callbacks.EarlyStopping(patience=2)
    fitted = net(callbacks=[stopping], lr=0.1, max_epochs=30).fit(X, LABELS)
    assert fitted.n_iter_ < 30
    return fitted


@same_as_alone
def thawing_and_schedule(net):
    schedule = callbacks.LRScheduler(torch.optim.lr_scheduler.OneCycleLR, "step", max_lr=0.05)
    return net(callbacks=[callbacks.Freeze(["0.*"], until_epoch=2), schedule]).fit(X, LABELS)


@same_as_alone
def averaged_weights(net):
    return net(callbacks=[callbacks.WeightAveraging()], valid_split=0.2).fit(X, LABELS)


def hit_rate(y_pred, y):
    return (y_pred.argmax(1) == y).float().mean()


@same_as_alone
def own_metrics(net):
    metrics = [callbacks.Metric("hits", hit_rate, on=phase) for phase in ("train", "valid")]
    return net(callbacks=[*metrics, callbacks.BatchHistory()], predict_batch_size=17).fit(
        X, LABELS, **HELD_OUT
    )


class PenaltyAtRealRows:
    """A distance whose gradient penalty, unlike Wasserstein's, draws no random numbers."""

    def critic_loss(self, critic, real, fake):
        real = real.detach().requires_grad_()
        (slope,) = torch.autograd.grad(critic(real).sum(), real, create_graph=True)
        return critic(fake).mean() - critic(real).mean() + slope.square().sum(1).mean()

    def generator_loss(self, critic, real, fake):
        return -critic(fake).mean()


def against_a_critic(net, **params):
    critic = partial(netwrap.MLP, 2, 1, hidden=(8,))
    return net(NeuralNet, critic=critic, optimizer=torch.optim.SGD, lr=0.1, **params)


@same_as_alone
def critic(net):
    options = {"distance": netwrap.distances.JensenShannon, "critic_steps": 2, "valid_split": 0.2}
    return against_a_critic(net, **options).fit(X, X[:, :2], WEIGHTS)


@same_as_alone
def critic_with_penalty_and_accumulation(net):
    options = {"distance": PenaltyAtRealRows, "accumulate_batches": 2}
    return against_a_critic(net, **options).fit(X, X[:, :2])


class Ledger(callbacks.Callback):
    """Notes the rows that count, and adds up their first column over all workers."""

    def on_epoch_begin(self, ctx):
        self.seen, self.total = [], Accumulator(operator.add)

    def on_batch_end(self, ctx, batch, output):
        self.seen += batch.X[: batch.n_rows, 0].tolist()
        self.total.update(batch.X[:, 0].sum(), batch.n_rows)

    def on_epoch_end(self, ctx):
        self.result = self.total.compute()


@observation
def ledger(net, folder):
    book = net(callbacks=[Ledger()]).fit(X, LABELS).callbacks_["Ledger"]
    return book.seen, book.result


class GradientLog(callbacks.Callback):
    def on_train_begin(self, ctx):
        self.gradients = []

    def on_batch_end(self, ctx, batch, output):
        self.gradients.append(ctx.modules["module"][-1].bias.grad.tolist())

    def state_dict(self):
        return {}  # so that a resumed fit logs only its own steps


@observation
def gradients(net, folder):
    fitted = net(callbacks=[GradientLog()], accumulate_batches=2, max_epochs=1).fit(X, LABELS)
    return fitted.callbacks_["GradientLog"].gradients


@observation
def predictions(net, folder):
    fitted = weighted_rows(net)
    copy = pickle.loads(pickle.dumps(fitted))
    alone = fitted.score(X, LABELS) if RANK == 0 else None  # must not wait for the others
    return copy.predict_proba(X), type(fitted.module_), alone


@observation
def unseeded(net, folder):
    torch.manual_seed(RANK)
    chosen = [callbacks.WeightAveraging()]
    return outcome(net(module=normalizing(), random_state=None, callbacks=chosen).fit(X, LABELS))


@observation
def gan(net, folder):
    fitted = net(netwrap.NeuralNetGAN, latent_dim=4).fit(X)
    return outcome(fitted)


@observation
def recipes(net, folder):
    chosen = [callbacks.Mixup(0.4), callbacks.PseudoLabel(X[:41] + 0.1, 0.4)]
    return outcome(net(callbacks=chosen).fit(X, LABELS))


@observation
def writing(net, folder):
    logger = callbacks.TensorBoard(folder / "logs")
    net(verbose=1, callbacks=[logger]).fit(X, LABELS).save(folder / f"saved-by-{RANK}.pt")


@observation
def resumed(net, folder, epochs=4):
    chosen = [callbacks.Checkpoint(folder / "checkpoints", resume=True), GradientLog()]
    fitted = net(callbacks=chosen, max_epochs=epochs).fit(X, LABELS, WEIGHTS)
    return outcome(fitted), len(fitted.callbacks_["GradientLog"].gradients)


class Poison(callbacks.Callback):
    def on_forward_end(self, ctx, batch, y_pred):
        if RANK == 1:
            y_pred.mul_(torch.nan)


@observation
def refusals(net, folder):
    order = np.random.default_rng(RANK).permutation(N_ROWS)
    data = TensorDataset(torch.tensor(X), torch.tensor(LABELS))
    fits = {
        "other order": lambda: net().fit(X[order], LABELS[order]),
        "other count": lambda: net().fit(X[RANK:], LABELS[RANK:]),
        "other X_val": lambda: net().fit(X, LABELS, X_val=X[order], y_val=LABELS),
        "other shapes": lambda: net(module__hidden=(8 + RANK,)).fit(X, LABELS),
        "other epochs": lambda: net(max_epochs=2 + RANK).fit(X, LABELS),
        "own sharding": lambda: net().fit(DataLoader(data, 32, sampler=DistributedSampler(data))),
        "one NaN loss": lambda: net(callbacks=[Poison()]).fit(X, LABELS),
    }
    return {name: error_of(fit) for name, fit in fits.items()}


SENTENCES = [row[: 1 + row[0] % 6].tolist() for row in TOKENS]


class Tagging(nn.Module):
    """Given labels, it returns the loss of a causal language model."""

    def __init__(self, out_features=11):
        super().__init__()
        self.embedding, self.head = nn.Embedding(11, 4), nn.Linear(4, out_features)

    def forward(self, tokens, labels=None):
        logits = self.head(self.embedding(tokens))
        if labels is None:
            return logits
        shifted = nn.functional.pad(labels, (0, 1), value=-100)[:, 1:]
        return {"loss": nn.functional.cross_entropy(logits.mT, shifted), "logits": logits}


class TwoHeads(nn.Linear):
    def forward(self, X):
        return dict(zip(("kind", "price"), super().forward(X).split([3, 1], 1), strict=True))


class Boxes(nn.Linear):
    def forward(self, images, targets):
        pairs = zip(images, targets, strict=True)
        errors = [
            (nn.Linear.forward(self, x.mean(0)) - y["boxes"]).square().mean() for x, y in pairs
        ]
        return {"loss_box": torch.stack(errors).mean()}


@same_as_alone
def labels_per_token(net):
    params = {"loader__collate_fn": netwrap.pad_sequences, "scoring": ["f1_macro", "neg_log_loss"]}
    tags = [[token % 3 for token in row] for row in SENTENCES]
    module = lambda: nn.Sequential(nn.Embedding(11, 4), nn.Linear(4, 3))  # noqa: E731
    return net(module=module, **params).fit(SENTENCES, tags, WEIGHTS)


@same_as_alone
def the_modules_loss(net):
    params = {"loader__collate_fn": netwrap.pad_sequences, "module__out_features": 11}
    net = net(NeuralNet, module=Tagging, criterion="module", valid_split=0.3, **params)
    return net.fit(SENTENCES, SENTENCES)


@same_as_alone
def a_criterion_per_head(net):
    criteria = {"kind": nn.CrossEntropyLoss, "price": nn.MSELoss}
    net = net(
        NeuralNet,
        module=TwoHeads,
        module__in_features=5,
        module__out_features=4,
        criterion=criteria,
    )
    return net.fit(X, {"kind": LABELS, "price": NUMBERS}, WEIGHTS)


@same_as_alone
def a_dict_per_row(net):
    images = [np.tile(row, (len(x), 1)) for row, x in zip(X, SENTENCES, strict=True)]
    net = net(
        NeuralNet,
        module=partial(Boxes, in_features=5, out_features=2),
        criterion="module",
        valid_split=0.3,
    )
    return net.fit(images, [{"boxes": x[:, :2]} for x in images])


def compiled(fit):
    """Return the outcome under compile=True, and the steps that a graph took in place of Python."""
    runs = []

    def replay(function, *_):  # Inductor would take many seconds for each
        return lambda tensors: runs.append(1) or function(tensors)

    with mock.patch.multiple(compiler, compile_function=replay, _programs=OrderedDict()):
        return outcome(fit(partial(build, True, compile=True))), len(runs)


def work(folder):
    net, results = partial(build, True), {}
    jobs = {name: lambda fit=fit: outcome(fit(net)) for name, fit in SAME_AS_ALONE.items()}
    jobs |= {name: partial(observe, net, folder) for name, observe in OBSERVATIONS.items()}
    jobs |= {f"compiled {name}": partial(compiled, fit) for name, fit in SAME_AS_ALONE.items()}
    for name, job in jobs.items():
        try:
            results[name] = job()
        except Exception:  # fails that scenario's test, and not all the others
            results[name] = RuntimeError(traceback.format_exc())
    (folder / f"{RANK}.pickle").write_bytes(pickle.dumps(results))


if __name__ == "__main__":
    work(Path(sys.argv[1]))
