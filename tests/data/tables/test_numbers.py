import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.preprocessing import RobustScaler

from netwrap._data.tables.encoding import TableEncoding
from tests.data.tables.support import encode, learn, table

pytestmark = pytest.mark.filterwarnings("error")

VALUES = np.random.default_rng(0).lognormal(size=200)


def test_numbers_are_scaled_by_the_training_rows_and_clipped():
    values = np.where(np.arange(200) % 9, VALUES, np.nan)
    held = values.clip(np.nanmin(values[:120]), np.nanmax(values[:120]))
    scaled = np.nan_to_num(RobustScaler().fit(values[:120, None]).transform(held[:, None]))
    expected = np.column_stack([scaled / np.sqrt(1 + (scaled / 3) ** 2), np.isnan(values)])
    assert_allclose(encode(learn(values, rows=np.arange(120)), values), expected, atol=1e-12)


@pytest.mark.parametrize(("factor", "offset"), [(1, 1e10), (1e-30, 0), (1e200, 0)])
@pytest.mark.parametrize("values", [VALUES, VALUES * (VALUES > 3), VALUES > 3])
def test_the_unit_and_the_offset_do_not_matter(values, factor, offset):
    moved, expected = values * factor + offset, encode(learn(values), values)
    assert 0.9 < np.ptp(expected) < 6
    assert_allclose(learn(moved).transform(table(moved))[0], expected, atol=1e-4)


def test_an_outlier_neither_overflows_nor_squeezes_the_rest():
    values = np.append(VALUES / 100, 1.7e308)
    encoded = encode(learn(values), values)
    assert encoded[-1] == pytest.approx(3) and encoded[:-1].std() > 0.4


@pytest.mark.parametrize("column", [[5, 5, 5], [None] * 3, [0.3, 0.1 + 0.2, 0.3]])
def test_what_did_not_vary_is_always_zero(column):
    assert_array_equal(encode(learn(column), [5, 1e6, None]), np.zeros((3, 1)))


def test_an_empty_column_may_hold_anything_later():
    assert not encode(learn([np.nan] * 3), ["a", "b"]).any()


def test_a_gap_that_training_did_not_see_is_the_median():
    for encoding in learn([1, 2, 9]), learn([1, 2, 9, None], rows=[0, 1, 2]):
        assert_array_equal(*encode(encoding, [2, None]))


def test_infinity_names_its_column():
    with pytest.raises(ValueError, match="infinity in column 'x'"):
        learn([1, np.inf, 2], rows=[0, 2])
    with pytest.raises(ValueError, match="infinity in column 'x'"):
        encode(learn([1, 2]), [-np.inf])


@pytest.mark.parametrize(
    ("step", "count", "cycles"),
    [("h", 10, []), ("h", 99, ["day"]), ("D", 400, ["week", "year"]), ("7D", 99, ["year"])],
)
def test_dates_get_the_cycles_that_they_go_through(step, count, cycles):
    names = learn(pd.date_range("2020-01-01", periods=count, freq=step)).feature_names()
    assert names == ["x", *(f"x_{cycle}_{wave}" for cycle in cycles for wave in ("sin", "cos"))]


def test_cycles_follow_the_calendar():
    dates = pd.date_range("1965-01-01", periods=3000, freq="31h")
    encoded = encode(learn(dates), dates)
    assert (np.diff(encoded[:, 0]) > 0).all()
    turns = (
        dates.hour / 24,
        (dates.day_of_week - 3 + dates.hour / 24) / 7,
        dates.day_of_year / 365.25,
    )
    expected = [wave(2 * np.pi * turn) for turn in turns for wave in (np.sin, np.cos)]
    assert_allclose(encoded[:, 1:], np.transpose(expected), atol=0.04)


def test_a_time_zone_may_not_come_or_go():
    naive = pd.Series(pd.date_range("2020-01-01", periods=9))
    aware = naive.dt.tz_localize("UTC")
    for fitted, later in (naive, aware), (aware, naive):
        with pytest.raises(ValueError, match=r"'x' held dates with.*tz_localize"):
            encode(learn(fitted), later)
    assert_array_equal(
        encode(learn(naive), aware.dt.tz_localize(None)), encode(learn(aware), aware)
    )


def test_text_where_numbers_were_is_refused():
    with pytest.raises(ValueError, match=r"'x' held numbers in fit, .* text, such as 'n/a'"):
        encode(learn([1, 2]), ["1.5", "n/a"])


@pytest.mark.parametrize("name", ["id", "PassengerId", "user_ID", "Unnamed: 0", "rownames"])
def test_row_ids_are_ignored(name):
    X = table(np.random.default_rng(0).permutation(90)[:60], name)
    with pytest.warns(UserWarning, match=f"{name!r} is ignored"):
        assert not TableEncoding.learn(X).transform(X)[0].any()


@pytest.mark.parametrize(("name", "repeats"), [("year", 1), ("paid", 1), ("store_id", 2)])
def test_other_whole_numbers_are_kept(name, repeats):
    X = table(np.arange(60).repeat(repeats), name)
    assert len(np.unique(TableEncoding.learn(X).transform(X)[0])) == 60
