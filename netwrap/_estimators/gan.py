"""The generative adversarial network."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Self

import numpy as np
import torch
from torch.optim import Adam
from torch.utils.data import DataLoader, Dataset

from netwrap._data.batch import Batch
from netwrap._data.batches import in_order
from netwrap._data.columns import to_numpy
from netwrap._data.inputs import Arrays
from netwrap._data.rows import Rows
from netwrap._data.source import Source
from netwrap._estimators.adversarial import AdversarialNet
from netwrap._estimators.signatures import (
    Callbacks,
    ComponentSpec,
    OptimizerSpec,
    RandomState,
    Scoring,
    Splitter,
    documented,
)
from netwrap._model import seeds
from netwrap._model.config import Config
from netwrap._model.inference import Outputs
from netwrap._model.parameters import COUNT
from netwrap._modules.mlp import MLP
from netwrap._tasks.generation import Generation, SlicedWasserstein
from netwrap._training.loop import Trainer
from netwrap._training.state import FitCall
from netwrap._utils.params import store_arguments
from netwrap._utils.types import Params, UserData
from netwrap._utils.workers import current_workers
from netwrap.distances import JensenShannon

# A generator of tanh units and a penalized critic both keep early training from collapsing.
_DEFAULTS: dict[str, tuple[type, Params]] = {
    "module": (MLP, {"hidden": (128, 128), "activation": "tanh"}),
    "critic": (MLP, {"hidden": (128, 128)}),
    "distance": (JensenShannon, {"penalty_weight": 0.3}),
}
_DEFAULT_BETAS = (0.0, 0.99)  # momentum makes the two networks circle each other
_MIN_STEPS = 3000  # for max_epochs="auto"; two networks settle more slowly than one
_SCORED_SAMPLES = 4096
_ROWS_READ_AT_ONCE = 1024  # by `score`


@documented
class NeuralNetGAN(AdversarialNet):
    """A generative adversarial network: learns to draw new rows like those of ``X``.

    ``fit`` and ``partial_fit`` take the rows to imitate as ``X``: one array, a frame or a dataset.
    They ignore ``y``, ``y_val`` and a dataset's labels.

    Parameters
    ----------
    module : class, function or torch.nn.Module, optional
        The generator, which maps standard normal noise of shape ``(n, latent_dim)`` to rows. Its
        ``in_features`` is ``latent_dim``, and its ``out_features`` the numbers in a row. By
        default an `MLP` with two tanh layers of 128, which trains on standardized columns.
    critic : class, function or torch.nn.Module, optional
        Gives each row one unbounded score. By default an `MLP` with two ReLU layers of 128.
    latent_dim : int, default=16
        The width of the noise.
    distance : class or instance, optional
        See `netwrap.distances`. By default ``JensenShannon(penalty_weight=0.3)``.
    optimizer : class, optional
        By default Adam with ``betas=(0, 0.99)``. A class that is named keeps its own defaults.
    critic_optimizer : class, optional
        The same, for the critic.
    criterion : class, instance or function, optional
        A further loss of the generator, ``criterion(fake, real)``. The rows are not paired.
    max_epochs : int or "auto", default="auto"
        ``"auto"`` is 20, or as many as give 3000 steps.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> gan = NeuralNetGAN(max_epochs=20, random_state=0).fit(load_iris().data)
    >>> gan.sample(100).shape
    (100, 4)
    """

    _generates = True
    _exported = ("sample",)

    def __init__(
        self,
        module: ComponentSpec = None,
        *,
        critic: ComponentSpec = None,
        latent_dim: int = 16,
        distance: ComponentSpec = None,
        criterion: ComponentSpec = None,
        optimizer: OptimizerSpec | None = None,
        lr: float | None = None,
        critic_optimizer: OptimizerSpec | None = None,
        critic_steps: int = 1,
        adversarial_weight: float = 1.0,
        param_groups: Sequence[tuple[str, Params]] | None = None,
        max_epochs: int | str = "auto",
        batch_size: int | None = 128,
        shuffle: bool = True,
        predict_batch_size: int | str | None = "auto",
        max_batches_per_epoch: int | None = None,
        valid_split: float | str | Splitter | None = "auto",
        validate_every_steps: int | None = None,
        scoring: Scoring = None,
        callbacks: Callbacks = None,
        accumulate_batches: int = 1,
        clip_grad_norm: float | None = None,
        device: str | torch.device = "auto",
        precision: str = "auto",
        input_dtype: str = "auto",
        allow_nan: bool = False,
        skip_checks: Sequence[str] | str | None = None,
        compile: bool | str = "auto",
        distributed: bool = False,
        random_state: RandomState = None,
        warm_start: bool = False,
        verbose: int = 0,
        **kwargs: object,
    ) -> None:
        store_arguments(self, locals())

    def initialize(self, X: UserData = None, y: UserData = None) -> Self:
        """Build the components without training, as for a generator that is already trained.

        Parameters
        ----------
        X, y : optional
            As for `fit`. ``X`` is needed where sizes come from the data.

        Returns
        -------
        self
        """
        return super().initialize(X, _targets(X))

    def evaluate(  # type: ignore[override]
        self, X: UserData, y: UserData = None, sample_weight: UserData = None
    ) -> dict[str, float]:
        """Measure the losses, the critic's distance and the ``scoring`` scores, on fixed noise.

        Parameters
        ----------
        X, y, sample_weight
            As for `fit`.

        Returns
        -------
        dict
        """
        return super().evaluate(X, _targets(X), sample_weight)

    def sample(self, n_samples: int = 1, *, random_state: RandomState = None) -> np.ndarray:
        """Draw new rows.

        Parameters
        ----------
        n_samples : int, default=1
        random_state : int, RandomState or None, default=None
            Fixes the noise. With ``None`` each call draws anew, from torch's global generator.

        Returns
        -------
        ndarray
            In the row shape and the units of ``X``.
        """
        COUNT.check("n_samples", n_samples)
        return self._generate(n_samples, random_state, lambda rows: rows)

    def score(self, X: UserData, y: UserData = None, sample_weight: UserData = None) -> float:
        """Return minus the sliced Wasserstein distance between ``X`` and samples; 0 is best.

        It needs no critic and draws fixed noise, so it compares any two GANs on the same ``X``.
        The columns of a table count in units of their standard deviation in ``X``.

        Parameters
        ----------
        X, y, sample_weight
            As for `fit`.

        Returns
        -------
        float
        """
        model = self._fitted()
        source = X if isinstance(X, Source) else model.source(X, _targets(X), sample_weight)
        rows = []
        weights = []
        for batch in in_order(source, _ROWS_READ_AT_ONCE, lambda batch: batch):
            rows.append(batch.y)
            if batch.weight is not None:
                weights.append(batch.weight)
        weight = to_numpy(torch.cat(weights)) if weights else None
        sliced = SlicedWasserstein(model.task.decode(torch.cat(rows)), weight)
        return -sliced.distance(self._generate(_SCORED_SAMPLES, 0, sliced.project))

    def valid_epoch(self, batches: Iterable[Batch]) -> dict[str, float]:
        """Run `valid_step` over the validation rows, on the same noise each time.

        Parameters
        ----------
        batches : iterable of Batch

        Returns
        -------
        dict
            The mean of each entry of the steps, which the history gets as ``valid_<name>``.
        """
        device = self._fitted().runtime.device
        with seeds.preserved_generators(device):
            seeds.seed_globals(current_workers().rank, device)
            return super().valid_epoch(batches)

    @contextlib.contextmanager
    def _set_up(self, data: FitCall, *, continued: bool) -> Iterator[Trainer]:
        data = replace(data, y=_targets(data.X), y_val=_targets(data.X_val))
        with super()._set_up(data, continued=continued) as trainer:
            yield trainer

    def _generate(
        self, n_rows: int, random_state: RandomState, convert: Callable[[np.ndarray], np.ndarray]
    ) -> np.ndarray:
        """Draw rows, and `convert` them a chunk at a time."""
        model = self._fitted()
        generator = torch.Generator()
        generator.manual_seed(seeds.draw_seed(random_state))
        shape = (n_rows, model.config.params["latent_dim"])
        noise = torch.randn(shape, generator=generator, dtype=model.runtime.dtype, device="cpu")
        return self._outputs(noise).join(lambda out: convert(model.task.predictions(out)))

    def _expected(self, method: str, X: UserData) -> np.ndarray:
        return self._predictions(X)

    def _outputs(self, X: UserData, dropout: bool = False) -> Outputs:
        """Run the generator on noise, which is what `forward` takes here."""
        model = self._ready()
        noise = model.reader.read(X)
        width = model.config.params["latent_dim"]
        if not isinstance(noise, Arrays) or noise.row_shapes != [(width,)]:
            raise ValueError(
                f"A GAN's forward takes an array of noise, of shape (n, latent_dim={width}). "
                "To draw rows, call sample."
            )
        noise.collate = None  # it is for the real rows
        schema = replace(model.schema, probed_shapes=noise.row_shapes)
        size = schema.chunk_rows(noise, self.predict_batch_size, self.batch_size)
        return model.run(noise, size, dropout)

    def _new_task(self, params: Params) -> Generation:
        return Generation(params["module"] is None, params["latent_dim"])

    def _config(self, params: Params) -> Config:
        for name in ("optimizer", "critic_optimizer"):
            if params[name] is None:
                params = {f"{name}__betas": _DEFAULT_BETAS, **params, name: Adam}
        config = super()._config(params)
        recipes = dict(config.recipes)
        recipes["module"] = replace(recipes["module"], sizes={"in_features": params["latent_dim"]})
        for name, (spec, settings) in _DEFAULTS.items():
            if params[name] is None:
                settings = {**settings, **recipes[name].settings}
                recipes[name] = replace(recipes[name], spec=spec, settings=settings)
        return replace(config, recipes=recipes, min_steps=_MIN_STEPS)


def _targets(X: UserData) -> UserData:
    """Return the rows of `X` as targets; a dataset gives them batch by batch instead."""
    data = X.data if isinstance(X, Rows) else X
    if isinstance(data, Mapping | tuple):
        raise TypeError(f"A GAN imitates one array of rows, but X is a {type(data).__name__}.")
    return None if isinstance(data, Dataset | DataLoader) else data
