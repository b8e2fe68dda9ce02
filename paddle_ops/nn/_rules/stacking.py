"""Shows the weights of a list of experts as one tensor, without a copy.

Once, they move side by side into one block of memory. Each stays the parameter that it was, so
optimizers and checkpoints go on as before.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import paddle
from paddle import Tensor


def can_stack(parameters: Sequence[Tensor]) -> bool:
    """Tell whether `stacked` may take them. It must not undo another's sharing of their memory."""
    if _are_stacked(parameters):
        return True
    first = parameters[0]
    alike = all(
        p._is_initialized()
        and (p.shape, p.dtype) == (first.shape, first.dtype)
        and p.place._equals(first.place)
        for p in parameters
    )
    return alike and not any(p._offset() for p in parameters)


def stacked(parameters: Sequence[Tensor]) -> Tensor:
    """Return `paddle.stack(parameters)` over their own memory, with gradients."""
    if not _are_stacked(parameters):
        with paddle.no_grad(), paddle.amp.auto_cast(False):
            block = paddle.stack(list(parameters))
        for number, parameter in enumerate(parameters):
            block._slice(number, number + 1)._share_buffer_to(parameter)
    return _Stack.apply(*parameters)


def _are_stacked(parameters: Sequence[Tensor]) -> bool:
    first = parameters[0]
    if not (first._is_initialized() and first._is_shared_buffer_with(parameters[-1])):
        return False
    start, step = first.data_ptr(), first.size * first.element_size()
    return [p.data_ptr() for p in parameters] == list(
        range(start, start + len(parameters) * step, step)
    )


class _Stack(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, *parameters: Tensor) -> Tensor:
        ctx.frozen = [parameter.stop_gradient for parameter in parameters]
        whole = Tensor()
        parameters[0]._share_buffer_to(whole)
        whole.get_tensor()._set_dims([len(parameters), *parameters[0].shape])
        return whole

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return tuple(None if frozen else own for own, frozen in zip(gradient.unbind(), ctx.frozen))
