"""Refusing wrong parameters, with a hint at what was meant."""

from collections.abc import Collection

from torch import nn
from torch.optim import SGD, Adam
from torch.utils.data import DataLoader

from netwrap import callbacks
from netwrap._checks.catalog import check_names
from netwrap._model.parameters import describe_parameter
from netwrap._modules.mlp import MLP
from netwrap._utils.errors import did_you_mean
from netwrap._utils.params import check_keywords, keywords, named_parameters, with_prefix
from netwrap._utils.types import Params

# The names of skorch, DataLoader and scikit-learn's MLP, for what is called otherwise here.
_ELSEWHERE = {
    "train_split": "valid_split",
    "iterator_train__shuffle": "shuffle",
    "iterator_train__batch_size": "batch_size",
    "iterator_valid__batch_size": "predict_batch_size",
    "loader__shuffle": "shuffle",
    "loader__batch_size": "batch_size",
    "optimizer__param_groups": "param_groups",
    "predict_nonlinearity": "output",
    "iterator_train": "loader__<argument>",
    "iterator_valid": "loader__<argument>",
    "hidden_layer_sizes": "module__hidden",
    "alpha": "optimizer__weight_decay",
    "validation_fraction": "valid_split",
    **dict.fromkeys(("epochs", "n_epochs", "num_epochs", "max_iter"), "max_epochs"),
    **dict.fromkeys(("learning_rate", "learning_rate_init"), "lr"),
}


def check_params(estimator_type: type, params: Params, parts: Collection[str]) -> None:
    """Check names and values. `parts` are the names of the components and optimizers."""
    for name, value in params.items():
        _check_name(estimator_type, name, params, parts)
        describe_parameter(estimator_type, name).rule.check(name, value)
    check_names(params.get("skip_checks"))
    check_keywords("loader", DataLoader, with_prefix(params, "loader"))
    if params["lr"] is not None and "optimizer__lr" in params:
        raise ValueError(
            f"Both lr={params['lr']} and optimizer__lr={params['optimizer__lr']} are set, so one "
            "would do nothing. Give only one."
        )


def _check_name(estimator_type: type, name: str, params: Params, parts: Collection[str]) -> None:
    named = named_parameters(estimator_type)
    if name in _ELSEWHERE and name not in named:
        raise ValueError(f"Unknown parameter {name!r}. Use {_ELSEWHERE[name]!r}.")
    if "__" in name:
        _check_prefix(name, (*parts, "loader", "callbacks"))
    elif name not in named and name not in parts:
        hint = (
            _owner_hint(name, params, parts)
            or _callback_hint(name)
            or did_you_mean(name, [*named, *parts])
            or f" For the module's, write 'module__{name}'."
        )
        raise ValueError(f"Unknown parameter {name!r} for {estimator_type.__name__}.{hint}")


def _check_prefix(name: str, prefixes: Collection[str]) -> None:
    prefix, _, rest = name.partition("__")
    if prefix in prefixes:
        return
    if prefix in _ELSEWHERE:
        raise ValueError(
            f"Unknown parameter {name!r}. Use 'loader__{rest}', which also applies in "
            "validation and predict. To augment in training only, use callbacks.Augment."
        )
    choices = [f"{each}__{rest}" for each in prefixes]
    raise ValueError(f"Unknown parameter {name!r}.{did_you_mean(name, choices)}")


def _owner_hint(name: str, params: Params, parts: Collection[str]) -> str:
    """Say which component, optimizer or loader takes `name`, if one does."""
    candidates = {part: [params.get(part)] for part in parts}
    candidates["loader"] = [DataLoader]
    candidates["optimizer"] += [Adam, SGD]  # `momentum` is meant for one, whichever is set
    if params["module"] is None:
        candidates["module"] = [MLP]
    if params["criterion"] is None:
        candidates["criterion"] = [nn.CrossEntropyLoss]
    for prefix, builders in candidates.items():
        if any(callable(builder) and name in keywords(builder)[0] for builder in builders):
            return f" Use '{prefix}__{name}'."
    return ""


def _callback_hint(name: str) -> str:
    """Say which callback is called like `name`, or takes it, if one does."""
    kinds = {each.lower(): getattr(callbacks, each) for each in callbacks.__all__}
    kind = kinds.get(name.replace("_", ""))
    if kind is not None:
        return f" Use callbacks=[netwrap.callbacks.{kind.__name__}(...)]."
    for kind in (callbacks.EarlyStopping, *kinds.values()):  # the likeliest first
        if name in named_parameters(kind):
            return f" Use callbacks=[netwrap.callbacks.{kind.__name__}({name}=...)]."
    return ""
