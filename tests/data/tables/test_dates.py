"""Dates as text give what pandas' own dates give, or an error."""

import datetime as dt

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from tests.data.tables.support import encode, learn

pytestmark = pytest.mark.filterwarnings("error")

DAYS = pd.Series(pd.date_range("1999-11-20", periods=60, freq="17D"))
MOMENTS = DAYS + pd.to_timedelta(np.arange(60) * 47, "min")
MONTHS = pd.Series(pd.date_range("2015", periods=30, freq="MS"))
# fmt: off
OF_DAYS = ["%Y-%m-%d", "%d.%m.%Y", "%m/%d/%Y", "%d/%m/%Y", "%-m/%-d/%y", "%Y/%m/%d", "%d %b %Y",
           "%B %-d, %Y", "%d-%b-%y", "%A, %d %B %Y", "%d-%m-%Y"]
OF_MOMENTS = ["%Y-%m-%dT%H:%M:%S", "%Y-%m-%d %H:%M", "%d.%m.%Y %H:%M:%S.%f", "%m/%d/%Y %-I:%M %p"]
# fmt: on
FORMS = [
    *((DAYS, form) for form in OF_DAYS),
    *((MOMENTS, form) for form in OF_MOMENTS),
    *((MONTHS, form) for form in ("%b-%Y", "%Y-%m", "%m/%Y", "%B %Y")),
    (MONTHS[:3], "%b-%Y"),
    (MOMENTS.dt.tz_localize("UTC"), "%Y-%m-%dT%H:%M:%SZ"),
    (MOMENTS.dt.tz_localize("UTC"), "%a, %d %b %Y %H:%M:%S GMT"),
    (MOMENTS.dt.tz_localize("UTC").dt.tz_convert("Europe/Berlin"), "%Y-%m-%d %H:%M:%S%z"),
]


@pytest.mark.parametrize(("dates", "form"), FORMS)
def test_text_is_read_as_the_dates_are(dates, form):
    dates = dates.where(dates.index != 1)
    text = dates.dt.strftime(form)
    expected = encode(learn(dates), dates)
    assert learn(text).describe()[0]["kind"] == "date"
    for fitted, later in (text, text), (text, dates), (dates, text):
        assert_array_equal(encode(learn(fitted), later), expected)
    for row in range(3):
        assert_array_equal(encode(learn(text), text[row : row + 1]), expected[row : row + 1])


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.lists(st.dates(dt.date(1975, 1, 1), dt.date(2035, 1, 1)), min_size=1, max_size=8),
    st.sampled_from(OF_DAYS),
)
def test_any_dates_are_read_right_or_refused(days, form):
    dates = pd.to_datetime(pd.Series(days))
    try:
        encoding = learn(dates.dt.strftime(form))
    except ValueError as error:
        assert "which may be" in str(error) and dates.dt.day.max() <= 12
    else:
        assert_array_equal(encode(encoding, dates), encode(learn(dates), dates))


def test_quarters_and_times_of_day():
    quarters = pd.period_range("2000", periods=30, freq="Q")
    times = MOMENTS.dt.time
    for text, clean in (quarters.astype(str), quarters), (MOMENTS.dt.strftime("%I:%M %p"), times):
        assert_array_equal(encode(learn(text), text), encode(learn(clean), clean))


def test_the_format_is_settled_in_fit():
    encoding = learn(DAYS.dt.strftime("%d/%m/%Y"))
    expected = encode(encoding, [dt.date(2001, 3, 2)] * 2)
    assert_array_equal(encode(encoding, ["02/03/2001", "2001-03-02"]), expected)
    with pytest.raises(ValueError, match=r"'x' had dates of the format '%d/%m/%Y'.*'03/25/2001'"):
        encode(encoding, ["02/03/2001", "03/25/2001"])
    with pytest.raises(ValueError, match=r"'x' holds dates such as '02/03/2001', which may be"):
        encode(learn(DAYS), ["02/03/2001"])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (MONTHS.dt.strftime("%d/%m/%Y"), "may be '%d/%m/%Y' or '%m/%d/%Y'"),
        (DAYS.dt.strftime("%b %d"), "without a clear year"),
        (DAYS.dt.strftime("%m/%d"), "without a clear year"),
        (DAYS[5:].dt.strftime("%m-%d"), "without a clear year"),
        (DAYS.dt.strftime("%d.%m."), "without a clear year"),
        (DAYS[25:].dt.strftime("%y/%m/%d"), "may be '%d/%m/%y' .*or '%y/%m/%d'"),
        (DAYS[25:].dt.strftime("%y-%b-%d"), "may be '%d %b %y' or '%y %b %d'"),
        (DAYS.dt.strftime("%G W%V"), "does not read"),
        (MOMENTS.dt.strftime("%a %b %d %H:%M:%S +0000 %Y"), "does not read"),
        (MOMENTS.dt.strftime("%a %b %e %H:%M:%S %Y"), "does not read"),
        (["1/31/58", "1/31/85"], "century"),
        (["25/01/2024", "01/25/2024"], "no format in common"),
        ([*DAYS.astype(str), "2001-02-30"], "'2001-02-30'"),
        ([*DAYS.astype(str), "soon"], "'soon'"),
        (["2024-01-31T10:00", "2024-01-31T10:00Z"], "mixes dates with"),
    ],
)
def test_what_is_open_is_refused(text, words):
    with pytest.raises(ValueError, match=f"'x' .*{words}"):
        learn(text)


def test_signs_for_a_missing_date_are_missing():
    text = DAYS.astype(str).where(DAYS.index > 1, pd.Series(["?", "unknown"]))
    dates = DAYS.where(DAYS.index > 1)
    assert_array_equal(encode(learn(text), text), encode(learn(dates), dates))


def test_weeks_are_dates_and_markets_are_not():
    mondays = pd.Series(pd.date_range("2023-01-02", periods=60, freq="7D"))
    weeks = mondays.dt.strftime("%G-W%V")
    assert_array_equal(encode(learn(weeks), weeks), encode(learn(mondays), mondays))
    markets = [f"Market {number:02}" for number in range(1, 31)] * 5
    assert learn(markets).describe()[0]["kind"] == "category"
