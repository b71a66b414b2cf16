import numpy as np
import pytest
import torch
from sklearn.model_selection import PredefinedSplit, TimeSeriesSplit
from sklearn.utils.class_weight import compute_sample_weight

from tests.support import Spy, classifier, seen

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def test_weights_follow_their_rows_through_split_and_shuffle(blobs):
    X, y = blobs[0], np.minimum(blobs[1], 1)
    X[:, 4] = weight = np.arange(300) % 7
    net = classifier(class_weight="balanced", valid_split=0.3, callbacks=[Spy()]).fit(
        X, y, np.ones(300)
    )
    by_class = torch.tensor(compute_sample_weight("balanced", y)[[y.argmin(), y.argmax()]]).float()
    for batch in seen(net):
        torch.testing.assert_close(batch.weight, by_class[batch.y])
    for batch in seen(net.set_params(class_weight=None).fit(X, y, weight)):
        assert torch.equal(batch.weight, batch.X[:, 4]) and batch.weight.all()


def test_rows_are_held_out_only_when_needed_and_as_asked(blobs):
    X, y = blobs
    X[:, 4] = np.arange(300)

    def trained_on(groups=None, **params):
        net = classifier(callbacks=[Spy()], max_epochs=1, **params).fit(X, y, groups=groups)
        return np.sort(torch.cat([batch.X[:, 4] for batch in seen(net)]).int().numpy())

    assert len(trained_on()) == 300
    assert np.bincount(y[trained_on(scoring="accuracy")]).tolist() == [80, 80, 80]
    assert len(trained_on(valid_split=0.5)) == 150
    assert trained_on(valid_split=PredefinedSplit([-1] * 9 + [0] * 291)).tolist() == list(range(9))
    by_group = np.bincount(trained_on(np.arange(300) // 10, valid_split=0.2) // 10)
    assert set(by_group) <= {0, 10} and by_group.sum() == 240


def test_a_time_series_splitter_uses_all_rows(blobs):
    net = classifier(valid_split=TimeSeriesSplit(5), callbacks=[Spy()], max_epochs=1).fit(*blobs)
    assert sum(batch.n_rows for batch in seen(net)) == 250
