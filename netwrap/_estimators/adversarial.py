"""The critic: a second network that learns to tell targets from outputs."""

from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import nn

from netwrap._data.batch import Batch
from netwrap._estimators.base import BaseNet
from netwrap._model.components import Component, Infer
from netwrap._model.config import Config
from netwrap._model.inference import call
from netwrap._model.means import Output
from netwrap._model.model import Model
from netwrap._tasks.loss import main_output
from netwrap._training.weights import unnoticed_weight
from netwrap._utils.params import keywords
from netwrap._utils.types import Nested, Params, UserData
from netwrap.distances import JensenShannon, Wasserstein

_STOCK = (Wasserstein, JensenShannon)  # not their subclasses, which may override any method


class AdversarialNet(BaseNet):
    """An estimator that trains against its critic, if it has one.

    Parameters
    ----------
    lr : float, optional
        The learning rate; by default the optimizer's own. It also serves the critic, unless
        ``critic_optimizer__lr`` is set.
    critic : class, function or torch.nn.Module, optional
        A network that learns to tell ``y`` from the module's outputs, by one unbounded score a
        row. It is built as ``module`` is; its ``in_features`` is the number of targets.
    distance : class or instance, optional
        The losses of the critic and the adversarial term; see `netwrap.distances`. By default
        ``Wasserstein``.
    critic_optimizer : class, default=torch.optim.Adam
        Built with the ``critic_optimizer__*`` parameters.
    critic_steps : int, default=1
        The critic's steps on each batch, before the module's step.
    adversarial_weight : float, default=1.0
        The module's loss gains this times the adversarial term.
    **kwargs
        Prefixed parameters: ``module__*``, ``criterion__*``, ``optimizer__*``, ``critic__*``,
        ``distance__*``, ``critic_optimizer__*``, ``loader__*`` (arguments of ``DataLoader``) and
        ``callbacks__<name>__*``.

    Attributes
    ----------
    critic_ : torch.nn.Module or None
    distance_ : object or None
    critic_optimizer_ : torch.optim.Optimizer or None
    """

    components: ClassVar[dict[str, Component]] = {
        "critic": Component(optimizer="critic_optimizer"),
        "distance": Component(optimizer=None),
    }

    critic_steps: int
    adversarial_weight: float
    critic_: nn.Module | None
    distance_: Any  # the user's own need only have two of the methods
    _generates: ClassVar[bool] = False  # whether the adversarial term is the whole loss

    def compute_loss(self, batch: Batch) -> Output:
        """Run the module and `get_loss`, and add the critic's adversarial term if there is one.

        An override must have no side effects.

        Parameters
        ----------
        batch : Batch

        Returns
        -------
        dict
            ``"loss"``, ``"y_pred"`` and the other entries of `get_loss`.
        """
        output = super().compute_loss(batch)
        if self.critic_ is None:
            return output
        trainer = self._trainer
        if trainer is not None and trainer.hooks.forward_end and trainer.stepper.in_loss:
            batch = trainer.fit.loss_batch(batch)
        if self._generates:
            weight = batch.weight
        else:
            # The step refuses a loss that never reads the weights. Reading them here would hide
            # a `get_loss` that ignores them.
            weight = unnoticed_weight(batch)
            output["task_loss"] = output["loss"]
        term = self._ask_distance("generator_loss", batch.y, output["y_pred"], weight)
        output["loss"] = output["loss"].add(term, alpha=self.adversarial_weight)
        return {**output, "adversarial_loss": term}

    def train_step(self, batch: Batch) -> Output:
        """Train on one batch: the critic's steps, then ``self.optimize(self.compute_loss, batch)``.

        Parameters
        ----------
        batch : Batch

        Returns
        -------
        dict
            As from `compute_loss`; with a critic, also ``"critic_loss"`` and ``"distance"``.
        """
        if self.critic_ is None:
            return self.optimize(self.compute_loss, batch)
        for _ in range(self.critic_steps):
            judged = self.optimize(self._critic_loss, batch, optimizer="critic_optimizer")
        output = self.optimize(self.compute_loss, batch)
        if not _has_term(output):
            raise ValueError(
                "The overridden compute_loss leaves out the critic's adversarial term. Override "
                "get_loss instead, or start from super().compute_loss(batch) and keep its entries."
            )
        return {**output, "critic_loss": judged["loss"], "distance": judged["distance"]}

    def valid_step(self, batch: Batch) -> Output:
        """Measure one batch, in eval mode and without gradients: ``self.compute_loss(batch)``.

        Parameters
        ----------
        batch : Batch

        Returns
        -------
        dict
            As from `compute_loss`; with a critic, also ``"distance"``.
        """
        output = self.compute_loss(batch)
        if self.critic_ is None or not _has_term(output):
            return output
        arguments = (batch.y, output["y_pred"], batch.weight)
        if hasattr(self.distance_, "estimate"):
            return {**output, "distance": self._ask_distance("estimate", *arguments)}
        with torch.enable_grad():  # for a gradient penalty
            return {**output, "distance": -self._ask_distance("critic_loss", *arguments).detach()}

    def _critic_loss(self, batch: Batch) -> Output:
        with torch.no_grad():
            y_pred = call(self.module_, self._fitted().task.module_input(batch))
        if type(self.distance_) in _STOCK:  # these give both from one pass of the critic
            real, fake = _real_and_fake(batch.y, y_pred)
            loss, estimate = self.distance_._loss_and_estimate(
                self.critic_, real, fake, batch.weight
            )
            return {"loss": loss, "distance": estimate}
        loss = self._ask_distance("critic_loss", batch.y, y_pred, batch.weight)
        with torch.no_grad():
            if hasattr(self.distance_, "estimate"):
                estimate = self._ask_distance("estimate", batch.y, y_pred, batch.weight)
            else:
                estimate = -loss
        return {"loss": loss, "distance": estimate}

    def _ask_distance(
        self, name: str, y: Nested, y_pred: Nested, weight: torch.Tensor | None
    ) -> torch.Tensor:
        """Call the distance's method `name`."""
        method = getattr(self.distance_, name)
        real, fake = _real_and_fake(y, y_pred)
        if weight is None:
            return method(self.critic_, real, fake)
        if type(self.distance_) in _STOCK or "weight" in keywords(method)[0]:
            return method(self.critic_, real, fake, weight=weight)
        raise ValueError(
            f"Sample weights were given, but {type(self.distance_).__name__}.{name} cannot apply "
            "them. Give it the argument weight=None, and weigh its means over rows by it."
        )

    def _config(self, params: Params) -> Config:
        config = super()._config(params)
        if params["critic"] is None and not self._generates:
            return config
        recipes = dict(config.recipes)
        sizes: dict[str, int | Infer] = {"in_features": Infer.OUT_FEATURES, "out_features": 1}
        recipes["critic"] = replace(recipes["critic"], sizes=sizes)
        if params["distance"] is None:
            recipes["distance"] = replace(recipes["distance"], spec=Wasserstein)
        losses = ("loss",) if self._generates else ("loss", "task_loss")
        entries = (*losses, "adversarial_loss", "distance")
        return replace(
            config, recipes=recipes, train_entries=(*entries, "critic_loss"), valid_entries=entries
        )

    def _configure(self) -> Config:
        config = super()._configure()
        if config.recipes["critic"].spec is None:
            _refuse_settings_without_critic(config.params)
        elif config.params["critic_steps"] > 1 and config.accumulate_batches > 1:
            raise ValueError(
                "critic_steps repeats the critic's step on one batch, so it cannot be combined "
                "with accumulate_batches. Set one of them to 1."
            )
        return config

    def _check_model(self, model: Model) -> None:
        critic = model.components.get("critic")
        if critic is not None:
            _check_parts(critic, model.components.get("distance"), model.loss.sums)


