"""Distances: the losses of a critic, and of the module that it judges.

A distance is any object with ``critic_loss(critic, real, fake)`` and
``generator_loss(critic, real, fake)``, which return scalars to minimize. To apply sample weights,
both also take ``weight``. An optional ``estimate(critic, real, fake)`` gives the distance that the
history records; without one that is minus the critic's loss.
"""

import contextlib
import itertools
import math
import threading
import weakref
from collections.abc import Callable, Iterator
from numbers import Real

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from netwrap._model.perturbation import under_stress
from netwrap._model.snapshot import ignoring_errors, preserved_state
from netwrap._tasks.outputs import traits_of

__all__ = ["JensenShannon", "Wasserstein"]

_Critic = Callable[[Tensor], Tensor]
# The critics that have passed `_check_critic`, which takes several passes. A function may be a new
# object at each step, so its distance is listed in its place.
_CHECKED: weakref.WeakSet[object] = weakref.WeakSet()
_FLOAT32_BYTES = 4


class _FunctionAsModule(nn.Module):
    """A critic that is a function, as a module whose weights a check can perturb.

    Its layers are the modules that run inside `collecting_layers`.
    """

    def __init__(self, function: _Critic) -> None:
        super().__init__()
        self.forward = function
        self.layers = nn.ModuleList()

    def collecting_layers(self) -> contextlib.AbstractContextManager[object]:
        thread = threading.get_ident()

        def collect(layer: nn.Module, inputs: object) -> None:
            if threading.get_ident() == thread:  # the hook sees the modules of all threads
                self.layers.insert(0, layer)

        return nn.modules.module.register_module_forward_pre_hook(collect)


