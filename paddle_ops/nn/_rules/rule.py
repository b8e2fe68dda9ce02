"""A rule gives a class another `forward`, through a subclass that is made when it is needed."""

from __future__ import annotations

import functools
import hashlib
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import paddle
from paddle.nn import Layer


@dataclass(frozen=True, eq=False)
class Rule:
    """`forward` takes the layer first. `obstacle` gives a reason to leave one layer, or None."""

    forward: Callable[..., Any] | None
    obstacle: Callable[[Layer], str | None] | None = None
    # The fingerprint of each method that `forward` stands in for.
    written_for: Mapping[str, str] = field(default_factory=dict)

    def obstacle_in(self, layer: Layer) -> str | None:
        """Return why this layer must stay as it is, or None."""
        for name, expected in self.written_for.items():
            if name in vars(layer) or fingerprint(getattr(type(layer), name, None)) != expected:
                return f"its {name} is not the code that the rule was written for"
        return self.obstacle(layer) if self.obstacle else None


def left(reason: str) -> Rule:
    """Return the rule of a class that is known, and never converted."""
    return Rule(None, lambda layer: reason)


@functools.cache
def fingerprint(function: Any) -> str | None:
    """Return a digest of a function's source, or None if that is unknown."""
    try:
        # Any other wrapper may change the result.
        if function.__code__.co_filename == inspect.getfile(paddle.no_grad):
            function = function.__wrapped__
        source = inspect.getsource(function.__code__)
    except (AttributeError, OSError):
        return None
    return hashlib.sha256(source.encode()).hexdigest()[:12]


@functools.cache
def converted_class(stock: type, forward: Callable[..., Any]) -> type:
    """Return the subclass with this forward. It keeps the name, by which libraries find layers."""

    def reduce(layer: Layer, protocol: int) -> tuple[Any, ...]:
        return _new_layer, (stock, forward), layer.__getstate__()

    return type(stock.__name__, (stock,), {"forward": forward, "__reduce_ex__": reduce})


def _new_layer(stock: type, forward: Callable[..., Any]) -> Layer:
    return object.__new__(converted_class(stock, forward))
