"""The torch functions that may run under `vmap`, and those that a pack runs in its own way.

`vmap` does not give every function the meaning that it has alone, so only those run that are known
to keep it.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from types import TracebackType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from netwrap._kernels import attention as cheaper_attention
from netwrap._kernels import dropout as cheaper_dropout
from netwrap._kernels.conditions import is_transformed
from netwrap._kernels.recurrent import gru_by_formula, lstm_by_formula
from netwrap._packs.attention import attention
from netwrap._packs.draws import NOISE_FUNCTIONS, Randomness
from netwrap._packs.dropout import dropout, factors_like, is_dropout, rates_of
from netwrap._packs.fits import Unpackable
from netwrap._packs.numbers import DifferingNumber
from netwrap._packs.replacements import REPLACEMENTS

# A function, a method or the getter of a property, as a `TorchFunctionMode` gets it.
TorchFunction = Callable[..., object]

# The known functions, beside those that torch tags as pointwise. Under `vmap`, a tensor has no
# `requires_grad` or hooks, so nothing that looks at autograd is here. `vmap` itself refuses to read
# a member's values (`item`), and random numbers that `ModuleFunctions` does not draw.
_KNOWN = """
    shape size dim ndim numel len dtype device is_floating_point is_nested is_cpu is_cuda item
    is_contiguous
    tolist bool int long float double to type type_as detach contiguous copy set_grad_enabled
    element_size itemsize promote_types result_type is_complex is_tensor layout index float_power
    tensor as_tensor arange linspace eye zeros ones full empty zeros_like ones_like full_like
    empty_like new_tensor new_zeros new_ones new_full new_empty zero fill
    view view_as reshape reshape_as flatten unflatten squeeze unsqueeze expand expand_as repeat tile
    repeat_interleave broadcast_to broadcast_tensors T mT t transpose swapaxes permute movedim flip
    roll cat concat concatenate stack hstack vstack split chunk unbind narrow select
    getitem setitem index_select gather take_along_dim scatter scatter_add masked_fill unfold pad
    tril triu diag diagonal diag_embed pixel_shuffle interpolate
    less greater arctan negative absolute special_expit special_logit
    radd rsub rmul rdiv rpow rmatmul and or xor invert iand ior floordiv floor_divide multiply
    divide subtract sum nansum mean nanmean prod std var std_mean var_mean median max min amax amin
    argmax argmin all any norm linalg_norm linalg_vector_norm logsumexp cumsum cumprod diff sort
    argsort topk matmul mm bmm mv dot outer addmm baddbmm einsum tensordot cdist linear bilinear
    conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d
    max_pool1d max_pool2d max_pool3d avg_pool1d avg_pool2d avg_pool3d adaptive_max_pool1d
    adaptive_max_pool2d adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d
    batch_norm group_norm instance_norm rms_norm local_response_norm normalize
    dropout dropout1d dropout2d dropout3d softmax log_softmax softmin relu6 leaky_relu prelu elu
    selu celu gelu glu mish softplus softsign log_sigmoid hardtanh hardswish hardsigmoid hardshrink
    softshrink tanhshrink threshold cosine_similarity pairwise_distance
    cross_entropy nll_loss binary_cross_entropy binary_cross_entropy_with_logits mse_loss
    l1_loss smooth_l1_loss huber_loss poisson_nll_loss multilabel_soft_margin_loss logcumsumexp
    hinge_embedding_loss cosine_embedding_loss triplet_margin_with_distance_loss trace
