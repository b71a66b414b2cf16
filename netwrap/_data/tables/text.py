"""A column of free text as numbers: TF-IDF, reduced by a truncated SVD."""

import base64
import functools
import unicodedata
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import numpy as np

from netwrap._data.tables.categories import FEW_LABELS, coded_share
from netwrap._data.tables.reading import MISSING, TableColumn

if TYPE_CHECKING:
    from sklearn.feature_extraction.text import TfidfVectorizer

MAX_CHARACTERS = 100_000  # of one cell
MAX_TEXT_COLUMNS = 20

_MOST_COVER = 0.8  # the share of rows whose whole text is frequent, in a column of free text
_MANY_LABELS = 100  # beside which the most frequent one does not count
_FEWEST_WORDS = 2  # on average; ids, codes and addresses on the web are one word
_WORDS_OF_PROSE = 8  # shorter text is read by its letters, which also serves text without spaces
_SAMPLE_SIZE = 300  # labels whose words are counted,
_COUNTED_CHARACTERS = 500  # in so much of each

# By scikit-learn's `analyzer`.
_NGRAMS = {"word": (1, 2), "char_wb": (2, 4)}
_MOST_COMPONENTS = {"word": 128, "char_wb": 32}
_FEWEST_COMPONENTS = 8
_TEXTS_PER_COMPONENT = 10
_MOST_TERMS = 10_000
# The terms and components are learned from a sample, and texts are transformed in blocks, each of
# at most so many characters. That bounds the memory.
_SAMPLE_CHARACTERS = {"word": 5_000_000, "char_wb": 1_000_000}
_SPREAD = 0.5  # the mean standard deviation of the outputs, near that of a scaled number


