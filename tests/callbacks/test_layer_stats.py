import io

import numpy as np
import pytest
import torch
from torch import nn

from netwrap import NeuralNetGAN
from netwrap.callbacks import LayerStats
from tests.support import classifier, stack, weights


def records_of(net):
    return net.callbacks_["LayerStats"].records_


def test_the_records_are_those_of_a_plain_step(blobs):
    module = stack()
    module[0].bias.data[:4] = -100
    settings = {"optimizer": torch.optim.SGD, "batch_size": None, "clip_grad_norm": 0.01}
    net = classifier(module, callbacks=[LayerStats(3)], **settings).fit(*blobs)
    records = records_of(net)
    assert [(x["step"], x["layer"]) for x in records] == [(i, x) for i in (1, 4, 7) for x in "012"]

    X, y = torch.tensor(blobs[0]).float(), torch.tensor(blobs[1])
    nn.functional.cross_entropy(module(X), y).backward()
    norm = torch.cat([p.grad.flatten() for p in module[0].parameters()]).norm().item()
    total = torch.cat([p.grad.flatten() for p in module.parameters()]).norm().item()
    size = torch.cat([p.flatten() for p in module[0].parameters()]).norm().item()
    hidden = module[:2](X).detach()
    first, relu, _ = records[:3]
    assert relu["activation_mean"] == pytest.approx(hidden.mean().item(), rel=1e-4)
    assert relu["activation_std"] == pytest.approx(hidden.std().item(), rel=1e-3)
    assert relu["dead_share"] == first["dead_share"] == (hidden == 0).all(0).float().mean() >= 0.25
    assert first["grad_norm"] == pytest.approx(norm, rel=1e-4) and np.isnan(relu["grad_norm"])
    assert first["update_ratio"] == pytest.approx(0.03 * 0.01 * norm / total / size, rel=0.02)


@pytest.mark.parametrize("more", [{}, {"accumulate_batches": 2}])
def test_the_fit_is_the_same_with_it(blobs, more, path):
    module = stack(middle=[nn.BatchNorm1d(16), nn.Dropout(0.3)])
    plain, watched = (
        classifier(module, batch_size=20, callbacks=callbacks, **more).fit(*blobs)
        for callbacks in (None, [LayerStats(5)])
    )
    np.testing.assert_array_equal(weights(watched.module_), weights(plain.module_))
    assert watched.plan_["how"] == plain.plan_["how"]
    watched.save(path)
    twin = classifier(module, callbacks=[LayerStats(5)]).load(path)
    np.testing.assert_equal(records_of(twin), records_of(watched))


def test_a_critic_is_recorded_too(blobs):
    gan = NeuralNetGAN(max_epochs=1, callbacks=[LayerStats(1)]).fit(blobs[0])
    moved = {x["layer"] for x in records_of(gan) if x["update_ratio"] > 0}
    assert {"0", "critic.0"} <= moved


def test_the_plot_has_a_line_for_each_layer(blobs):
    module = nn.Sequential()
    module.add_module("$x^$", nn.Linear(5, 3))
    module.add_module("idle", nn.Identity())
    with pytest.raises(ValueError, match="callbacks_"):
        LayerStats().plot()
    net = classifier(module, max_epochs=50, callbacks=[LayerStats()]).fit(*blobs)
    figure = net.callbacks_["LayerStats"].plot()
    figure.savefig(io.BytesIO())
    norms = [x["grad_norm"] for x in records_of(net) if x["layer"] != "idle"]
    assert len(norms) == 50 and list(figure.axes[3].get_lines()[0].get_ydata()) == norms


def test_the_units_after_a_convolution_are_its_channels(blobs):
    module = nn.Sequential(nn.Conv1d(1, 4, 1), nn.ReLU(), nn.Flatten(), nn.Linear(20, 3))
    module[0].bias.data = torch.tensor([-99.0, -99, -99, 99])
    net = classifier(module, callbacks=[LayerStats()], max_epochs=1)
    assert records_of(net.fit(blobs[0][:, None], blobs[1]))[1]["dead_share"] == 0.75
