"""A label for each node of a graph, with masks."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GCNConv

from netwrap import NeuralNetClassifier, NeuralNetRegressor
from netwrap.callbacks import EarlyStopping
from tests.support import weights


def communities(n_nodes, seed):
    generator = torch.Generator().manual_seed(seed)
    y = torch.arange(n_nodes) % 3
    is_linked = torch.rand(n_nodes, n_nodes, generator=generator) < 0.02 + 0.2 * (y[:, None] == y)
    x = nn.functional.one_hot(y) + torch.randn(n_nodes, 3, generator=generator)
    return Data(x, is_linked.nonzero().T, y=y, train_mask=torch.arange(n_nodes) < n_nodes // 3)


class GCN(nn.Module):
    def __init__(self, out_features=3):
        super().__init__()
        self.first = GCNConv(3, 8)
        self.second = GCNConv(8, out_features)

    def forward(self, x, edge_index):
        return self.second(self.first(x, edge_index).relu(), edge_index)


GRAPH = communities(90, 0)
SETTINGS = {"ignore_label": -1, "lr": 0.05, "max_epochs": 30, "random_state": 0}


def masked(graph):
    graph = copy.copy(graph)
    graph.y = graph.y.masked_fill(~graph.train_mask, -1)
    return graph


@pytest.mark.cpu
@pytest.mark.parametrize(
    "data",
    [
        (GRAPH, masked(GRAPH).y),
        (masked(GRAPH),),
        ([masked(GRAPH)],),
        (DataLoader([masked(GRAPH)]),),
    ],
)
def test_masked_nodes_train_as_in_a_plain_loop(data):
    module = GCN()
    net = NeuralNetClassifier(module, **SETTINGS).fit(*data)
    optimizer = torch.optim.Adam(module.parameters(), 0.05)
    mask = GRAPH.train_mask
    for _ in range(30):
        optimizer.zero_grad()
        nn.functional.cross_entropy(
            module(GRAPH.x, GRAPH.edge_index)[mask], GRAPH.y[mask]
        ).backward()
        optimizer.step()
    np.testing.assert_allclose(weights(net.module_), weights(module), atol=1e-4)
    assert net.classes_.tolist() == [0, 1, 2]
    predicted = net.predict(Data(GRAPH.x, GRAPH.edge_index))
    expected = np.mean((predicted == GRAPH.y.numpy())[~mask])
    assert net.score(GRAPH, GRAPH.y.masked_fill(mask, -1)) == pytest.approx(expected)
    assert expected > 0.8


def test_other_nodes_of_the_same_graph_validate(path):
    y_val = GRAPH.y.masked_fill(GRAPH.train_mask, -1)
    net = NeuralNetClassifier(GCN, scoring="accuracy", callbacks=[EarlyStopping()], **SETTINGS)
    net.fit(GRAPH, masked(GRAPH).y, X_val=GRAPH, y_val=y_val).save(path)
    best = net.history_[np.argmin(net.history_[:, "valid_loss"]), "valid_accuracy"]
    twin = NeuralNetClassifier(GCN, ignore_label=-1).load(path)
    assert twin.score(GRAPH, y_val) == pytest.approx(best)


def test_the_nodes_of_many_graphs_are_predicted_in_order():
    graphs = [communities(20 + seed, seed) for seed in range(7)]
    net = NeuralNetClassifier(GCN, batch_size=3, **SETTINGS).fit(list(map(masked, graphs)))
    each = np.concatenate([net.predict_proba(graph) for graph in graphs])
    np.testing.assert_allclose(net.predict_proba(graphs), each, atol=1e-5)
    assert len(each) == sum(graph.num_nodes for graph in graphs) and net.score(graphs) > 0.6


def test_a_number_for_each_node():
    graph = Data(GRAPH.x, GRAPH.edge_index)
    y = GRAPH.y.numpy() / 2
    assert NeuralNetRegressor(GCN, lr=0.03).fit(graph, y).score(graph, y) > 0.5


def test_a_train_mask_that_would_be_ignored_is_refused():
    with pytest.raises(ValueError, match=r"train_mask.*ignore_label=-1.*'node_mask'"):
        NeuralNetClassifier(GCN).fit(GRAPH)
    with pytest.raises(ValueError, match="each of the graph's 90 nodes"):
        NeuralNetClassifier(GCN).fit(GRAPH, GRAPH.y[:30])
    net = NeuralNetClassifier(GCN, skip_checks=["node_mask"], lr=0.05, max_epochs=30).fit(GRAPH)
    assert net.score(GRAPH) > 0.8


def test_rows_with_the_label_to_ignore_are_left_out(blobs, path):
    X, y = blobs
    is_kept = np.arange(len(y)) % 4 > 0
    settings = {"max_epochs": 20, "batch_size": None, "random_state": 0}
    net = NeuralNetClassifier(ignore_label=9, **settings).fit(X, np.where(is_kept, y, 9))
    expected = NeuralNetClassifier(**settings).fit(X[is_kept], y[is_kept])
    np.testing.assert_allclose(net.predict_proba(X), expected.predict_proba(X), atol=1e-5)
    net.save(path)
    assert NeuralNetClassifier(ignore_label=9).load(path).classes_.tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    "mask",
    [GRAPH.train_mask.nonzero()[:, 0], torch.stack([~GRAPH.train_mask, GRAPH.train_mask], 1)],
)
def test_other_forms_of_masks_and_continued_fits_are_checked(mask):
    graph = Data(GRAPH.x, GRAPH.edge_index, y=GRAPH.y, train_mask=mask)
    net = NeuralNetClassifier(GCN, **SETTINGS)
    with pytest.raises(ValueError, match="node_mask"):
        net.fit(graph)
    net.fit(graph, masked(GRAPH).y)
    with pytest.raises(ValueError, match="node_mask"):
        net.partial_fit(graph)


def test_large_targets_are_scaled_for_a_graph_layer():
    graph = Data(GRAPH.x, GRAPH.edge_index)
    y = 100 + 5 * GRAPH.y.numpy()
    assert NeuralNetRegressor(GCN, lr=0.03).fit(graph, y).score(graph, y) > 0.5
