import numpy as np
import pytest
import torch

from netwrap.callbacks import Callback
from tests.support import classifier, stack

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_mixed_precision_tracks_float32(precision, blobs):
    class Watch(Callback):
        def on_forward_end(self, ctx, batch, y_pred):
            self.dtype = y_pred.dtype

    net = classifier(precision=precision, callbacks=[Watch()], clip_grad_norm=1.0).fit(*blobs)
    assert net.callbacks_["Watch"].dtype.itemsize == 2 and net.module_[0].weight.dtype.itemsize == 4
    expected = classifier(clip_grad_norm=1.0).fit(*blobs).predict_proba(blobs[0])
    np.testing.assert_allclose(net.predict_proba(blobs[0]), expected, atol=0.1)


def test_auto_precision_follows_the_instance(blobs):
    assert classifier(stack().double()).fit(*blobs).predict_proba(blobs[0]).dtype == np.float64
    with pytest.warns(UserWarning, match="half-precision"):
        assert classifier(stack().half()).fit(*blobs).module_[0].weight.dtype == torch.float32
