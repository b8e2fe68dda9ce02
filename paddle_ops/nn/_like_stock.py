"""What the drop-in norm layers call: the fused kernel where it agrees with Paddle, else Paddle's.

They take tensors and constants, not the layer, so that `to_static` records each as one call and
the choice is made on the graph's own values.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import paddle
from paddle import Tensor
from paddle.base.core import use_layout_autotune
from paddle.nn import functional as stock
from paddle.nn.layer.layers import LayerObjectHelper

from .. import functional as fused
from .._extension.versions import auto_cast_dtype, dtype_name, is_distributed, traced_as_one_call
from ._auto_cast import stock_dtype

CHANNEL_LAST = ("NLC", "NHWC", "NDHWC")
# From this many rows of an [N, C] input on, Paddle's batch norm has its own kernel, not cuDNN's.
_ROWS_BEYOND_CUDNN = 10240
_MOST_AXES = 5  # of the fused channel norms

_Norm = Callable[[Tensor], Tensor]
_in_dynamic_mode = paddle.in_dynamic_mode


@traced_as_one_call
def layer_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, epsilon: float, shape: list[int]
) -> Tensor:
    """Return what `paddle.nn.LayerNorm` does."""
    return _fused_or_stock(
        "layer_norm",
        x,
        (weight, bias),
        lambda x: fused.layer_norm(x, weight, bias, epsilon, normalized_shape=shape),
        lambda x: stock.layer_norm(x, shape, weight, bias, epsilon),
    )


@traced_as_one_call
def group_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    epsilon: float,
    groups: int,
    data_format: str,
    activation: str | None = None,
) -> Tensor:
    """Return what `paddle.nn.GroupNorm` does."""

    def stock_norm(x: Tensor) -> Tensor:
        # Paddle 2.6 has the layer, but no function.
        layer = SimpleNamespace(weight=weight, bias=bias, _helper=LayerObjectHelper("group_norm"))
        layer._epsilon, layer._num_groups, layer._data_format = epsilon, groups, data_format
        return _activated(paddle.nn.GroupNorm.forward(layer, x), activation)

    return _fused_or_stock(
        "group_norm",
        x,
        (weight, bias),
        lambda x: fused.group_norm(
            x, groups, weight, bias, epsilon, data_format=data_format, activation=activation
        ),
        stock_norm,
    )


@traced_as_one_call
def instance_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    epsilon: float,
    data_format: str,
    activation: str | None = None,
) -> Tensor:
    """Return what Paddle's instance norm layers do, except that they ignore `data_format`."""

    def fused_norm(x: Tensor) -> Tensor:
        if x.ndim == 2:  # InstanceNorm1D takes [N, C], as planes of one value
            return fused.instance_norm(
                x.unsqueeze(2), weight, bias, epsilon, activation=activation
            ).squeeze(2)
        return fused.instance_norm(
            x, weight, bias, epsilon, data_format=data_format, activation=activation
        )

    if data_format in CHANNEL_LAST:
        return fused_norm(x)
    return _fused_or_stock(
        "instance_norm",
        x,
        (weight, bias),
        fused_norm,
        lambda x: _activated(
            stock.instance_norm(x, weight=weight, bias=bias, eps=epsilon), activation
        ),
    )


@traced_as_one_call
def batch_norm(
    x: Tensor,
    mean: Tensor,
    variance: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float,
    epsilon: float,
    data_format: str,
    use_global_stats: bool | None,
    activation: str | None = None,
) -> Tensor:
    """Return what Paddle's batch norm layers do, and update the running statistics as they do."""
    state: tuple[Any, ...] = (mean, variance, weight, bias)
    options: tuple[Any, ...] = (training, momentum, epsilon, data_format, use_global_stats)
    channel_axis = -1 if data_format in CHANNEL_LAST else 1

    def stock_norm(x: Tensor) -> Tensor:
        # Without a weight, Paddle does not check this, and writes past the running statistics.
        if x.shape[channel_axis] not in (mean.shape[0], -1):
            raise ValueError(
                f"batch_norm: x must have {mean.shape[0]} channels, but has shape {list(x.shape)}"
            )
        return _activated(stock.batch_norm(x, *state, *options), activation)

    unbiased = False
    if training if use_global_stats is None else not use_global_stats:
        sizes = list(x.shape)
        del sizes[channel_axis]
        # With one value for each channel, Paddle returns x. A graph has -1 for unknown sizes.
        if max(sizes) <= 1 and 0 not in sizes:
            return stock_norm(x)
        # cuDNN keeps the unbiased variance, and Paddle's own kernels the biased one.
        unbiased = _on_gpu(mean) and (len(sizes) > 1 or sizes[0] < _ROWS_BEYOND_CUDNN)
    return _fused_or_stock(
        "batch_norm",
        x,
        state,
        lambda x: fused.batch_norm(
            x, *state, *options, unbiased_running_var=unbiased, activation=activation
        ),
        stock_norm,
    )


def _activated(y: Tensor, activation: str | None) -> Tensor:
    return y if activation is None else getattr(stock, activation)(y)


def _fused_or_stock(
    operator: str,
    x: Tensor,
    parameters: Sequence[Tensor | None],
    fused_norm: _Norm,
    stock_norm: _Norm,
) -> Tensor:
    # Layout tuning hands over tensors whose memory is not in the order of their shape.
    if use_layout_autotune() if _in_dynamic_mode() else not _fits_graph(operator, x, parameters):
        return stock_norm(x)
    cast = x
    if auto_cast_dtype() is not None:
        dtype = stock_dtype(operator, x, parameters)
        if dtype is None:
            return stock_norm(x)
        if dtype != dtype_name(x.dtype):
            cast = x.astype(dtype)
    # The operator checks dtypes, ranks, places and distribution anyway, before it writes anything.
    try:
        return fused_norm(cast)
    except (TypeError, ValueError) as refusal:
        try:
            return stock_norm(x)
        except Exception as stock_refusal:
            raise refusal from stock_refusal


def _fits_graph(operator: str, x: Tensor, parameters: Sequence[Tensor | None]) -> bool:
    """Check what the operator may refuse only once the graph runs, when it is too late."""
    if any(is_distributed(tensor) for tensor in (x, *parameters)):
        return False
    if operator == "group_norm" and x.ndim > _MOST_AXES:
        return False
    if operator == "batch_norm" and is_half(parameters[0]):
        return False
    device = paddle.get_device()
    return device == "cpu" or (device.startswith("gpu") and dtype_name(x.dtype) != "float64")


def _on_gpu(tensor: Tensor) -> bool:
    if _in_dynamic_mode():
        return bool(tensor.place.is_gpu_place())
    return bool(paddle.get_device().startswith("gpu"))


def is_half(tensor: Tensor | None) -> bool:
    """Tell whether a tensor is float16 or bfloat16."""
    return tensor is not None and dtype_name(tensor.dtype) in ("float16", "bfloat16")
