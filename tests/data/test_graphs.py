import copy

import numpy as np
import pytest
import torch
from sklearn.model_selection import cross_val_score
from torch import nn
from torch.nn import functional as F

from netwrap import NeuralNetClassifier, NeuralNetRegressor
from netwrap.callbacks import Checkpoint, EarlyStopping
from tests.support import Interrupt, weights
from tests.tasks.test_positions import Items

pytestmark = [
    pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning"),
    pytest.mark.xdist_group("graphs"),
]


@pytest.fixture(scope="module")
def pyg():
    import torch_geometric

    return torch_geometric


@pytest.fixture
def graphs(pyg):
    """Rings and stars, whose nodes know their degree."""
    found = []
    for i in range(33):
        nodes = torch.arange(4 + i % 5)
        edges = torch.stack([nodes, nodes.roll(1) * (i % 2)])
        x = torch.stack([edges.flatten().bincount() / 3, torch.rand(len(nodes))], 1)
        found.append(
            pyg.data.Data(x, torch.cat([edges, edges.flip(0)], 1), y=torch.tensor([i % 2]))
        )
    return found


class Net(nn.Module):
    def __init__(self, in_features=2, out_features=2):
        from torch_geometric.nn import BatchNorm, GCNConv

        super().__init__()
        self.conv, self.norm = GCNConv(in_features, 8, bias=False), BatchNorm(8)
        self.head = nn.Linear(8, out_features)

    def forward(self, data):
        from torch_geometric.nn import global_mean_pool

        data.x = F.relu(self.norm(self.conv(data.x, data.edge_index)))
        return self.head(global_mean_pool(data.x, data.batch))


def net(module=Net, **params):
    return NeuralNetClassifier(module, **{"max_epochs": 3, "lr": 0.03, "random_state": 0} | params)


@pytest.mark.cpu
@pytest.mark.parametrize("form", ["loader", "list", "beside", "pairs", "dataset", "batch"])
def test_it_equals_a_plain_loop(pyg, graphs, form):
    graphs, module = graphs[: 33 if form == "loader" else 32], Net()
    loader, reference = pyg.loader.DataLoader(graphs, 16), copy.deepcopy(module)
    optimizer, y = torch.optim.Adam(reference.parameters(), 0.03), [int(g.y) for g in graphs]
    for batch in (batch for _ in range(3) for batch in loader):
        optimizer.zero_grad()
        F.cross_entropy(reference(batch), batch.y).backward()
        optimizer.step()
    dataset = pyg.data.InMemoryDataset()
    dataset.data, dataset.slices = dataset.collate(graphs)
    data = {
        "loader": [loader],
        "list": [graphs],
        "beside": [[pyg.data.Data(g.x.double(), g.edge_index) for g in graphs], y],
        "pairs": [Items(zip(graphs, y, strict=True))],
        "dataset": [dataset],
        "batch": [pyg.data.Batch.from_data_list(graphs)],
    }[form]
    fitted = net(module, shuffle=False, batch_size=16).fit(*data)
    np.testing.assert_allclose(weights(fitted.module_), weights(reference), atol=1e-4)
    expected = reference.eval()(pyg.data.Batch.from_data_list(graphs)).softmax(1).detach()
    for X in (data[0], pyg.loader.DataLoader(graphs, 5, shuffle=True)):
        np.testing.assert_allclose(fitted.predict_proba(X), expected, atol=1e-4)
    np.testing.assert_allclose(fitted.predict_proba(graphs[0]), expected[:1], atol=1e-4)


def test_validation_weights_resuming_and_files(graphs, tmp_path, path):
    class Stop(Interrupt):
        run_stage = "report"

    def fit(folder, *more):
        callbacks = [EarlyStopping(), Checkpoint(tmp_path / folder, resume=True), *more]
        params = {"scoring": "roc_auc", "class_weight": "balanced", "batch_size": 8}
        return net(**params, callbacks=callbacks).fit(graphs, None, np.arange(33) % 3 + 1)

    whole = fit("whole")
    whole.save(path)
    with pytest.raises(KeyboardInterrupt):
        fit("broken", Stop())
    resumed = fit("broken")
    assert (
        resumed.callbacks_["Checkpoint"].resumed_from_ and whole.history_[-1, "valid_roc_auc"] > 0.8
    )
    for twin in (resumed, net(batch_size=8).load(path)):
        np.testing.assert_array_equal(twin.predict_proba(graphs), whole.predict_proba(graphs))


def test_cross_validation_and_regression(graphs):
    y = np.array(["star", "ring"] * 17)[:33]
    assert cross_val_score(net(max_epochs=20, batch_size=6, lr=0.01), graphs, y, cv=3).mean() > 0.9
    regressor = NeuralNetRegressor(Net, lr=0.03, max_epochs=60, random_state=0)
    assert regressor.fit(graphs).score(graphs) > 0.5


def test_a_module_may_take_the_attributes_by_name(pyg, graphs):
    class ByName(Net):
        def forward(self, x, edge_index, batch, edge_attr=None):
            hidden = F.dropout(self.conv(x, edge_index), 0.1, self.training)
            return self.head(pyg.nn.global_mean_pool(hidden, batch))

    fitted, batch = net(ByName, device="cpu").fit(graphs), pyg.data.Batch.from_data_list(graphs)
    expected = fitted.module_(batch.x, batch.edge_index, batch.batch).detach()
    torch.testing.assert_close(fitted.forward(graphs), expected)
    assert not torch.equal(fitted.forward(graphs, dropout=True), expected)


@pytest.mark.cuda
def test_batches_move_to_the_device(pyg, graphs):
    loader = pyg.loader.DataLoader(graphs, 16)
    both = [net(device=device).fit(loader) for device in ("cpu", "cuda")]
    np.testing.assert_allclose(*(each.predict_proba(loader) for each in both), atol=1e-3)
    assert graphs[0].x.is_cpu and both[1].module_.head.weight.is_cuda


@pytest.mark.parametrize(("extra", "words"), [(0, "a target for each node"), (1, "per edge")])
def test_labels_that_the_output_lacks_are_refused(graphs, extra, words):
    for graph in graphs:
        graph.y = torch.arange(len(graph.x) + extra) % 2
    with pytest.raises(ValueError, match=words):
        net().fit(graphs)
