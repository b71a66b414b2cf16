"""Batches by group, samplers that follow the rows, and items with an index."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.model_selection import GroupKFold, cross_val_score
from skorch.helper import SliceDict
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, Subset, TensorDataset, WeightedRandomSampler

import netwrap
from netwrap import NeuralNet, NeuralNetRegressor
from netwrap.callbacks import Augment, LRScheduler, PseudoLabel
from tests.support import Spy, classifier, seen, weights

RNG = np.random.default_rng(0)
QUERIES = RNG.permutation(np.arange(30).repeat(8))
DOCUMENTS = RNG.normal(size=(240, 3)).astype("f4")
RELEVANCE = DOCUMENTS[:, 0] + QUERIES.astype("f4")  # only the order within a query can be learned


def pairwise(scores, y, groups):
    is_better = (y[:, None] > y) & (groups[:, None] == groups)
    return (nn.functional.softplus(scores - scores[:, None]) * is_better).sum() / is_better.sum()


def ranker(**params):
    defaults = {"criterion": pairwise, "batch_groups": True, "batch_size": 32, "random_state": 0}
    torch.manual_seed(0)
    return NeuralNet(nn.Linear(3, 1), **defaults | {"lr": 0.05, "max_epochs": 3} | params)


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from("abcdefg"), min_size=2, max_size=40), st.integers(1, 20))
def test_each_group_is_whole_in_one_batch(groups, batch_size):
    X = np.arange(len(groups), dtype="f4")[:, None]
    callbacks = [Spy(), LRScheduler("OneCycleLR", step_every="step")]  # which counts the steps
    net = NeuralNet(nn.Linear(1, 1), batch_groups=True, batch_size=batch_size, max_epochs=3)
    net.set_params(callbacks=callbacks).fit(X, X, groups=groups)
    codes = np.unique(groups, return_inverse=True)[1]
    rows = [batch.X[:, 0].long().cpu().numpy() for batch in seen(net)]
    assert sorted(np.concatenate(rows)) == sorted([*range(len(groups))] * 3)
    for batch, taken in zip(seen(net), rows, strict=True):
        np.testing.assert_array_equal(batch.groups.cpu(), codes[taken])
        assert np.isin(codes, codes[taken]).sum() == len(taken)


@pytest.mark.cpu
def test_a_ranking_loss_matches_a_plain_loop():
    net = ranker(shuffle=False, max_epochs=20).fit(DOCUMENTS, RELEVANCE, groups=QUERIES)
    assert net.plan_["how"] == "replayed"
    module = ranker().module
    optimizer = torch.optim.Adam(module.parameters(), 0.05)
    X, y, groups = map(torch.tensor, (DOCUMENTS, RELEVANCE, QUERIES))
    for _ in range(20):
        for rows in groups.argsort(stable=True).split(32):
            optimizer.zero_grad()
            pairwise(module(X[rows])[:, 0], y[rows], groups[rows]).backward()
            optimizer.step()
    # No pair depends on the bias, so Adam moves it by rounding alone.
    np.testing.assert_allclose(weights(net.module_)[:3], weights(module)[:3], atol=1e-4)


def test_validation_and_scorers_go_by_group_too():
    def ordered_share(net, X, y, groups):
        scores = net.predict(X)[:, 0]
        assert set(np.bincount(groups)) <= {0, 8} and (np.round(y - X[:, 0]) == groups).all()
        return np.mean((scores[:, None] > scores)[(y[:, None] > y) & (groups[:, None] == groups)])

    net = ranker(scoring=ordered_share, max_epochs=10, callbacks=[Augment(lambda X: X + 0)])
    net.fit(DOCUMENTS, RELEVANCE, groups=QUERIES)
    assert net.history_[-1, "valid_score"] > 0.9
    scores = torch.tensor(net.predict(DOCUMENTS)[:, 0])
    expected = pairwise(scores, torch.tensor(RELEVANCE), torch.tensor(QUERIES))
    found = net.set_params(batch_size=24).evaluate(DOCUMENTS, RELEVANCE, groups=QUERIES)
    assert found["loss"] == pytest.approx(expected.item(), rel=1e-4) and found["score"] > 0.9
    with pytest.raises(ValueError, match="evaluate.*groups"):
        net.score(DOCUMENTS, RELEVANCE)


@pytest.mark.parametrize(
    ("params", "arguments", "words"),
    [
        ({}, {"groups": None}, r"needs fit\(X, y, groups.*params=\{'groups'"),
        ({}, {"groups": QUERIES[:9]}, "9 entries for 240 rows"),
        ({}, {"X_val": DOCUMENTS, "y_val": RELEVANCE}, "X_val has no groups"),
        ({"loader__sampler": range(240)}, {}, "only one of them"),
        ({"batch_groups": False}, {}, "Set batch_groups=True"),
    ],
)
def test_groups_that_cannot_be_batched_are_refused(params, arguments, words):
    with pytest.raises((ValueError, TypeError), match=words):
        ranker(**params).fit(DOCUMENTS, RELEVANCE, **{"groups": QUERIES} | arguments)


def test_further_rows_have_no_group(blobs):
    net = classifier(batch_groups=True, callbacks=[PseudoLabel(blobs[0] + 0.1, 0.4, start_epoch=2)])
    with pytest.raises(ValueError, match="belong to no group"):
        net.fit(*blobs, groups=np.arange(len(blobs[1])) // 3)


# Sampler functions


def balanced(y):
    _, codes, counts = np.unique(y, return_inverse=True, return_counts=True)
    return WeightedRandomSampler(1 / counts[codes], 4 * len(y))


@pytest.mark.parametrize("as_dataset", [False, True])
def test_a_sampler_function_draws_from_the_training_rows(as_dataset):
    X = torch.arange(200.0)[:, None]
    y = (torch.arange(200) % 10 == 0).long()
    data = (TensorDataset(X, y),) if as_dataset else (X, y)
    net = classifier(loader__sampler=balanced, valid_split=0.5, callbacks=[Spy()]).fit(*data)
    rows = torch.cat([batch.X[:, 0] for batch in seen(net)])
    assert (rows % 10 == 0).float().mean().item() == pytest.approx(0.5, abs=0.04)
    assert len(rows) == 8 * 400 and len(rows.unique()) == 100


def test_a_batch_sampler_function_follows_the_rows_into_each_fold():
    calls = []

    def by_query(dataset, groups):
        x, y = dataset[5]
        calls.append((len(dataset), round(float(y - x[0])) == groups[5]))
        return [np.flatnonzero(groups == query) for query in np.unique(groups)]

    def spread(scores, y):
        return ((scores - scores.mean()) - (y - y.mean())).square().mean()

    net = NeuralNetRegressor(nn.Linear(3, 1), criterion=spread, loader__batch_sampler=by_query)
    net.set_params(lr=0.05, max_epochs=5)
    scores = cross_val_score(
        net,
        DOCUMENTS,
        RELEVANCE,
        cv=GroupKFold(3),
        groups=QUERIES,
        params={"groups": QUERIES},
        scoring=lambda net, X, y: np.corrcoef(net.predict(X), X[:, 0])[0, 1],
    )
    assert calls == [(160, True)] * 3 and scores.min() > 0.99


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda groups: [], "takes groups, but fit got none"),
        (lambda labels: [], "gets only `dataset`, `y` and `groups`"),
        (lambda y: iter([[0]]), "must return a sampler or a list"),
        (lambda y: [[len(y)]], "beyond the 300 that train"),
        (BatchSampler(range(999), 10, False), "pass a function that makes the sampler"),
    ],
)
def test_wrong_sampler_functions_are_refused(blobs, function, words):
    with pytest.raises((ValueError, TypeError), match=words):
        classifier(loader__batch_sampler=function).fit(*blobs)


# Items and dicts


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: DataLoader(x, 64, shuffle=True)])
def test_items_may_end_in_their_index(blobs, wrap):
    X, y = map(torch.tensor, blobs)
    dataset = TensorDataset(X, y, torch.arange(len(y)))
    net = classifier(callbacks=[Spy()]).fit(wrap(dataset))
    for batch in seen(net):
        assert batch.weight is None and batch.y.cpu().equal(y[batch.index.cpu()])
    np.testing.assert_array_equal(net.predict(wrap(dataset)), net.predict(X))
    with pytest.raises(ValueError, match="whole numbers that repeat"):
        classifier().fit(wrap(TensorDataset(X, y, 1 + y)))
    with pytest.raises(ValueError, match="Make weights floats"):
        classifier().fit(wrap(TensorDataset(X, y, 100 + 7 * torch.arange(len(y)))))
    assert classifier().fit(wrap(Subset(dataset, range(200, 300)))).n_iter_


@pytest.mark.cpu
def test_a_replayed_loss_reads_each_batchs_index(blobs):
    X, y = map(torch.tensor, blobs)

    class ByIndex(netwrap.NeuralNetClassifier):
        def get_loss(self, y_pred, batch):
            return nn.functional.cross_entropy(y_pred, y[batch.index])

    dataset = TensorDataset(X, y, torch.arange(len(y)))
    params = {"batch_size": 20, "max_epochs": 25, "random_state": 0}
    net = ByIndex(**params).fit(dataset)
    expected = netwrap.NeuralNetClassifier(**params).fit(dataset)
    assert net.plan_["how"] == "replayed"
    np.testing.assert_allclose(weights(net.module_), weights(expected.module_), atol=1e-5)


class Two(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(5, 3)

    def forward(self, a, b):
        return self.layer(torch.cat([a, b], 1))


@pytest.mark.parametrize("validate", [cross_val_score, netwrap.model_selection.cross_val_score])
def test_skorchs_slice_dict_is_a_dict(blobs, validate):
    fields = {"a": blobs[0][:, :2], "b": blobs[0][:, 2:]}
    net = classifier(Two, scoring="accuracy", max_epochs=40)
    expected = net.fit(fields, blobs[1]).predict_proba(fields)
    sliceable = SliceDict(**fields)
    np.testing.assert_array_equal(net.fit(sliceable, blobs[1]).predict_proba(sliceable), expected)
    assert validate(net, sliceable, blobs[1], cv=2, error_score="raise").min() > 0.8
