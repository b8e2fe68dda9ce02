"""Shows the weights of a list of experts as one tensor, without a copy.

Once, they move side by side into one block of memory. Each stays the parameter that it was, so
optimizers and checkpoints go on as before.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import paddle
from paddle import Tensor

from ..._extension.python_gradient import with_gradient


class ExpertWeights:
    """One projection's weight in each expert. It is made anew for each call."""

    def __init__(self, parameters: Sequence[Any]) -> None:
        self.parameters = parameters
        self._are_stacked = _are_stacked(parameters)

    def can_stack(self) -> bool:
        """Tell whether `stacked` may be called. It must not undo any sharing of their memory."""
        if self._are_stacked:
            return True
        first = self.parameters[0]
        alike = all(
            _is_dense(p)
            and (p.shape, p.dtype) == (first.shape, first.dtype)
            and p.place._equals(first.place)
            and not p._offset()
            for p in self.parameters
        )
        return alike and len({p.data_ptr() for p in self.parameters}) == len(self.parameters)

    def stacked(self) -> Tensor:
        """Return `paddle.stack(parameters)` over their own memory, with gradients."""
        if not self._are_stacked:
            with paddle.no_grad(), paddle.amp.auto_cast(False):
                block = paddle.stack(list(self.parameters))
            for number, parameter in enumerate(self.parameters):
                block._slice(number, number + 1)._share_buffer_to(parameter)
        whole, first = Tensor(), self.parameters[0]
        first._share_buffer_to(whole)
        whole.get_tensor()._set_dims([len(self.parameters), *first.shape])
        return with_gradient("moe", "moe_experts", self.parameters, [whole], paddle.unbind)[0]


def _is_dense(parameter: Any) -> bool:
    return parameter is not None and parameter._is_initialized() and parameter.is_contiguous()


def _are_stacked(parameters: Sequence[Any]) -> bool:
    first, last = parameters[0], parameters[-1]
    if not (_is_dense(first) and _is_dense(last) and first._is_shared_buffer_with(last)):
        return False
    start, step = first.data_ptr(), first.size * first.element_size()
    addresses = [p is not None and p.data_ptr() for p in parameters]
    return addresses == list(range(start, start + len(parameters) * step, step))
