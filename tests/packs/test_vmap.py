"""Code that `vmap` would run otherwise than a fit of its own, and code that must still pack."""

import numpy as np
import pytest
import torch
from sklearn import model_selection as plain
from torch import nn
from torch.nn import functional as F

from netwrap import NeuralNetRegressor
from netwrap._packs import functions, replacements
from netwrap.model_selection import cross_validate
from tests.packs.test_packs import (
    X,
    Y,
    assert_one_pack,
    classifier,
    compare,
    packs_of_two,  # noqa: F401
)

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

IDS = np.random.default_rng(1).integers(0, 8, (70, 4))


def assert_one_by_one(search, why):
    assert all(fit["how"] == "one by one" and why in fit["why"] for fit in search.plan_), (
        search.plan_
    )


def looking_up(look_up, **options):
    class Tokens(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.last = nn.Embedding(8, 2, **options), nn.Linear(2, 3)

        def forward(self, ids):
            return self.last(look_up(self.table, ids).mean(1))

    return Tokens


def called(table, ids):
    return table(ids)


LOOK_UPS = {
    "layer": looking_up(called),
    "int32": looking_up(lambda table, ids: table(ids.int())),
    "padding": looking_up(called, padding_idx=0),
    "padding from the end": looking_up(lambda t, ids: F.embedding(ids, t.weight, -3)),
    "positions": looking_up(lambda t, ids: t(ids) + t(torch.arange(4)), padding_idx=2),
    "fixed table": looking_up(lambda t, ids: t(ids) * F.embedding(ids, torch.eye(8, 2) + 1, 0)),
    "one-hot": looking_up(lambda t, ids: F.one_hot(ids, 8).double() @ t.weight),
    "index_select": looking_up(lambda t, ids: t.weight.index_select(0, ids[:, 0])[:, None]),
    "subscript": looking_up(lambda t, ids: t.weight[ids]),
}


@pytest.mark.parametrize("name", LOOK_UPS)
def test_look_ups_pack(name):
    assert_one_pack(compare(classifier(LOOK_UPS[name]), {}, IDS))


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.FitFailedWarning")
@pytest.mark.parametrize("name", ["layer", "padding", "one-hot", "index_select", "subscript"])
@pytest.mark.parametrize("index, fold", [(8, 0), (-1, 1), (-9, 2)])
def test_an_index_out_of_range_fails_its_own_fit_only(name, index, fold):
    ids = IDS.copy()
    ids[20 * fold + 19, 0] = index  # in the last batch
    cv = [(np.arange(20) + start, np.arange(60, 70)) for start in (0, 20, 40)]
    net = classifier(LOOK_UPS[name], batch_size=5, shuffle=False)
    scores, expected = (
        function(net, ids, Y, cv=cv, scoring="neg_log_loss")["test_score"]
        for function in (cross_validate, plain.cross_validate)
    )
    assert np.isnan(expected).sum() == ((name, index) != ("subscript", -1))
    np.testing.assert_allclose(scores, expected)


@pytest.mark.parametrize(
    "module",
    [
        looking_up(called, max_norm=0.5),
        looking_up(called, scale_grad_by_freq=True),
        looking_up(lambda t, ids: F.embedding(ids, t.weight, sparse=True)),
        looking_up(lambda t, ids: torch.embedding(t.weight, ids, 0)),
        looking_up(lambda t, ids: F.embedding_bag(ids, t.weight, padding_idx=0)[:, None]),
    ],
)
def test_other_look_ups_run_one_by_one(module):
    search = compare(classifier(module, optimizer=torch.optim.SGD), {}, IDS)
    assert_one_by_one(search, "embedding")


def between(middle):
    class Between(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.last = nn.Linear(6, 12), nn.Linear(12, 3)
            self.middle = middle() if isinstance(middle, type) else middle

        def forward(self, x):
            return self.last(self.middle(self.first(x)).reshape(len(x), 12))

    return Between


def image(h):
    return h.view(-1, 2, 2, 3)


def written_to(h):
    out = h.new_zeros(h.shape)
    out[:, ::2] = h[:, 1::2]
    with torch.no_grad():
        scale = h.abs().amax()
    out += h / scale
    return out


def attention(h):
    q = h.unflatten(1, (3, 4))
    return torch.einsum("bij,bjk->bik", (q @ q.mT / q.size(-1) ** 0.5).softmax(-1), q)


@pytest.mark.parametrize(
    "middle",
    [
        *(nn.PReLU, nn.Hardswish, nn.Softsign, nn.LogSigmoid, nn.Tanhshrink, nn.Hardtanh),
        lambda h: F.layer_norm(h, (12,)) + F.normalize(h) + F.rms_norm(h, (12,)),
        lambda h: F.group_norm(image(h), 2) + F.instance_norm(image(h)),
        lambda h: F.avg_pool2d(F.interpolate(image(h), scale_factor=2), 2),
        lambda h: F.adaptive_avg_pool2d(F.pad(image(h), (1, 1)), (2, 3)),
        lambda h: F.glu(torch.cat(h.chunk(2, 1) * 2, 1)) * (1 - h.sigmoid()) / (2 + h**2),
        lambda h: h.masked_fill(~(h > 0) & (h != -1), 0) - h.T.mean(0)[:, None].type_as(h),
        lambda h: (
            h.cumsum(1).flip(1).roll(1, 1) + h.sort(1).values + h.std(1, keepdim=True) + h.norm()
        ),
        lambda h: h.gather(1, h.argsort(1)) + torch.stack(h.unbind(1), 1) * torch.ones(12),
        lambda h: torch.column_stack([h[:, 0], h[:, 1:]]) + h.logcumsumexp(0) + h.trace(),
        lambda h: (2 * h).clamp_(-1, 1) + torch.zeros_like(h).scatter_(1, h.argmax(1, True), 1),
        lambda h: F.layer_norm(image(h), (2, 3), h[0, :6].view(2, 3), h[0, 6:].view(2, 3)),
        lambda h: F.linear(image(h).transpose(1, 2), h[0, :9].view(3, 3), h[0, 9:]),
        written_to,
        attention,
    ],
)
def test_everyday_functions_pack(middle):
    assert_one_pack(compare(classifier(between(middle), max_epochs=2), {}))


def clipping_late(h):
    if h.requires_grad:  # the first gradients are within the limit
        h.register_hook(lambda grad: grad.clamp(-0.019, 0.019))
    return h


def reversing_a_short_batch(h):
    if len(h) == 4 and h.grad_fn is not None:
        h.register_hook(torch.neg)
    return h


@pytest.mark.parametrize(
    "middle, why",
    [
        (clipping_late, "requires_grad"),
        (reversing_a_short_batch, "grad_fn"),
        (lambda h: h if h.is_leaf else h + 1e-4, "is_leaf"),
    ],
)
def test_code_that_looks_at_autograd_runs_one_by_one(middle, why):
    assert_one_by_one(compare(classifier(between(middle), precision="32"), {}, atol=0), why)


def test_the_loss_is_held_to_the_same_functions():
    def criterion(output, target):
        return F.cross_entropy(reversing_a_short_batch(output), target)

    assert_one_by_one(compare(classifier(criterion=criterion), {}), "grad_fn")


@pytest.mark.parametrize(
    "criterion", [nn.L1Loss, nn.HuberLoss, nn.SmoothL1Loss, nn.PoissonNLLLoss], ids=str
)
def test_torchs_criteria_pack(criterion):
    net = classifier(estimator=NeuralNetRegressor, criterion=criterion)
    assert_one_pack(compare(net, {}, X, Y + 0.5))


def one_hot(y, like):
    return F.one_hot(y, 3).to(like)


def signs(y, like):
    return (2 * (y > 0) - 1).to(like)


def triplets(output, y):
    return output, one_hot(y, output), output.roll(1, 1)


LOSSES = {
    "kl": lambda o, y: F.kl_div(o.log_softmax(1), one_hot(y, o), reduction="batchmean"),
    "kl of logs": lambda o, y: F.kl_div(
        o.log_softmax(1), one_hot(y, o).log_softmax(1), reduction="sum", log_target=True
    ),
    "soft margin": lambda o, y: F.soft_margin_loss(o, 2 * one_hot(y, o) - 1),
    "ranking": lambda o, y: F.margin_ranking_loss(o[:, 1], o[:, 0], signs(y, o), margin=0.3),
    "hinge": nn.MultiMarginLoss,
    "weighted squared hinge": lambda o, y: F.multi_margin_loss(
        o, y, 2, 0.5, o.new_tensor([1, 2, 3]), reduction="none"
    ).mean(),
    "hinge embedding": lambda o, y: F.hinge_embedding_loss(o[:, 0].exp(), signs(y, o)),
    "cosine": lambda o, y: F.cosine_embedding_loss(o, one_hot(y, o), signs(y, o)),
    "triplet": lambda o, y: F.triplet_margin_loss(*triplets(o, y)),
    "triplet with swap": lambda o, y: F.triplet_margin_loss(*triplets(o, y), 0.5, 1, swap=True),
    "triplet with distance": lambda o, y: F.triplet_margin_with_distance_loss(*triplets(o, y)),
}


@pytest.mark.parametrize("name", LOSSES)
def test_margin_and_divergence_losses_pack(name):
    assert_one_pack(compare(classifier(criterion=LOSSES[name], max_epochs=2), {}))


def test_the_audit_finds_a_function_that_fails_members_other_than_the_first(monkeypatch):
    monkeypatch.delitem(replacements.REPLACEMENTS, F.embedding)
    monkeypatch.setattr(functions, "_is_known", lambda func: True)
    assert_one_by_one(compare(classifier(LOOK_UPS["padding"]), {}, IDS), "differs")


class AsParameter(nn.Linear):
    """In a pack, the weights are no `Parameter`s. Only a buffer shows it."""

    def __init__(self):
        super().__init__(6, 3)
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, x):
        self.seen += self.training and isinstance(self.weight, nn.Parameter)
        return super().forward(x)


def test_the_audit_compares_buffers():
    assert_one_by_one(compare(classifier(AsParameter), {}), "differs")


CALLS, NOISE = [], np.random.default_rng(0)


class Tally(nn.Identity):
    calls = 0

    def forward(self, h):
        Tally.calls += 1
        return h


@pytest.mark.parametrize(
    "middle, why",
    [
        (Tally, "'calls'"),
        (lambda h: CALLS.append(1) or h, "changes"),
        (lambda h: h + (NOISE.random() > 2), "Generator"),
    ],
)
def test_state_outside_the_module_is_not_shared(middle, why):
    assert_one_by_one(compare(classifier(between(middle)), {}), why)


def test_a_hook_after_accumulation_runs():
    def hooked():
        module = nn.Linear(6, 3)
        module.bias.register_post_accumulate_grad_hook(lambda p: None)
        return module

    assert_one_by_one(compare(classifier(hooked), {}), "hook")


def test_a_hook_on_all_modules_runs():
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert_one_by_one(compare(classifier(), {}), "hook")


class AlwaysDropping(nn.Linear):
    def forward(self, x):
        return super().forward(F.dropout(x, 0.5))


class AlwaysNoisy(nn.Linear):
    def forward(self, x):
        return super().forward(x + torch.randn_like(x))


def drawing_scorer(net, X, y):
    return net.predict_proba(X)[0, 0] + torch.rand(()).item()


@pytest.mark.parametrize("random_state", [0, None])
@pytest.mark.parametrize(
    "module, scoring",
    [(AlwaysDropping, "neg_log_loss"), (AlwaysNoisy, "neg_log_loss"), (None, drawing_scorer)],
)
def test_draws_while_scoring_come_in_scikit_learns_order(module, scoring, random_state):
    def results(function):
        torch.manual_seed(0)
        net = classifier(module, random_state=random_state)
        return [*function(net, X, Y, cv=3, scoring=scoring)["test_score"], torch.rand(())]

    np.testing.assert_allclose(results(cross_validate), results(plain.cross_validate))


@pytest.mark.cuda
def test_a_padding_row_on_a_gpu():
    assert_one_pack(compare(classifier(LOOK_UPS["padding"], device="cuda"), {}, IDS))
