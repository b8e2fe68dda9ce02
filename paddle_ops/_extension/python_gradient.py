"""Gives a gradient, written in Python, to results that were computed without recording."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import paddle
from paddle import Tensor

from .library import binding_of, uses_grad_node
from .versions import is_grad_enabled


def with_gradient(
    family: str,
    function: str,
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    backward: Callable[..., Sequence[Any]],
) -> tuple[Tensor, ...]:
    """Return the outputs as functions of the inputs. Any family's library serves.

    `backward` takes the outputs' gradients, and returns those of the inputs. It may run again after
    `retain_graph=True`. Errors name the public `function`.
    """
    if not is_grad_enabled() or all(tensor.stop_gradient for tensor in inputs):
        return tuple(outputs)
    if not uses_grad_node(family):
        return _by_py_layer(function, inputs, outputs, backward)
    unused = [(tensor.shape, tensor.dtype) for tensor in outputs]

    def run(*gradients: Tensor | None) -> tuple[Any, ...]:
        filled = (paddle.zeros(*own) if g is None else g for g, own in zip(gradients, unused))
        with paddle.no_grad():
            return tuple(backward(*filled))

    return binding_of(family).record_python(function, tuple(inputs), tuple(outputs), run)


def _by_py_layer(
    function: str,
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    backward: Callable[..., Sequence[Any]],
) -> tuple[Tensor, ...]:
    """A second backward through a `PyLayer` crashes the process, so a hook refuses it first."""
    frozen, has_run = [tensor.stop_gradient for tensor in inputs], False

    def run(*gradients: Tensor) -> tuple[Any, ...]:
        nonlocal has_run
        has_run = True
        return tuple(None if own else g for g, own in zip(backward(*gradients), frozen))

    def refuse_another(gradient: Tensor) -> None:
        if has_run:
            raise ValueError(
                f"{function}: with gradients by Paddle's registered operators, backward can pass "
                "here only once; add the losses up, and call it once"
            )

    results = _Recorded.apply(lambda: tuple(outputs), run, *inputs)
    for result in results:
        result.register_hook(refuse_another)
    return tuple(results)


class _Recorded(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, outputs: Callable[[], Any], run: Callable[..., Any], *_: Tensor) -> Any:
        ctx.run = run
        return outputs()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        return ctx.run(*gradients)
