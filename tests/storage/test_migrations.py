"""Files of format 1, as they were first written, load and go on training."""

import numpy as np
import pytest

from tests.fixtures.make_format_1 import (
    FOLDER,
    KINDS,
    SAVED_EPOCHS,
    TOTAL_EPOCHS,
    case,
    optimizers,
    outputs,
)

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


@pytest.mark.parametrize("kind", KINDS)
def test_predicts_and_goes_on_as_when_it_was_written(kind, tmp_path, weighing_by_batch):
    (net, data), expected = case(kind, tmp_path), np.load(FOLDER / f"{kind}.npz")
    assert net.load(FOLDER / f"{kind}.pt").n_iter_ == SAVED_EPOCHS
    np.testing.assert_allclose(outputs(net, data), expected["saved"], rtol=1e-4, atol=1e-5)
    net.set_params(skip_checks=["gan_monitor"])  # the stored GAN's Checkpoint monitors its loss
    net.set_params(warm_start=True, max_epochs=TOTAL_EPOCHS - SAVED_EPOCHS).fit(*data)
    rates = [optimizer.param_groups[0]["lr"] for optimizer in optimizers(net)]
    np.testing.assert_allclose(rates, expected["rates"])
    if kind != "gan":  # its noise may differ between versions of torch
        np.testing.assert_allclose(outputs(net, data), expected["continued"], rtol=1e-3, atol=1e-4)