@dataclass(frozen=True)
class TextEncoder:
    """Gives a text's place along the main directions in which the training texts differ.

    The names of its fields are stored.
    """

    name: str | int
    analyzer: str
    width: int
    n_missing: int
    terms: tuple[str, ...] = ()
    idf: tuple[float, ...] = ()  # the weight of each term
    components: str = ""  # a (terms, width) matrix of float16 in base64, as JSON can hold that
    center: tuple[float, ...] = ()
    scale: float = 1.0

    @classmethod
    def lay_out(cls, name: str | int, labels: list[str], positions: np.ndarray) -> Self:
        """Decide on the kind of terms and the number of outputs, from all rows."""
        _refuse_long_text(name, labels)
        n_words = np.mean([len(label.split()) for label in _sample(labels)])
        analyzer = "word" if n_words >= _WORDS_OF_PROSE else "char_wb"
        width = max(_FEWEST_COMPONENTS, len(labels) // _TEXTS_PER_COMPONENT)
        n_missing = int(np.sum(positions == 0)) if labels[0] == MISSING else 0
        return cls(name, analyzer, min(width, _MOST_COMPONENTS[analyzer]), n_missing)

    def learn(self, column: TableColumn, rows: np.ndarray | slice) -> Self:
        """Take the terms and the components from the distinct texts of the training `rows`."""
        from sklearn.utils.extmath import randomized_svd  # slow to import

        labels, positions = column.labels()
        shuffled = np.random.default_rng(0).permutation(np.unique(positions[rows]))
        texts = self._blocks([labels[position] for position in shuffled])[0]
        # A term of one text alone could only be learned by heart, unless that is a category.
        min_df = 2 if len(texts) > FEW_LABELS else 1
        vectorizer = self._new_vectorizer(min_df=min_df, max_features=_MOST_TERMS)
        try:
            matrix = vectorizer.fit_transform(texts)
        except ValueError:  # no term is left
            return replace(self, terms=())

        _, values, directions = randomized_svd(matrix, self.width, n_iter=3, random_state=0)
        directions = directions[values > 1e-5 * values[0]]  # the others are rounding
        components = np.zeros((matrix.shape[1], self.width), "<f2")
        components[:, : len(directions)] = directions.T
        outputs = matrix @ components.astype(np.float32)
        spread = outputs[:, : len(directions)].std(0).mean()
        return replace(
            self,
            terms=tuple(vectorizer.get_feature_names_out().tolist()),
            idf=tuple(vectorizer.idf_.tolist()),
            components=base64.b64encode(components.tobytes()).decode(),
            center=tuple(outputs.mean(0).tolist()),
            scale=float(spread / _SPREAD) or 1.0,
        )

    @property
    def is_ignored(self) -> bool:
        """Whether the column is never read."""
        return not self.terms

    def names(self) -> list[str]:
        """Name the outputs."""
        return [f"{self.name}_{number}" for number in range(self.width)]

    def describe(self) -> dict[str, object]:
        """Say what the column has become."""
        if not self.terms:
            return {"kind": "ignored", "detail": "its texts have no term in common"}
        what = "words and word pairs" if self.analyzer == "word" else "groups of letters"
        return {"kind": "text", "detail": f"{len(self.terms):,} {what}, as {self.width} numbers"}

    def transform(self, column: TableColumn) -> np.ndarray:
        """Return the outputs, with a row for each of the column's."""
        if not self.terms:
            return np.zeros((len(column.data), self.width), np.float32)
        labels, positions = column.labels()
        _refuse_long_text(column.name, labels)
        blocks = [self._vectorizer.transform(x) @ self._matrix for x in self._blocks(labels)]
        outputs = np.concatenate(blocks)
        outputs -= np.array(self.center, np.float32)
        outputs /= self.scale
        return outputs[positions]

    def _blocks(self, texts: list[str]) -> list[list[str]]:
        ends = np.cumsum([len(text) for text in texts])
        numbers = ends // _SAMPLE_CHARACTERS[self.analyzer]
        starts = [0, *(1 + np.flatnonzero(np.diff(numbers)))]
        return [texts[a:b] for a, b in zip(starts, [*starts[1:], None], strict=True)]

    def _new_vectorizer(self, **options: object) -> "TfidfVectorizer":
        from sklearn.feature_extraction.text import TfidfVectorizer  # slow to import

        return TfidfVectorizer(
            analyzer=self.analyzer,
            ngram_range=_NGRAMS[self.analyzer],
            preprocessor=_normalized,
            sublinear_tf=True,
            dtype=np.float32,
            **options,
        )

    @functools.cached_property
    def _vectorizer(self) -> "TfidfVectorizer":
        vectorizer = self._new_vectorizer(vocabulary=self.terms)
        vectorizer.idf_ = np.array(self.idf, np.float32)
        return vectorizer

    @functools.cached_property
    def _matrix(self) -> np.ndarray:
        flat = np.frombuffer(base64.b64decode(self.components), "<f2")
        return flat.reshape(len(self.terms), self.width).astype(np.float32)


def is_free_text(labels: list[str], positions: np.ndarray) -> bool:
    """Tell whether a column holds several words a row, in too many ways to be categories."""
    if len(labels) <= FEW_LABELS:
        return False
    if np.mean([_count_words(label) for label in _sample(labels)]) < _FEWEST_WORDS:
        return False
    if len(labels) > _MANY_LABELS:  # most rows may say "No comment"
        counts = np.bincount(positions)
        first = int(labels[0] == MISSING)
        positions = positions[positions != first + counts[first:].argmax()]
    return coded_share(labels, positions) < _MOST_COVER


def _sample(labels: list[str]) -> list[str]:
    step = 1 + len(labels) // _SAMPLE_SIZE
    return [label[:_COUNTED_CHARACTERS] for label in labels[::step] if label != MISSING] or [""]


def _count_words(text: str) -> float:
    """Count the words without a digit. Chinese and Japanese have one in about two characters."""
    words = [word for word in text.split() if not any(map(str.isdigit, word))]
    n_wide = sum(unicodedata.east_asian_width(character) == "W" for character in text)
    return max(sum(any(map(str.isalpha, word)) for word in words), n_wide / 2)


def _normalized(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()


def _refuse_long_text(name: str | int, labels: list[str]) -> None:
    longest = max(map(len, labels))
    if longest > MAX_CHARACTERS:
        raise ValueError(
            f"Column {name!r} has a text of {longest:,} characters, and a cell may have "
            f"{MAX_CHARACTERS:,}. Cut the texts, as with column.str[:{MAX_CHARACTERS}]."
        )
