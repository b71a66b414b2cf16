"""``predict_proba`` on many rows and on one."""

import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import torch

from benchmarks.estimators import netwrap_net, sklearn_mlp, skorch_net
from benchmarks.harness import Target, Workload
from benchmarks.tasks import table_task

SINGLE_ROWS = 1000
CHUNK_ROWS = 2048


def bare_torch(module, X):
    # Chunks that stay in the cache beat one large pass.
    if len(X) > CHUNK_ROWS:
        starts = range(0, len(X), CHUNK_ROWS)
        return np.concatenate([bare_torch(module, X[i : i + CHUNK_ROWS]) for i in starts])
    with torch.no_grad():
        return module(torch.from_numpy(X)).softmax(1).numpy()


def exported(net, X):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    with tempfile.TemporaryDirectory() as folder:
        net.export(path := Path(folder, "net.onnx"), X[:1], "predict_proba")
        session = onnxruntime.InferenceSession(path, options)
    return lambda X: session.run(None, {"input": X})[0]


def all_rows(predict_proba, task, seed, watch):
    with watch:
        probabilities = predict_proba(task.X_test)
    return task.accuracy_of(probabilities)


def row_by_row(predict_proba, task, seed, watch):
    rows = list(task.X_test[:, None])
    with watch:
        probabilities = [predict_proba(row) for row in rows]
    return task.accuracy_of(np.concatenate(probabilities))


def first_test_rows(task, n_rows):
    return replace(task, X_test=task.X_test[:n_rows], y_test=task.y_test[:n_rows])


def workloads():
    # One batch order, so that all contenders end with the same weights up to rounding.
    task = replace(table_task(n_test=200_000), shuffle=False)
    net = netwrap_net(task, 0).fit(task.X, task.y)
    predictors = {
        "skorch": skorch_net(task, 0).fit(task.X, task.y).predict_proba,
        "scikit-learn's MLP": sklearn_mlp(task, 0).fit(task.X, task.y).predict_proba,
        "bare torch": partial(bare_torch, net.module_),
        "netwrap": net.predict_proba,
    }
    if hasattr(net, "export"):  # `benchmarks.against` also runs this with earlier checkouts
        predictors["onnxruntime, on netwrap's export"] = exported(net, task.X_test)
    few = first_test_rows(task, SINGLE_ROWS)
    no_slower = Target("netwrap", "scikit-learn's MLP", 1)
    yield Workload(
        "`predict_proba`: 200,000 rows, MLP 64-64",
        task,
        {name: partial(all_rows, predictor) for name, predictor in predictors.items()},
        [Target("netwrap", "skorch", 20), no_slower],
        warm_up_task=few,
        repeats=3,
    )
    yield Workload(
        "`predict_proba`: one row, MLP 64-64",
        few,
        {name: partial(row_by_row, predictor) for name, predictor in predictors.items()},
        [no_slower],
        repeats=3,
        calls=SINGLE_ROWS,
    )
