"""What a file of format 1, which holds no parameters, shows of its estimator."""

from collections.abc import Mapping
from typing import Any

import torch

from netwrap._storage.form import State
from netwrap._storage.plain import TAG

_CLASSES = {
    "general": "NeuralNet",
    "classification": "NeuralNetClassifier",
    "generation": "NeuralNetGAN",
}
_ACTIVATIONS = ("ReLU", "GELU", "SiLU", "Tanh", "Sigmoid")


def infer_estimator(state: State, given: Mapping[str, Any]) -> State:
    """Return the entry that describes the estimator, as far as layers and optimizers tell."""
    kind, params = state["task"]["kind"], dict[str, Any]()
    others = sorted(state["layers"].keys() - {"module", "critic", "distance"})
    missing = dict.fromkeys(others, "a component")
    for name in sorted(state["layers"].keys() & {"module", "critic"}):
        settings = _mlp_settings(state["layers"][name], state["components"][name])
        spec = given.get(name)
        if settings is None and not any(key.startswith(f"{name}__") for key in given):
            missing[name] = "the class or instance; for an MLP with dropout, only its settings"
        elif spec is None or getattr(spec, "__name__", "") == "MLP":
            params |= {f"{name}__{key}": value for key, value in (settings or {}).items()}
            params |= {name: {TAG: "netwrap.MLP"}} if (name, kind) == ("critic", "general") else {}
    if kind == "generation" and "0.weight" in state["components"]["module"]:
        params["latent_dim"] = state["components"]["module"]["0.weight"].shape[1]
    has_weights = bool(state["components"].get("criterion"))
    missing["criterion"] = "one with weights" if has_weights else "None, if it was the default"
    params |= {"precision": "64"} if state["dtype"] == "torch.float64" else {}
    for name, optimizer in state["optimizers"].items():
        if name not in given and optimizer["kind"] in vars(torch.optim):
            params[name] = {TAG: f"torch.optim.{optimizer['kind']}"}
            params |= {f"{name}__{key}": value for key, value in optimizer["settings"].items()}
        else:
            missing[name] = optimizer["kind"]
        missing |= {"param_groups": "several groups"} if len(optimizer["groups"]) > 1 else {}
    if "optimizer__lr" in params:
        params["lr"] = params.pop("optimizer__lr")
    missing |= {"callbacks": ", ".join(state["callbacks"])} if state["callbacks"] else {}
    entry = {
        "class": "your subclass" if others else _CLASSES.get(kind, "NeuralNetRegressor"),
        "is_own": not others,
    }
    return entry | {"params": params, "missing": missing}


def _mlp_settings(layers: list[str], weights: Any) -> dict[str, Any] | None:
    """Read an `MLP` off its layers, if it has no others. A dropout rate is not in the file."""
    places = [str(place) for place in range(len(layers))]
    activations = set(layers[1::2])
    is_mlp = (
        list(getattr(weights, "_metadata", ())) == ["", *places]  # torch's list of all layers
        and list(weights) == [f"{at}.{key}" for at in places[::2] for key in ("weight", "bias")]
        and set(layers[::2]) == {"Linear"} == set(layers[-1:])
        and len(activations) <= 1
        and activations <= {*_ACTIVATIONS}
    )
    if not is_mlp:
        return None
    hidden = tuple(len(weights[f"{at}.bias"]) for at in places[:-1:2])
    return {"hidden": hidden} | ({"activation": layers[1].lower()} if hidden else {})
