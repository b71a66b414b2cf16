import pytest
from torch import nn, optim

from tests.support import classifier

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


OPTIMIZERS = [
    kind
    for kind in vars(optim).values()
    if isinstance(kind, type) and issubclass(kind, optim.Optimizer) and kind is not optim.Optimizer
]


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_every_optimizer_trains(optimizer, blobs):
    X, y = blobs
    module = nn.Linear(5, 3, bias=False)  # Muon takes matrices only
    if optimizer in (optim.SparseAdam, optim.Adagrad):
        X, module = y, nn.Embedding(3, 3, sparse=True)
    lr = {optim.Adadelta: 10.0, optim.LBFGS: 1.0}.get(optimizer, 0.1)  # Adadelta starts slowly
    size = None if optimizer is optim.LBFGS else 32
    net = classifier(module, optimizer=optimizer, lr=lr, batch_size=size, max_epochs=12)
    assert net.fit(X, y).score(X, y) > 0.95
