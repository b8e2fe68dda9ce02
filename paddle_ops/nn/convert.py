"""Moves an existing model onto the fused operators, and back."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import paddle
from paddle.nn import Layer

from .._extension.versions import dtype_name, is_distributed
from ._rules import paddle_norms, paddleformers, ppdiffusers
from ._rules.rule import Rule, converted_class

_Model = TypeVar("_Model", bound=Layer)

_LIBRARIES_RULES = {**paddleformers.RULES, **ppdiffusers.RULES}
_users_rules: dict[type, Rule] = {}


def convert(model: _Model, *, verbose: bool = True) -> _Model:
    """Move the layers that have a rule onto the fused operators, in place, and return the model.

    Each layer stays the same object, so its parameters, statistics, hooks and mode are kept, and
    optimizers and checkpoints still fit. A converted layer still runs its stock operators for a
    call that the fused ones would treat differently. With `verbose` it prints what it did. Layers
    that it knows but leaves get a warning, and so does a model with nothing to convert.

    >>> import paddle
    >>> model = convert(paddle.nn.Sequential(paddle.nn.LayerNorm(8)))
    paddle_ops.nn.convert:
          1  LayerNorm  converted
    """
    _expect_layer("convert", model)
    outcomes: dict[tuple[str, str | None], list[str]] = {}
    conversions = []
    was_fused = False
    for name, layer in model.named_sublayers(include_self=True):
        if "_stock_class" in vars(layer) or isinstance(
            layer, tuple(paddle_norms.REPLACEMENTS.values())
        ):
            was_fused = True
        elif plan := _plan(layer):
            obstacle = plan if isinstance(plan, str) else None
            outcomes.setdefault((type(layer).__name__, obstacle), []).append(name or "the model")
            conversions += [] if obstacle else [(layer, plan)]

    # Before any change, since a warning may be raised as an error.
    for (kind, obstacle), (first, *others) in outcomes.items():
        if obstacle:
            more = f"; so too {len(others)} more" if others else ""
            warnings.warn(
                f"convert: left {first} ({kind}) as it is: {obstacle}{more}", stacklevel=2
            )
    if not conversions and not was_fused:
        cause = "could be converted" if outcomes else "has a rule; see paddle_ops.nn.register_rule"
        warnings.warn(
            f"convert: changed nothing, since no layer of this {type(model).__name__} {cause}",
            stacklevel=2,
        )
    for layer, fused_class in conversions:
        vars(layer)["_stock_class"] = type(layer)
        layer.__class__ = fused_class
    if verbose and outcomes:
        _print_table(outcomes)
    return model


def revert(model: _Model) -> _Model:
    """Undo `convert`, in place, and return the model."""
    _expect_layer("revert", model)
    for layer in model.sublayers(include_self=True):
        if "_stock_class" in vars(layer):
            layer.__class__ = vars(layer).pop("_stock_class")
    return model


def register_rule(
    layer_class: type,
    forward: Callable[..., Any],
    *,
    obstacle: Callable[[Layer], str | None] | None = None,
) -> None:
    """Make `convert` give `forward(self, ...)` to this class, and to subclasses that inherit.

    `obstacle(layer)` may return a reason to leave one layer as it is.
    """
    if not (isinstance(layer_class, type) and issubclass(layer_class, Layer)):
        raise TypeError(
            f"register_rule: layer_class must be a paddle.nn.Layer class, but is {layer_class!r}"
        )
    if not callable(forward):
        raise TypeError(
            f"register_rule: forward must be a function, but is {type(forward).__name__}"
        )
    if [*inspect.signature(forward).parameters][:1] != ["self"]:
        raise ValueError(
            "register_rule: forward's first parameter must be named self, as to_static needs"
        )
    _users_rules[layer_class] = Rule(forward, obstacle)


def _expect_layer(function: str, model: object) -> None:
    if not isinstance(model, Layer):
        raise TypeError(
            f"{function}: model must be a paddle.nn.Layer, but is {type(model).__name__}"
        )


def _plan(layer: Layer) -> type | str | None:
    """Return the layer's new class, or why it must stay as it is, or None if it has no rule."""
    stock: Any = type(layer)
    for base in stock.__mro__:
        rule = _users_rules.get(base) or _LIBRARIES_RULES.get(
            f"{base.__module__}.{base.__qualname__}"
        )
        if rule is None:
            continue
        if rule.forward is None:
            return rule.obstacle_in(layer)
        if stock.forward is not getattr(base, "forward", None):
            return f"it overrides the forward of {base.__name__}"
        return (
            _obstacle_in(layer) or rule.obstacle_in(layer) or converted_class(stock, rule.forward)
        )
    if isinstance(layer, paddle_norms.NORMS):
        return (
            paddle_norms.obstacle_in(layer)
            or _obstacle_in(layer)
            or paddle_norms.REPLACEMENTS[stock]
        )
    return None


def _print_table(outcomes: dict[tuple[str, str | None], list[str]]) -> None:
    width = max(len(kind) for kind, _ in outcomes)
    print("paddle_ops.nn.convert:")
    for (kind, obstacle), names in outcomes.items():
        print(f"{len(names):7}  {kind:{width}}  {f'left: {obstacle}' if obstacle else 'converted'}")


def _obstacle_in(layer: Layer) -> str | None:
    if "forward" in vars(layer):
        return "its forward has been replaced; convert before to_static"
    return next(filter(None, map(_parameter_obstacle, layer.parameters())), None)


def _parameter_obstacle(parameter: paddle.Tensor) -> str | None:
    if is_distributed(parameter):
        return "its parameters are distributed tensors"
    if not isinstance(parameter, paddle.Tensor) or not parameter._is_initialized():
        return None  # in a graph, or under LazyGuard, it has no place yet
    place = parameter.place
    if place.is_xpu_place() or place.is_custom_place():
        return f"paddle_ops has no kernels for {place}"
    if place.is_gpu_place() and dtype_name(parameter.dtype) == "float64":
        return "paddle_ops has no float64 kernels for the GPU"
    return None
