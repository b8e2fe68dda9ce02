"""What `Engram` remembers between calls: of one batch, or of a pool of requests."""

from __future__ import annotations

from dataclasses import dataclass

import paddle
from paddle import Tensor

from .._extension.replay import replay_frame
from ..functional.engram import read_slots, write_slots


def _scope() -> object:
    """Return the block of a graph that is being traced, or recompute's replay, or else None."""
    if paddle.in_dynamic_mode():
        return replay_frame()
    if paddle.framework.in_pir_mode():
        return paddle.pir.get_current_insertion_point().block()
    return paddle.static.default_main_program().current_block()


@dataclass
class EngramCache:
    """What one `Engram` layer remembers of a batch between calls. Start from `EngramCache()`."""

    history: Tensor | None = None  # [B, N - 1] canonical ids, oldest first
    conv_state: Tensor | None = None  # [B, S, d] or [B, S, G, d]
    _made_in = None

    def __post_init__(self) -> None:
        self._made_in = _scope()

    def _expect_usable_here(self) -> None:
        """A graph runs no Python assignments, and a replay runs them twice."""
        scope = _scope()
        if scope is None or scope is self._made_in:
            return
        if paddle.in_dynamic_mode():
            raise ValueError(
                "Engram: recompute is running this call again, but its cache has moved on since. "
                "Make the EngramCache inside the recomputed function, or keep the call out of it."
            )
        raise ValueError(
            "Engram: a static graph cannot update a cache from outside the traced function, loop "
            "or branch. Make the EngramCache inside, and pass its two tensors in and out."
        )


@dataclass
class EngramPool:
    """A cache with a slot for each request, updated in place. `Engram.new_pool` makes one."""

    history: Tensor  # [slots, N - 1]
    conv_state: Tensor  # [slots, S, d] or [slots, S, G, d]
    pad_id: int

    def reset(self, slots: Tensor) -> None:
        """Make these slots ready for new requests."""
        count = slots.shape[0]
        history = paddle.to_tensor(
            [[self.pad_id] * self.history.shape[1]], "int64", self.history.place
        )
        state = paddle.zeros([count, *self.conv_state.shape[1:]], self.conv_state.dtype)
        self._write(slots, history.expand([count, -1]), state)

    def _read(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        history, state = (
            read_slots("Engram", pool=pool, slots=slots)[0]
            for pool in (self.history, self.conv_state)
        )
        return history, state

    def _write(self, slots: Tensor, history: Tensor, state: Tensor) -> None:
        # The state first: its dtype may be refused.
        write_slots("Engram", pool=self.conv_state, slots=slots, rows=state)
        write_slots("Engram", pool=self.history, slots=slots, rows=history)