class _Distance:
    """What the stock distances share: `critic_loss`, with its check of the critic."""

    def __init__(self, penalty_weight: float) -> None:
        if not isinstance(penalty_weight, Real) or not 0 <= penalty_weight < math.inf:
            raise ValueError(
                f"penalty_weight must be a number of 0 or more, got {penalty_weight!r}."
            )
        self.penalty_weight: float = penalty_weight

    def critic_loss(
        self, critic: _Critic, real: Tensor, fake: Tensor, weight: Tensor | None = None
    ) -> Tensor:
        """Return what the critic minimizes.

        Parameters
        ----------
        critic : callable
            Maps rows to unbounded scores, high for real rows. Several scores a row are averaged.
        real, fake : tensor
            Rows of the same shape.
        weight : tensor of shape (n_rows,), optional
            Makes each mean over rows a weighted one.

        Returns
        -------
        tensor
            A scalar.
        """
        if isinstance(critic, nn.Module) or torch.compiler.is_compiling() or self in _CHECKED:
            loss, _ = self._loss_and_estimate(critic, real, fake, weight)
            self._check_critic(critic, real)
            return loss
        # The first call with a function shows which layers it runs.
        as_module = _FunctionAsModule(critic)
        with as_module.collecting_layers():
            loss, _ = self._loss_and_estimate(critic, real, fake, weight)
        self._check_critic(as_module, real)
        _CHECKED.add(self)
        return loss

    def _check_critic(self, critic: _Critic, real: Tensor) -> None:
        """Refuse a module whose scores stay within [0, 1] whatever its weights are."""
        if torch.compiler.is_compiling() or not isinstance(critic, nn.Module) or critic in _CHECKED:
            return
        is_squashed = False
        with ignoring_errors(), preserved_state([critic], real.device), torch.no_grad():
            rows = real if real.ndim > 1 else real[:, None]
            # A copy, as the critic may work in place.
            rows = rows.clone() if rows.is_floating_point() else rows.float()
            outputs = itertools.chain([critic(rows)], under_stress(critic, rows))
            traits = traits_of(scores.reshape(len(rows), -1) for scores in outputs)
            is_squashed = traits.are_probabilities or (traits.bounded and traits.misdirected)
        if is_squashed:
            raise ValueError(
                "The critic ends in a sigmoid or softmax, but a distance takes unbounded scores "
                "(logits). Remove that last layer."
            )
        _CHECKED.add(critic)

    def _loss_and_estimate(
        self, critic: _Critic, real: Tensor, fake: Tensor, weight: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return `critic_loss` and `estimate`, from the same passes through the critic."""
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"{type(self).__name__}(penalty_weight={self.penalty_weight!r})"


class Wasserstein(_Distance):
    """The Wasserstein distance, with a gradient penalty that keeps the critic 1-Lipschitz.

    For a critic ``c``, the estimate is ``mean(c(real)) - mean(c(fake))``. The critic minimizes
    ``penalty_weight * gradient_penalty - estimate``, and the generator ``-mean(c(fake))``.

    The penalty treats each row alone, so the critic should hold no batch normalization.

    Parameters
    ----------
    penalty_weight : float, default=10.0
        The weight of the gradient penalty. With 0, the critic must bound its own slope, as by
        spectral normalization.

    Examples
    --------
    >>> import torch
    >>> real, fake = torch.full((4, 1), 3.0), torch.full((4, 1), 1.0)
    >>> Wasserstein().estimate(lambda x: x, real, fake)
    tensor(2.)
    """

    def __init__(self, penalty_weight: float = 10.0) -> None:
        super().__init__(penalty_weight)

    def generator_loss(
        self, critic: _Critic, real: Tensor, fake: Tensor, weight: Tensor | None = None
    ) -> Tensor:
        """Return ``-mean(critic(fake))``.

        Parameters
        ----------
        critic, real, fake, weight
            As for `critic_loss`.

        Returns
        -------
        tensor
        """
        return -_mean(_scores(critic, fake), weight)

    def estimate(
        self, critic: _Critic, real: Tensor, fake: Tensor, weight: Tensor | None = None
    ) -> Tensor:
        """Return ``mean(critic(real)) - mean(critic(fake))``.

        Parameters
        ----------
        critic, real, fake, weight
            As for `critic_loss`.

        Returns
        -------
        tensor
        """
        return _mean(_scores(critic, real) - _scores(critic, fake), weight)

    def gradient_penalty(
        self, critic: _Critic, real: Tensor, fake: Tensor, weight: Tensor | None = None
    ) -> Tensor:
        """Return the mean of ``(norm(gradient) - 1) ** 2``, not yet times ``penalty_weight``.

        The critic's gradient is taken at one uniformly drawn point between each real row and its
        fake one, and its norm over all axes but the first.

        Parameters
        ----------
        critic, real, fake, weight
            As for `critic_loss`.

        Returns
        -------
        tensor
        """
        one_per_row = (len(real),) + (1,) * (real.ndim - 1)
        share = torch.rand(one_per_row, dtype=real.dtype, device=real.device)
        between = torch.lerp(real, fake.to(real.dtype), share)
        _, gradient = _scores_and_gradient(critic, between)
        norms = torch.linalg.vector_norm(gradient, dim=1)
        return _mean((norms - 1).square(), weight)

    def _loss_and_estimate(
        self, critic: _Critic, real: Tensor, fake: Tensor, weight: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        # Not `self.estimate`: a subclass may override what is reported without changing the loss.
        estimate = Wasserstein.estimate(self, critic, real, fake, weight)
        if not self.penalty_weight:
            return -estimate, estimate
        penalty = self.gradient_penalty(critic, real, fake, weight)
        return self.penalty_weight * penalty - estimate, estimate


class JensenShannon(_Distance):
    """The Jensen-Shannon divergence: the classic GAN loss, computed on logits.

    For a critic ``c``, the critic minimizes ``mean(softplus(-c(real))) + mean(softplus(c(fake)))``
    and the generator the non-saturating ``mean(softplus(-c(fake)))``.

    Parameters
    ----------
    penalty_weight : float, default=0.0
        Adds this times the mean squared norm of the critic's gradient, over real and fake rows, to
        the critic's loss. It guards against collapse onto a few modes.

    Examples
    --------
    >>> import torch
    >>> real, fake = torch.full((4, 1), 50.0), torch.full((4, 1), -50.0)
    >>> JensenShannon().estimate(lambda x: x, real, fake)
    tensor(0.6931)
    """

    def __init__(self, penalty_weight: float = 0.0) -> None:
        super().__init__(penalty_weight)

    def generator_loss(
        self, critic: _Critic, real: Tensor, fake: Tensor, weight: Tensor | None = None
    ) -> Tensor:
        """Return ``mean(softplus(-critic(fake)))``.

        Parameters
        ----------
        critic, real, fake, weight
            As for `critic_loss`.

        Returns
        -------
        tensor
        """
        return _mean(F.softplus(-_scores(critic, fake)), weight)

    def estimate(
        self, critic: _Critic, real: Tensor, fake: Tensor, weight: Tensor | None = None
    ) -> Tensor:
        """Return ``log(2)`` minus half the critic's unpenalized loss: a lower bound, in nats.

        Parameters
        ----------
        critic, real, fake, weight
            As for `critic_loss`.

        Returns
        -------
        tensor
        """
        _, estimate = _log_loss(_scores(critic, real), _scores(critic, fake), weight)
        return estimate

    def _loss_and_estimate(
        self, critic: _Critic, real: Tensor, fake: Tensor, weight: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        if not self.penalty_weight:
            return _log_loss(_scores(critic, real), _scores(critic, fake), weight)
        # Two passes, as batch normalization must see fake rows as the generator's step shows them.
        on_real, real_gradient = _scores_and_gradient(critic, real)
        on_fake, fake_gradient = _scores_and_gradient(critic, fake)
        loss, estimate = _log_loss(on_real, on_fake, weight)
        penalty = _mean((real_gradient.square() + fake_gradient.square()).sum(1), weight) / 2
        return loss + self.penalty_weight * penalty, estimate


def _log_loss(on_real: Tensor, on_fake: Tensor, weight: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return the critic's cross-entropy, and the divergence that it implies."""
    loss = _mean(F.softplus(-on_real) + F.softplus(on_fake), weight)
    return loss, math.log(2) - loss / 2


def _scores_and_gradient(critic: _Critic, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Return the scores, and for each row the flattened gradient of its mean score."""
    rows = rows.detach().requires_grad_()
    # Validation runs without gradients, but the penalty itself is made of one.
    is_training = torch.is_grad_enabled()
    with torch.enable_grad(), _twice_differentiable(critic):
        scores = _scores(critic, rows)
        total = scores.sum() if scores.numel() == len(rows) else _row_means(scores).sum()
        (gradient,) = torch.autograd.grad(total, rows, create_graph=is_training)
    return scores, gradient.reshape(len(rows), -1)


@contextlib.contextmanager
def _twice_differentiable(critic: _Critic) -> Iterator[None]:
    """Turn cuDNN off, whose recurrent layers have no second backward, unless there are none."""
    may_be_recurrent = True  # a function's layers cannot be listed
    if isinstance(critic, nn.Module):
        may_be_recurrent = any(
            isinstance(layer, nn.RNNBase | torch.jit.ScriptModule) for layer in critic.modules()
        )
    if not may_be_recurrent or not torch.backends.cudnn.enabled or torch.compiler.is_compiling():
        yield
        return
    torch.backends.cudnn.enabled = False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = True


def _scores(critic: _Critic, rows: Tensor) -> Tensor:
    """Call the critic, and return its scores in at least single precision."""
    scores = critic(rows)
    if isinstance(scores, Tensor):
        # A critic that squeezes its output returns a scalar for a single row.
        leading_shape = scores.shape[:1] if scores.ndim > 0 else (1,)
        if leading_shape == rows.shape[:1]:
            return scores.float() if scores.element_size() < _FLOAT32_BYTES else scores
        got = f"shape {tuple(scores.shape)}"
    else:
        got = type(scores).__name__
    raise ValueError(
        f"The critic must return a tensor with a score for each of {len(rows)} rows; got {got}."
    )


def _row_means(values: Tensor) -> Tensor:
    return values.flatten(1).mean(1) if values.ndim > 1 else values


def _mean(values: Tensor, weight: Tensor | None) -> Tensor:
    if weight is None:
        return values.mean()
    total = weight.sum()
    # Without any weight the mean is 0. An `if` on the total would wait for the device.
    return (_row_means(values) * weight).sum() / torch.where(total > 0, total, 1)