"""
# What may be applied to a padded tensor: the first cannot show the padding, and the second are
# harmless where they return the tensor itself.
_BLIND_TO_WIDTH = ("dim", "ndim", "len", "dtype", "device", "is_floating_point")
_MAY_DO_NOTHING = ("to", "float", "double", "type_as", "contiguous", "flatten")
_CHEAPER_ATTENTION: dict[TorchFunction, TorchFunction] = {
    F.scaled_dot_product_attention: cheaper_attention.scaled_dot_product_attention,
    F.multi_head_attention_forward: cheaper_attention.multi_head_attention,
}
_PLACE_OF_RATE: dict[TorchFunction, int] = {  # among the positional arguments
    F.scaled_dot_product_attention: 4,
    F.multi_head_attention_forward: 10,
}
_RECURRENT: dict[TorchFunction, TorchFunction] = {
    torch.gru: gru_by_formula,
    torch.lstm: lstm_by_formula,
}
# Calls a function of torch's, and leaves the mode on for the calls inside. Not in torch 2.11.
_redispatch = getattr(torch.overrides, "redispatch_function", None)


class KnownFunctions(TorchFunctionMode):
    """Refuses all other functions, at whichever step they are first called.

    An error counts even if the user's code catches it: alone, the member may not have had it.
    """

    _error: Exception | None = None

    def __torch_function__(
        self,
        func: TorchFunction,
        types: object,
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        try:
            return self._call(func, args, kwargs or {})
        except Exception as error:
            self._error = error
            raise

    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        super().__exit__(error_type, error, traceback)
        if error is None and self._error is not None:
            raise self._error

    def _call(
        self, function: TorchFunction, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> object:
        if function in REPLACEMENTS:
            return REPLACEMENTS[function](*args, **kwargs)
        if not _is_known(function):
            raise Unpackable(f"{_name_of(function)} is not known to act in a pack as it does alone")
        return function(*args, **kwargs)


class ModuleFunctions(KnownFunctions):
    """Also draws each member's random numbers, and hides the zeros in `padded` tensors."""

    def __init__(self, randomness: Randomness, padded: Sequence[Tensor]) -> None:
        super().__init__()
        self._randomness = randomness
        self._padded = padded
        self._rate: DifferingNumber | None = None  # of the attention that is running

    def _call(
        self, function: TorchFunction, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> object:
        result: object
        if is_dropout(function, args):
            result = dropout(self._randomness, function, *args, **kwargs)
        elif function in NOISE_FUNCTIONS:
            result = self._randomness.noise(function, args, kwargs)
        elif function in _CHEAPER_ATTENTION:
            result = self._attend(function, args, kwargs)
        elif function in _RECURRENT:
            result = self._recur(function, args)
        # The next two are how the code of `netwrap._kernels` runs for all members.
        elif function is is_transformed:
            result = False
        elif function is cheaper_dropout.factors_like:
            result = self._cheaper_factors(*args)
        else:
            result = super()._call(function, args, kwargs)
        if self._padded:
            self._check_padding(function, args, kwargs, result)
        return result

    def _attend(
        self, function: TorchFunction, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> object:
        """Take the way of a plain fit, as each way has its own masks."""
        if self._randomness.cheaper_kernels:
            result = self._attend_cheaply(function, args, kwargs)
            if result is not None:
                return result
        as_torch = dataclasses.replace(self._randomness, cheaper_kernels=False)
        if function is F.scaled_dot_product_attention:
            return attention(as_torch, *args, **kwargs)
        if _redispatch is None:
            return super()._call(function, args, kwargs)  # which refuses it
        with ModuleFunctions(as_torch, self._padded):
            return _redispatch(function, (), args, kwargs)

    def _attend_cheaply(
        self, function: TorchFunction, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> object:
        """Call the cheaper kernel. It gets one of the rates, and `_cheaper_factors` uses all."""

        plain_args = list(args)
        plain_kwargs = dict(kwargs)
        position = _PLACE_OF_RATE[function]
        rate = args[position] if position < len(args) else kwargs.get("dropout_p")
        if type(rate) is DifferingNumber and 0 <= rate < 1:
            self._rate = rate
            if position < len(args):
                plain_args[position] = max(rate.values)
            else:
                plain_kwargs["dropout_p"] = max(rate.values)
        try:
            with self:
                return _CHEAPER_ATTENTION[function](*plain_args, **plain_kwargs)
        finally:
            self._rate = None

    def _cheaper_factors(self, x: Tensor, p: float) -> Tensor:
        randomness = self._randomness
        rates = rates_of(randomness, p if self._rate is None else self._rate)
        rates = [float(rate) for rate in rates]
        return factors_like(randomness, x, rates, is_cheap=randomness.cheaper_kernels)

    def _recur(self, function: TorchFunction, args: tuple[Any, ...]) -> object:
        with self:
            result = _RECURRENT[function](*args)
        if result is None:
            raise Unpackable("a recurrent layer has projections, packed sequences or no gradients")
        return result

    def _check_padding(
        self,
        function: TorchFunction,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        result: object,
    ) -> None:
        """Refuse a call whose result may show the padding."""
        arguments: list[object] = []
        for argument in (*args, *kwargs.values()):
            if type(argument) in (list, tuple):  # as `torch.cat` takes them
                arguments.extend(argument)
            else:
                arguments.append(argument)
        padded_ids = {id(tensor) for tensor in self._padded}
        are_padded = [id(argument) in padded_ids for argument in arguments]
        if not any(are_padded):
            return

        name = _name_of(function)
        if function is F.linear and len(args) > 1 and are_padded[0] and are_padded[1]:
            return  # the zeros of the input meet those of the weight
        if name in _BLIND_TO_WIDTH or (name == "size" and args[1:] == (0,)):
            return
        if name in _MAY_DO_NOTHING and result is args[0]:
            return
        raise Unpackable(f"{name} is applied to inputs whose widths differ")


def _name_of(function: Any) -> str:
    """Return the name of a function, method or property, without underscores around it."""
    name = getattr(function, "__name__", repr(function))
    if name == "__get__":  # of a property
        name = function.__self__.__name__
    return str(name).strip("_")


@functools.lru_cache(1024)
def _is_known(function: TorchFunction) -> bool:
    name = _name_of(function)
    if name in _KNOWN.split():
        return True
    operator = getattr(torch.ops.aten, name, None)
    if operator is None or not hasattr(operator, "overloads"):
        return False
    overloads = [getattr(operator, overload) for overload in operator.overloads()]
    return any(torch.Tag.pointwise in overload.tags for overload in overloads)
