"""Paddle's channel norm layers, with their arguments and checkpoints, on the fused kernels.

Each also takes the keyword `activation`, and needs nothing that a stock layer lacks, so that
`convert` can change that one's class in place.
"""

from __future__ import annotations

from typing import Any

import paddle
from paddle import Tensor

from . import _like_stock

_ACTIVATIONS = (None, "relu", "silu")


def _instance_norm(layer: Any, x: Tensor) -> Tensor:
    layer._check_input_dim(x)
    return _like_stock.instance_norm(
        x, layer.scale, layer.bias, layer._epsilon, layer._data_format, layer._activation
    )


def _batch_norm(layer: Any, x: Tensor) -> Tensor:
    layer._check_input_dim(x)
    return _like_stock.batch_norm(
        x,
        layer._mean,
        layer._variance,
        layer.weight,
        layer.bias,
        layer.training,
        layer._momentum,
        layer._epsilon,
        layer._data_format,
        layer._use_global_stats,
        layer._activation,
    )


class _Activated:
    _activation: str | None = None

    def __init__(self, *arguments: Any, activation: str | None = None, **options: Any) -> None:
        if activation not in _ACTIVATIONS:
            raise ValueError(
                f"{type(self).__name__}: activation must be one of {_ACTIVATIONS}, "
                f"but is {activation!r}"
            )
        super().__init__(*arguments, **options)
        self._activation = activation


class GroupNorm(_Activated, paddle.nn.GroupNorm):
    """`paddle.nn.GroupNorm` on the fused kernels."""

    def forward(self, input: Tensor) -> Tensor:
        """Normalise each sample's groups of channels."""
        return _like_stock.group_norm(
            input,
            self.weight,
            self.bias,
            self._epsilon,
            self._num_groups,
            self._data_format,
            self._activation,
        )


class InstanceNorm1D(_Activated, paddle.nn.InstanceNorm1D):
    """`paddle.nn.InstanceNorm1D` on the fused kernels."""

    def forward(self, input: Tensor) -> Tensor:
        """Normalise each channel of each sample."""
        return _instance_norm(self, input)


class InstanceNorm2D(_Activated, paddle.nn.InstanceNorm2D):
    """`paddle.nn.InstanceNorm2D` on the fused kernels."""

    def forward(self, input: Tensor) -> Tensor:
        """Normalise each channel of each sample."""
        return _instance_norm(self, input)


class InstanceNorm3D(_Activated, paddle.nn.InstanceNorm3D):
    """`paddle.nn.InstanceNorm3D` on the fused kernels."""

    def forward(self, input: Tensor) -> Tensor:
        """Normalise each channel of each sample."""
        return _instance_norm(self, input)


class BatchNorm1D(_Activated, paddle.nn.BatchNorm1D):
    """`paddle.nn.BatchNorm1D` on the fused kernels."""

    def forward(self, input: Tensor) -> Tensor:
        """Normalise each channel over the batch, or by the running statistics."""
        return _batch_norm(self, input)


class BatchNorm2D(_Activated, paddle.nn.BatchNorm2D):
    """`paddle.nn.BatchNorm2D` on the fused kernels."""

    def forward(self, input: Tensor) -> Tensor:
        """Normalise each channel over the batch, or by the running statistics."""
        return _batch_norm(self, input)


class BatchNorm3D(_Activated, paddle.nn.BatchNorm3D):
    """`paddle.nn.BatchNorm3D` on the fused kernels."""

    def forward(self, input: Tensor) -> Tensor:
        """Normalise each channel over the batch, or by the running statistics."""
        return _batch_norm(self, input)
