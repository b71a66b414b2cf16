"""What the tests of the checks share."""

import contextlib
import re

import pytest

from tests.support import stack

QUIET = pytest.mark.filterwarnings(
    "error::netwrap.NetwrapWarning", "ignore::sklearn.exceptions.ConvergenceWarning"
)


@contextlib.contextmanager
def refused(name, cause=""):
    """Expect the error of one check, which ends with its name."""
    with pytest.raises(ValueError, match=cause) as caught:
        yield
    assert re.search(rf"skip_checks=\['{name}'\]$", str(caught.value)), caught.value


def one(*last):
    """A module with a single output."""
    return stack(*last, out_features=1)


def own(function):
    """Hide one of torch's losses in a function of the user's."""
    return lambda output, y: function(output, y)
