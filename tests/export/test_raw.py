"""`export(raw=True)`, served as the guide shows it: by onnxruntime alone."""

import io
import json

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest

from netwrap import (
    NeuralNetClassifier,
    NeuralNetEnsemble,
    NeuralNetRegressor,
    TabularClassifier,
    TabularMLP,
    TabularRegressor,
)
from netwrap._data.tables.encoding import TableEncoding
from netwrap._export.onnx_dates import seconds_of_dates
from netwrap._export.onnx_graph import Graph
from tests.data.tables.test_dates import FORMS
from tests.ensembles.tables.support import QUICK, X_NEW, X, Y, from_csv, labels


def as_read(frame):
    frame = frame.assign(zone=frame.index % 3, predict=frame["size"] > 50, id=frame.index)
    frame["day"] = frame["day"].where(frame.index % 50 > 0)
    return pd.read_csv(io.StringIO(frame.to_csv(index=False, date_format="%d.%m.%Y")))


def served(path, frame):
    session = onnxruntime.InferenceSession(path)
    feed = {}
    for wanted in session.get_inputs():
        column = frame[wanted.name]
        is_text = wanted.type == "tensor(string)"
        feed[wanted.name] = (
            column.fillna("").to_numpy(object) if is_text else column.to_numpy(float)
        )
    return session.run(None, feed)[0]


NET = NeuralNetRegressor(TabularMLP, categorical_features=["zone"], max_epochs=3)


@pytest.mark.filterwarnings("ignore:Column 'id' is ignored")
@pytest.mark.parametrize(
    ("model", "y", "method"),
    [
        (TabularClassifier(categorical_features=["zone"], **QUICK), labels(Y), "predict_proba"),
        (NET, Y, "predict"),
        (NeuralNetEnsemble(NET, 2, folds=True), Y, "predict"),
    ],
)
def test_the_file_predicts_from_raw_rows(tmp_path, model, y, method):
    path = tmp_path / "model.onnx"
    model.fit(as_read(X), y).export(path, as_read(X)[:1], method, raw=True)
    onnx.checker.check_model(path)
    new = as_read(X_NEW)
    new.loc[:3, "city"] = ["Rome", " lima ", "OSLO", None]
    new["zone"] = new["zone"].where(new.index % 7 > 0, pd.Series([9, np.nan] * 200))
    new.loc[5:7, "size"] = [1e9, -1e9, np.nan]
    np.testing.assert_allclose(served(path, new), getattr(model, method)(new), atol=1e-4)
    assert len(served(path, new[:1])) == 1
    metadata = json.loads(onnx.load(path).metadata_props[0].value)
    assert metadata["inputs"] == list(new)
    with pytest.raises(Exception, match="column 'day' needs dates of the format %d.%m.%Y"):
        served(path, new.assign(day="2020-01-31"))


def test_real_dates_are_seconds_and_a_table_may_lack_categories(tmp_path):
    path = tmp_path / "model.onnx"
    model = TabularRegressor(**QUICK).fit(X[["day"]], Y)
    model.export(path, X, raw=True)
    seconds = (X_NEW["day"] - pd.Timestamp(0)).dt.total_seconds()
    np.testing.assert_allclose(served(path, {"day": seconds}), model.predict(X_NEW), atol=1e-4)


@pytest.mark.parametrize(("dates", "form"), FORMS)
def test_dates_are_read_as_pandas_reads_them_or_fail(dates, form):
    text = dates.astype(str) if "%z" in form else dates.dt.strftime(form)
    (encoder,) = TableEncoding.learn(text.to_frame("x")).encoders
    graph = Graph("n")
    output = seconds_of_dates(graph, "x", "x", encoder.date_format, encoder.kind)
    value = onnx.helper.make_tensor_value_info
    ends = (
        [value("x", onnx.TensorProto.STRING, [None])],
        [value(output, onnx.TensorProto.DOUBLE, None)],
    )
    opsets = [onnx.helper.make_opsetid("", 20), onnx.helper.make_opsetid("ai.onnx.ml", 4)]
    whole = onnx.helper.make_graph(graph.nodes, "dates", *ends)
    model = onnx.helper.make_model(whole, opset_imports=opsets, ir_version=10)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    feed = {"x": np.array([*text, ""], object)}
    if any(part in form for part in ("%a", "%A", "%p")):
        with pytest.raises(Exception, match="needs dates of the format"):
            session.run(None, feed)
    else:
        expected = [*(each.timestamp() for each in dates), np.nan]
        np.testing.assert_array_equal(session.run(None, feed)[0], expected)


def test_what_no_file_can_hold_is_refused(tmp_path, blobs):
    path = tmp_path / "model.onnx"
    model = TabularRegressor(text_features=["city"], **QUICK).fit(X, Y)
    with pytest.raises(ValueError, match=r"free text, as in \['city'\]"):
        model.export(path, X, raw=True)
    with pytest.raises(ValueError, match=r"ends in \.onnx"):
        model.export(tmp_path / "model.pt2", X, raw=True)
    with pytest.raises(ValueError, match="table module"):
        NeuralNetClassifier().fit(*blobs).export(path, blobs[0], raw=True)
    worded = X.assign(day=X["day"].dt.strftime("%A, %d %B %Y"))
    with pytest.raises(ValueError, match="cannot read these dates as text.*to_datetime"):
        NeuralNetRegressor(TabularMLP, max_epochs=2).fit(worded, Y).export(path, worded, raw=True)
    assert not path.exists()


def test_fractions_of_seconds_and_categories_of_float32(tmp_path):
    path = tmp_path / "model.onnx"
    moments = pd.Series(pd.date_range("2024-01-31", periods=600, freq="250ms"))
    dose = np.float32([0.1, 0.2, 0.3])[np.arange(600) % 3]
    frame = pd.DataFrame({"at": moments.dt.strftime("%d.%m.%Y %H:%M:%S.%f"), "dose": dose})
    model = TabularRegressor(categorical_features=["dose"], **QUICK)
    model.fit(frame, 10 * dose + np.arange(600) / 200).export(path, frame, raw=True)
    for rows in frame, frame.assign(dose=dose.astype(float).round(1)):
        np.testing.assert_allclose(served(path, rows), model.predict(frame), atol=1e-4)


def test_the_linear_model_is_in_the_file(tmp_path):
    path = tmp_path / "model.onnx"
    meats = from_csv("modeldata", "meats")
    frame = meats.filter(like="x_").iloc[:, ::5]
    model = TabularRegressor(**QUICK).fit(frame, meats["fat"])
    model.export(path, frame, raw=True)
    frame.iloc[0, 3] = np.nan
    assert model.linear_share_ > 0
    np.testing.assert_allclose(served(path, frame), model.predict(frame), atol=1e-2)
