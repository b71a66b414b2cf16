"""The arguments of a table estimator's `fit`: checked, and with their tables encoded."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from netwrap._checks.pipelines import check_transformed, check_transformed_targets
from netwrap._checks.totals import check_totals
from netwrap._data.arguments import as_weights
from netwrap._data.rows import same_count
from netwrap._data.tables.encoding import Encoded, TableEncoding
from netwrap._ensembles.tables.held_out import HeldOut
from netwrap._ensembles.tables.splits import out_of_fold
from netwrap._ensembles.tables.training import Trained
from netwrap._estimators.base import BaseNet
from netwrap._tasks.general import ClassWeight, Task
from netwrap._utils.types import Params, State, UserData


def encode_tables(given: Mapping[str, UserData], params: Params) -> tuple[TableEncoding, State]:
    """Learn the encoding. Return it, and the arguments of `fit` with their tables encoded."""
    X = given["X"]
    check_totals(params, X, given["y"])
    encoding = TableEncoding.learn(X, params["categorical_features"], params["text_features"])
    encoded = encoding.transform(X)
    # Rows of weight 0 must not shape the encoding. A wrong length is refused later.
    weight = as_weights(given.get("sample_weight"))
    if weight is not None and len(weight) == len(encoded.numbers) and not weight.all():
        encoding = TableEncoding.learn(X, rows=np.flatnonzero(weight), like=encoding)
        encoded = encoding.transform(X)
    data = {**given, "X": tuple(encoded)}

    if "X_val" not in given:
        if "y_val" in given or "sample_weight_val" in given:
            raise ValueError("y_val or sample_weight_val came without X_val.")
        return encoding, data
    if "y_val" not in given:
        raise ValueError("X_val came without y_val.")
    if params["cv"] is not None or "groups" in given:
        raise ValueError("X_val takes the place of the folds. Leave out cv and groups, or it.")
    data["X_val"] = tuple(encoding.transform(given["X_val"]))
    check_transformed(params, X, given["X_val"], "X_val")
    check_transformed_targets(params, given["y"], given["y_val"])
    return encoding, data


@dataclass(frozen=True)
class FitData:
    """The arrays have the rows of `X`, and then those of any `X_val`."""

    encoding: TableEncoding
    arguments: State  # of `fit`, as `encode_tables` returns them
    targets: np.ndarray
    weight: np.ndarray  # in the loss
    sample_weight: np.ndarray  # without the classes' weights

    @classmethod
    def read(
        cls,
        encoding: TableEncoding,
        arguments: State,
        task: Task,
        class_weight: ClassWeight,
        as_matrix: Callable[[Task, np.ndarray], np.ndarray],
    ) -> Self:
        """Read the targets and the weights. The new `task` learns those of the training rows."""
        task.learn_names(arguments["y"])
        targets = []
        weights = []
        sample_weights = []
        for suffix in ("", "_val") if "X_val" in arguments else ("",):
            y = task.read(arguments[f"y{suffix}"])
            weight = as_weights(arguments.get(f"sample_weight{suffix}"))
            if weight is None:
                weight = np.ones(y.shape[0])
            lengths = [len(arguments[f"X{suffix}"][0]), y.shape[0], len(weight)]
            same_count(lengths, f"X{suffix}, y{suffix} and sample_weight{suffix}")
            if not suffix:
                task.learn(y, weight)
                task.weigh_classes(class_weight, y, weight)
            of_classes = task.class_weights(task.encode(y))
            targets.append(as_matrix(task, y))
            weights.append(weight if of_classes is None else weight * of_classes)
            sample_weights.append(weight)
        return cls(
            encoding,
            arguments,
            np.concatenate(targets),
            np.concatenate(weights).astype(np.float64),
            np.concatenate(sample_weights),
        )

    @property
    def n_rows(self) -> int:
        """The number of rows of `X`."""
        return len(self.arguments["X"][0])

    @property
    def training_weight(self) -> np.ndarray:
        """The weights of the rows of `X` in the loss."""
        return self.weight[: self.n_rows]

    def held_out(
        self, trained: Trained, predict: Callable[[BaseNet, Encoded], np.ndarray]
    ) -> HeldOut:
        """Let each member predict the rows that it has held out."""
        inputs = Encoded(*self.arguments["X"])
        splits = trained.splits
        if "X_val" in self.arguments:
            pairs = zip(inputs, self.arguments["X_val"], strict=True)
            inputs = Encoded(*map(np.concatenate, pairs))
            splits = splits[:1]  # they are all alike
        by_member = (
            predict(net, Encoded(*(part[split.held_out] for part in inputs)))
            for net, split in zip(trained.members, trained.splits, strict=True)
        )
        return HeldOut(
            inputs,
            self.encoding.cardinalities,
            self.encoding.is_clipped,
            self.targets,
            self.weight,
            self.sample_weight,
            out_of_fold(by_member, trained.splits, len(self.targets)),
            splits,
            is_trained_on=np.arange(len(self.targets)) < self.n_rows,
        )
