"""What takes the place of a parameter that a file lacks, and that only training needs."""

from typing import NoReturn

from torch import nn

from netwrap._utils.types import Params


class Absent:
    """The value of such a parameter. A net with one predicts, and refuses to train."""

    def __init__(self, name: str, what: str) -> None:
        self.name = name
        self.what = what  # how the file describes the value that it could not hold

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        """Refuse to serve as a loss or a scorer."""
        raise _error([self])

    def __repr__(self) -> str:
        return f"<not in the file: {self.what}>"


class AbsentLoss(nn.Module):
    """The criterion with which the model is built."""

    def __init__(self, absent: Absent) -> None:
        super().__init__()
        self.absent = absent

    def forward(self, *args: object) -> NoReturn:
        self.absent()


class AbsentGaussianLoss(nn.GaussianNLLLoss):
    """As `AbsentLoss`, for a module whose outputs are a mean and a spread."""

    def __init__(self, absent: Absent) -> None:
        super().__init__()
        self.absent = absent

    def forward(self, input: object, target: object, var: object) -> NoReturn:
        self.absent()


def find(value: object) -> Absent | None:
    """Return what says that a parameter is absent; the criteria of heads are in a dict."""
    candidates = value.values() if type(value) is dict else [value]
    for candidate in candidates:
        if isinstance(candidate, Absent):
            return candidate
    return None


def refuse_absent(params: Params) -> None:
    """Raise an error that names all absent parameters, if there are any."""
    found = [find(value) for value in params.values()]
    absent = [each for each in found if each is not None]
    if absent:
        raise _error(absent)


def _error(absent: list[Absent]) -> ValueError:
    listed = ", ".join(f"{each.name} ({each.what})" for each in absent)
    arguments = ", ".join(f"{each.name}=..." for each in absent)
    return ValueError(
        f"This estimator was loaded from a file that does not hold {listed}. It predicts; to "
        f"train or evaluate it, call netwrap.load(path, {arguments}) with what it was trained "
        "with, or with what is to take its place."
    )
