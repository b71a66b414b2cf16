"""An ensemble's `save`, `load` and `trim`."""

import math
import os
from collections.abc import Mapping
from typing import Any, BinaryIO, Self

from sklearn.base import clone

from netwrap._storage import entries, file, form, plain
from netwrap._storage.fingerprint import fingerprint
from netwrap._storage.form import State


class StoringEnsemble:
    """The methods that write and read an ensemble's file."""

    estimators_: list[Any]
    get_params: Any

    def _members(self) -> list[Any]:
        raise NotImplementedError

    def _template(self) -> Any:
        raise NotImplementedError

    def save(
        self,
        path: str | os.PathLike[str] | BinaryIO,
        *,
        training_state: bool = True,
        frozen: bool = True,
    ) -> None:
        """Write all members to one file, which is replaced only once the new one is whole.

        Parameters
        ----------
        path : str, path-like or binary file object
        training_state, frozen : bool, default=True
            As for a net's ``save``.
        """
        nets, params = self._members(), self.get_params(deep=False)
        if not nets[0]._fitted().is_main:
            return
        # A built-in recipe is stored whole with each member, as a later release may have another.
        given = params["estimator"].get_params() if "estimator" in params else {}
        shared = plain.for_file(given)["params"]
        members = []
        for net in nets:
            own = net._stored_params()
            fold = {"valid_split": own.pop("valid_split")}  # as long as the training data
            own = plain.for_file(own)["params"]
            own |= plain.for_file(fold, math.inf)["params"] if training_state else {}
            own = {k: x for k, x in own.items() if fingerprint(x) != fingerprint(shared.get(k, ()))}
            members.append({**net._describe(training_state, frozen), "params": own})
        state = {
            "estimator": plain.for_estimator(self, params, not frozen),
            "members": members,
            "n_members": len(members),  # the parameter may have been set since the fit
        }
        if (oof := vars(self).get("oof_prediction_")) is not None:  # not in a class of the user's
            kind: Any = tuple if isinstance(oof, tuple) else dict
            state["oof_prediction"] = kind(oof) if isinstance(oof, tuple | Mapping) else oof
        file.write(state | self._own_state(), path, small=not frozen)

    def load(self, path: str | os.PathLike[str] | BinaryIO) -> Self:
        """Take the members from a file that `save` wrote. `netwrap.load` builds the ensemble too.

        Parameters
        ----------
        path : str, path-like or binary file object

        Returns
        -------
        self

        Raises
        ------
        ValueError
            As for a net's ``load``. The ensemble is then unchanged.
        """
        return self._restore(file.read(path), file.name_of(path))

    def trim(self) -> Self:
        """Drop the members' optimizers, callbacks and gradients, as for a small pickle.

        Returns
        -------
        self
        """
        for net in self._members():
            net.trim()
        return self

    def _own_state(self) -> State:
        """Return what a subclass has learned beside its members."""
        return {}

    def _restore(self, content: State, path: str) -> Self:
        if "members" not in content:
            raise form.mismatch(path, "it holds a single net. Open it with netwrap.load")
        template, nets = self._template(), []
        with entries.reading(path, ValueError):
            members = list(content["members"])
            # Format 2 does not say how many members it was saved with.
            if content["netwrap_format"] > 2 and len(members) != content["n_members"]:
                raise ValueError(f"it holds {len(members)} of {content['n_members']} members")
            share = {"n_bytes": content["n_bytes"] // len(members)}
            states = [{"netwrap_format": content["netwrap_format"], **x, **share} for x in members]
            own = [{k: plain.decode(x) for k, x in each["params"].items()} for each in members]
            kind, wanted = states[0]["task"]["kind"], template._new_task(template.get_params()).kind
        if {kind, wanted} == {"classification", "regression"}:
            raise form.mismatch(path, f"it holds a {kind} model, unlike {type(self).__name__}")
        for state, params in zip(states, own, strict=True):
            params.pop("device", None)
            nets.append(clone(template).set_params(**params)._restore(state, path))
        self.estimators_ = nets
        vars(self).pop("oof_prediction_", None)
        if "oof_prediction" in content:
            self.oof_prediction_ = content["oof_prediction"]
        return self
