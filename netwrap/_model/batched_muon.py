"""Muon with AdamW, in a form that steps all members of a pack at once."""

import operator
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.adamw import adamw
from torch.optim.optimizer import ParamsT

from netwrap._model.optimizer_rules import for_each

_MOMENTUM = 0.95
_RATE_FACTOR = 1.5  # of a matrix's step, over the group's `lr`
_NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)  # Muon's coefficients
_ITERATIONS = 4
_TINY = 1e-7
_adamw_options = operator.itemgetter("lr", "betas", "eps", "weight_decay")

Groups = Sequence[dict[str, Any]]  # one of each member
States = Sequence[list[dict[str, Tensor]]]  # of those groups' weights


class BatchedMuon(Optimizer):
    """Muon for the groups that set `orthogonalize`, and AdamW for the others.

    torch's `Muon` takes a matrix at a time, in bfloat16. For the small layers of a table module
    on a CPU, that costs more than the rest of the step.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float,
        betas: tuple[float, float],
        eps: float,
        weight_decay: float,
    ) -> None:
        options = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, {**options, "orthogonalize": False})

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """Take one step."""
        self.step_together([self])

    @classmethod
    @torch.no_grad()
    def step_together(cls, optimizers: Sequence[Self]) -> None:
        """Step optimizers whose parameters have the same shapes."""
        for groups in zip(*(optimizer.param_groups for optimizer in optimizers), strict=True):
            states = [o._states(group) for o, group in zip(optimizers, groups, strict=True)]
            if groups[0]["orthogonalize"]:
                _muon_step(groups, states)
            elif len({_adamw_options(group) for group in groups}) == 1:
                _adamw_step(groups, states)
            else:  # members with fewer rows are further on in their schedules
                for group, of_group in zip(groups, states, strict=True):
                    _adamw_step([group], [of_group])

    def _states(self, group: dict[str, Any]) -> list[dict[str, Tensor]]:
        states = [self.state[weight] for weight in group["params"]]
        for weight, state in zip(group["params"], states, strict=True):
            if not state:
                state["exp_avg"] = torch.zeros_like(weight)
                if not group["orthogonalize"]:
                    state["exp_avg_sq"] = torch.zeros_like(weight)
                    state["step"] = torch.zeros((), device=weight.device)
        return states


def _muon_step(groups: Groups, states: States) -> None:
    for position in range(len(groups[0]["params"])):
        weights = [group["params"][position] for group in groups]
        grads = torch.stack([weight.grad for weight in weights])
        momenta = [of_member[position]["exp_avg"] for of_member in states]
        momentum = torch.stack(momenta).lerp_(grads, 1 - _MOMENTUM)
        torch.unbind_copy(momentum, out=momenta)
        updates = _orthogonalized(grads.lerp_(momentum, _MOMENTUM))  # Nesterov's
        rates = updates.new_tensor([_RATE_FACTOR * group["lr"] for group in groups])
        for_each("mul_", weights, [1 - group["lr"] * group["weight_decay"] for group in groups])
        for_each("sub_", weights, list(updates.mul_(rates[:, None, None]).unbind()))


def _orthogonalized(matrices: Tensor) -> Tensor:
    """Bring the singular values of each matrix near 1."""
    a, b, c = _NEWTON_SCHULZ
    matrices = matrices / (torch.linalg.matrix_norm(matrices, keepdim=True) + _TINY)
    for _ in range(_ITERATIONS):
        gram = matrices @ matrices.mT
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        matrices = torch.baddbmm(matrices, factor, matrices, beta=a)
    return matrices


def _adamw_step(groups: Groups, states_by_group: States) -> None:
    group = groups[0]
    weights = [weight for each in groups for weight in each["params"]]
    states = [state for of_group in states_by_group for state in of_group]
    adamw(
        weights,
        [weight.grad for weight in weights],
        [state["exp_avg"] for state in states],
        [state["exp_avg_sq"] for state in states],
        [],
        [state["step"] for state in states],
        fused=weights[0].is_cpu or weights[0].is_cuda,
        amsgrad=False,
        beta1=group["betas"][0],
        beta2=group["betas"][1],
        lr=group["lr"],
        weight_decay=group["weight_decay"],
        eps=group["eps"],
        maximize=False,
    )