def _refuse_settings_without_critic(params: Params) -> None:
    defaults = {"distance": None, "critic_steps": 1, "adversarial_weight": 1}
    idle = [name for name, default in defaults.items() if params[name] != default]
    idle += [name for name in params if name.startswith(("distance__", "critic_optimizer__"))]
    if idle:
        raise ValueError(f"{idle[0]} is set, but critic is None, so it would do nothing.")


def _check_parts(critic: object, distance: object, criterion_sums: bool) -> None:
    if not isinstance(critic, nn.Module):
        raise TypeError(
            "critic must be a torch.nn.Module, its class or a function that returns one; got "
            f"{critic!r}."
        )
    if not (hasattr(distance, "critic_loss") and hasattr(distance, "generator_loss")):
        raise TypeError(
            "distance must have the methods critic_loss and generator_loss, as "
            f"netwrap.distances.Wasserstein has; got {distance!r}."
        )
    if criterion_sums:
        raise ValueError(
            "The adversarial term is a mean over rows, so the criterion must be one too. Use "
            "reduction='mean', and set their balance with adversarial_weight."
        )


def _has_term(output: object) -> bool:
    return isinstance(output, dict) and "adversarial_loss" in output and "y_pred" in output


def _real_and_fake(y: UserData, y_pred: Nested) -> tuple[torch.Tensor, torch.Tensor]:
    """Give targets and outputs one shape and type, so that only their values tell them apart."""
    if not isinstance(y, torch.Tensor):
        got = "None" if y is None else f"a {type(y).__name__}"
        raise ValueError(f"The critic compares outputs with one array of targets, but y is {got}.")
    real = y if y.ndim > 1 else y[:, None]
    fake = main_output(y_pred)
    if fake.shape != real.shape:
        same_axes = [n for n in fake.shape if n != 1] == [n for n in real.shape if n != 1]
        if not same_axes and fake.shape != real.flatten(1).shape:
            raise ValueError(
                f"The critic compares real rows of shape {tuple(y.shape[1:])} with the module's "
                f"rows of shape {tuple(fake.shape[1:])}. Make the module return the real rows' "
                "shape; one-hot encode class labels."
            )
        fake = fake.reshape(real.shape)
    if fake.dtype != real.dtype:
        dtype = torch.promote_types(fake.dtype, torch.float32)
        real = real.to(dtype)
        fake = fake.to(dtype)
    return real, fake
