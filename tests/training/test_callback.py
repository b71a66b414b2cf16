import pytest

from netwrap.callbacks import Callback
from tests.support import classifier

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def test_hooks_run_in_order_and_stop_is_a_flag(blobs):
    class Log(Callback):
        def __init__(self):
            self.calls = []

    def logger(name):
        def hook(self, ctx, *_):
            self.calls.append(name)
            if name == "on_step_end":
                ctx.stop()

        return hook

    for name in [name for name in vars(Callback) if name.startswith("on_")]:
        setattr(Log, name, logger(name))
    net = classifier(callbacks=[Log()], accumulate_batches=2, batch_size=32).fit(*blobs)
    expected = """fit_setup train_begin epoch_begin batch_begin forward_end loss_computed batch_end
        batch_begin forward_end loss_computed grad_computed step_end batch_end steps_pause
        valid_batch_end valid_end epoch_end train_end"""
    assert net.callbacks_["Log"].calls == [f"on_{name}" for name in expected.split()]


@pytest.mark.parametrize("inherited", [False, True])
@pytest.mark.parametrize(
    ("method", "advice"), [("initialize", "Use on_train_begin"), ("on_epoch_start", "on_epoch_")]
)
def test_a_method_that_no_fit_calls_gets_a_warning(blobs, method, advice, inherited):
    kind = type("Stale", (Callback,), {method: lambda self, *args: None})
    kind = type("Child", (kind,), {}) if inherited else kind
    with pytest.warns(UserWarning, match=advice) as caught:
        classifier(callbacks=[kind()], max_epochs=1).fit(*blobs)
    assert {warning.filename for warning in caught} == {__file__}
