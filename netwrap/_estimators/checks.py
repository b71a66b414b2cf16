"""Refusing wrong parameters."""

import math
from collections.abc import Callable, Collection, Mapping
from numbers import Integral, Real
from typing import Any

import numpy as np
from torch import nn
from torch.optim import SGD, Adam
from torch.utils.data import DataLoader

from netwrap import callbacks
from netwrap._checks.names import check_names
from netwrap._model.runtime import PRECISIONS
from netwrap._modules.mlp import MLP
from netwrap._utils.errors import did_you_mean
from netwrap._utils.exports import is_own
from netwrap._utils.params import check_keywords, keywords, named_parameters, with_prefix

Rule = tuple[str, Callable[[Any], bool]]


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def _or(rule: Rule, *options: Any) -> Rule:
    text = " or ".join(filter(None, [rule[0], *map(repr, options)]))
    return text, lambda v: (isinstance(v, str | None) and v in options) or rule[1](v)


def _one_of(*options: str) -> Rule:
    return _or(("", lambda v: False), *options)


COUNT: Rule = (
    "a positive integer",
    lambda v: _is_number(v) and isinstance(v, Integral) and int(v) > 0,
)
_POSITIVE: Rule = "a positive number", lambda v: _is_number(v) and v > 0
_NOT_NEGATIVE: Rule = "a number of 0 or more", lambda v: _is_number(v) and v >= 0
_FLAG: Rule = "True or False", lambda v: isinstance(v, bool | np.bool_)
_SPLIT: Rule = (
    "a fraction between 0 and 1 or a scikit-learn splitter",
    lambda v: (_is_number(v) and 0 < v < 1) or (hasattr(v, "split") and not isinstance(v, str)),
)
_GROUPS: Rule = (
    "a list of (pattern, options) pairs",
    lambda v: (
        isinstance(v, list | tuple)
        and all(
            isinstance(p, list | tuple) and len(p) == 2 and isinstance(p[1], Mapping) for p in v
        )
    ),
)

_RULES: dict[str, Rule] = {
    "lr": _or(_NOT_NEGATIVE, None),
    "param_groups": _or(_GROUPS, None),
    "max_epochs": _or(COUNT, "auto"),
    "batch_size": _or(COUNT, None),
    "predict_batch_size": _or(COUNT, "auto", None),
    "max_batches_per_epoch": _or(COUNT, None),
    "valid_split": _or(_SPLIT, "auto", None),
    "validate_every_steps": _or(COUNT, None),
    "accumulate_batches": COUNT,
    "clip_grad_norm": _or(_POSITIVE, None),
    "precision": _or(("", lambda v: str(v) in PRECISIONS), "auto", *PRECISIONS),
    "input_dtype": _one_of("auto", "float", "keep"),
    "verbose": ("0, 1 or 2", lambda v: isinstance(v, Integral) and int(v) >= 0),
    **dict.fromkeys(("shuffle", "allow_nan", "compile", "distributed", "warm_start"), _FLAG),
    "output": _one_of("auto", "logits", "probabilities"),
    "class_weight": _or(("a dict", lambda v: isinstance(v, Mapping)), "balanced", None),
    "scale_target": _or(_FLAG, "auto"),
    "critic_steps": COUNT,
    "adversarial_weight": _NOT_NEGATIVE,
    "latent_dim": COUNT,
}

_LEVELS: Rule = (
    "a rising list of numbers between 0 and 1",
    lambda v: (
        np.ndim(v) == 1 and len(v) > 0 and all(map(_is_number, v)) and min(np.diff([0, *v, 1])) > 0
    ),
)
_LATER_RULES: dict[str, Rule] = {
    "quantiles": _or(_LEVELS, None),
    "ignore_label": _or(("a label", lambda v: isinstance(v, str) or _is_number(v)), None),
    "class_axis": _or(("1 or -1", lambda v: _is_number(v) and v in (1, -1)), "auto"),
    "loss_weights": _or(
        ("a dict of numbers of 0 or more", lambda v: _all_values(v, _NOT_NEGATIVE)), None
    ),
}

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


def check_params(cls: type, params: Mapping[str, Any], prefixes: Collection[str]) -> None:
    """Check names and values. `prefixes` are the names of the components and optimizers."""
    named, own = named_parameters(cls), own_parameters(cls)
    known = [*named, *prefixes]
    for name, value in params.items():
        prefix, separator, rest = name.partition("__")
        if name in _ELSEWHERE and name not in named:
            raise ValueError(f"Unknown parameter {name!r}. Use {_ELSEWHERE[name]!r}.")
        if separator and prefix not in (*prefixes, "loader", "callbacks"):
            if prefix in _ELSEWHERE:
                raise ValueError(
                    f"Unknown parameter {name!r}. Use 'loader__{rest}', which also applies in "
                    "validation and predict. To augment in training only, use callbacks.Augment."
                )
            choices = [f"{each}__{rest}" for each in (*prefixes, "loader", "callbacks")]
            raise ValueError(f"Unknown parameter {name!r}.{did_you_mean(name, choices)}")
        if not separator and name not in known:
            hint = _owner_hint(name, params, prefixes) or did_you_mean(name, known)
            hint = hint or f" For the module's, write 'module__{name}'."
            raise ValueError(f"Unknown parameter {name!r} for {cls.__name__}.{hint}")
        if name in _RULES and name in own:
            check_value(name, value, _RULES[name])
    check_keywords("loader", DataLoader, with_prefix(params, "loader"))
    if params["lr"] is not None and "optimizer__lr" in params:
        raise ValueError(
            f"Both lr={params['lr']} and optimizer__lr={params['optimizer__lr']} are set, so one "
            "would do nothing. Give only one."
        )


def check_later(params: Mapping[str, Any]) -> None:
    """Check the parameters that a subclass may also use in a sense of its own."""
    for name, rule in _LATER_RULES.items():
        check_value(name, params[name], rule)
    check_names(params["skip_checks"])


def _all_values(value: Any, rule: Rule) -> bool:
    return isinstance(value, Mapping) and all(map(rule[1], value.values()))


def _owner_hint(name: str, params: Mapping[str, Any], prefixes: Collection[str]) -> str:
    """Say which component, optimizer, loader or callback takes `name`, if one does."""
    stock: dict[str, list[Any]] = {
        "module": [MLP],
        "criterion": [nn.CrossEntropyLoss],
        "optimizer": [Adam, SGD],
    }
    for prefix in (*prefixes, "loader"):
        given = DataLoader if prefix == "loader" else params.get(prefix)
        specs = (
            [given, *stock.get(prefix, ())] if given is None or prefix == "optimizer" else [given]
        )
        if any(callable(spec) and name in keywords(spec)[0] for spec in specs):
            return f" Use '{prefix}__{name}'."
    kinds = {each.lower(): getattr(callbacks, each) for each in callbacks.__all__}
    if kind := kinds.get(name.replace("_", "")):
        return f" Use callbacks=[netwrap.callbacks.{kind.__name__}(...)]."
    for kind in (callbacks.EarlyStopping, *kinds.values()):
        if name in named_parameters(kind):
            return f" Use callbacks=[netwrap.callbacks.{kind.__name__}({name}=...)]."
    return ""


def own_parameters(cls: type) -> tuple[str, ...]:
    """List the parameters of the netwrap estimator that `cls` is, or is a subclass of."""
    return named_parameters(next(filter(is_own, cls.__mro__)))


def check_value(name: str, value: Any, rule: Rule) -> None:
    """Refuse a value that breaks `rule`."""
    if not rule[1](value):
        raise ValueError(f"{name} must be {rule[0]}, got {value!r}.")
