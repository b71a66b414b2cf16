# ruff: noqa
# fmt: off
from netwrap._model.perturbation import on_cpu, perturbed, under_stress, weights_to_perturb  # SHIM
from netwrap._model.snapshot import holding, ignoring_errors as ignoring_faults, preserved_attributes, preserved_state as undisturbed, preserved_weights  # SHIM
