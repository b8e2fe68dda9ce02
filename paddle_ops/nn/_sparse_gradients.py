"""Fits the rest of Paddle to the sparse gradient of an Engram table.

Left alone, most optimizers and `GradScaler` abort the process on one, `paddle.nn.utils`' clips
misread it, and `DataParallel` expects one only of an `Embedding`. So some of Paddle's functions are
wrapped, when the first sparse table is made. For other parameters they do what they did.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import paddle
from paddle import Tensor, optimizer
from paddle.amp.grad_scaler import AmpScaler
from paddle.base.framework import EagerParamBase

_ABLE = (optimizer.SGD, optimizer.Adam, optimizer.Momentum, optimizer.Adagrad, optimizer.RMSProp)


def adopt(table: Tensor) -> None:
    """Mark a parameter as a sparse table."""
    table.is_sparse_table = True
    _wrap_paddle()


@functools.cache
def _wrap_paddle() -> None:
    for owner, name, wrapper in (
        (optimizer.Optimizer, "_apply_optimize", _apply_optimize),
        (AmpScaler, "_unscale", _unscale),
        (paddle.DataParallel, "init_reducer", _init_reducer),
    ):
        setattr(owner, name, functools.partialmethod(wrapper, getattr(owner, name)))
    for name in ("clip_grad_norm_", "clip_grad_value_"):
        setattr(paddle.nn.utils, name, functools.partial(_clip, getattr(paddle.nn.utils, name)))
    # Paddle 3's clip_grad_norm_ reads this, also where it was imported by name before now.
    EagerParamBase.grad_ = property(
        lambda p: _merged_values(p) if _has_sparse_gradient(p) else Tensor.grad_.__get__(p),
        Tensor.grad_.__set__,
    )


def _has_sparse_gradient(parameter: Any) -> bool:
    if not getattr(parameter, "is_sparse_table", False):
        return False
    gradient = parameter._grad_ivar()
    return gradient is not None and gradient.is_selected_rows()


def _merged_values(table: Any) -> Tensor:
    """Add up the gradient's repeated rows, and return the memory of all its rows."""
    table._set_grad_ivar(paddle.nn.clip.merge_selected_rows(table._grad_ivar()))
    return table._grad_ivar()._get_tensor_from_selected_rows()


def _clip(stock: Callable[..., Any], parameters: Any, *arguments: Any, **options: Any) -> Any:
    parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    dense = [p for p in parameters if not _has_sparse_gradient(p)]
    rows = [_merged_values(p) for p in parameters if _has_sparse_gradient(p)]
    stand_ins = [SimpleNamespace(grad=values, grad_=values) for values in rows]
    result = stock([*dense, *stand_ins], *arguments, **options)
    for values, stand_in in zip(rows, stand_ins):
        if stand_in.grad is not values:  # Paddle 2.6 assigns a new tensor
            values.copy_(stand_in.grad, False)
    return result


def _groups_of(owner: Any) -> Iterator[dict[str, Any]]:
    groups = owner._param_groups or []
    yield from groups if groups and isinstance(groups[0], dict) else [{"params": groups}]


def _apply_optimize(self: Any, stock: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    for group in _groups_of(self):
        if not any(map(_has_sparse_gradient, group["params"])):
            continue
        if not isinstance(self, _ABLE) or getattr(self, "_use_multi_tensor", False):
            raise ValueError(
                f"Engram: this {type(self).__name__} cannot apply the table's sparse gradient; "
                "give the table an SGD of its own, or an Adam with lazy_mode=True"
            )
        if isinstance(group.get("grad_clip") or self._grad_clip, paddle.nn.ClipGradByValue):
            raise ValueError(
                "Engram: ClipGradByValue cannot clip the table's sparse gradient; clip by norm"
            )
    return stock(self, *arguments, **options)


def _unscale(self: Any, stock: Callable[..., Any], owner: Any) -> Any:
    parameters = [p for group in _groups_of(owner) for p in group["params"]] if self._enable else []
    tables = list(filter(_has_sparse_gradient, parameters))
    if not tables:
        return stock(self, owner)
    kept = owner._param_groups, owner._parameter_list
    owner._param_groups = owner._parameter_list = [
        p for p in parameters if not _has_sparse_gradient(p)
    ]
    try:
        stock(self, owner)
    finally:
        owner._param_groups, owner._parameter_list = kept
    for table in tables:
        values, overflowed = (
            [table._grad_ivar()._get_tensor_from_selected_rows()],
            paddle.to_tensor([False]),
        )
        paddle._legacy_C_ops.check_finite_and_unscale(values, self._scale, values, overflowed)
        self._found_inf = self._found_inf | overflowed
    return None


def _init_reducer(self: Any, stock: Callable[..., Any]) -> Any:
    """Meanwhile, each sparse table belongs to an `Embedding`, which the reducer finds first."""
    stand_ins = paddle.nn.LayerList()
    for parameter in self._layers.parameters():
        if getattr(parameter, "is_sparse_table", False):
            with paddle.LazyGuard():
                stand_ins.append(paddle.nn.Embedding(1, 1, sparse=True))
            stand_ins[-1].weight = parameter
    kept = self._sub_layers
    self._sub_layers = type(kept)(sparse_tables=stand_ins, **kept)
    try:
        return stock(self)
    finally:
        self._sub_layers = kept
