"""Sends rows to the ranks that own them, and answers back, by Paddle's collectives."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import Tensor

from .._extension.python_gradient import with_gradient


class Exchange:
    """One round trip. All ranks of the group make it together, forward and backward.

    This rank sends its first `counts[0]` rows to rank 0, the next `counts[1]` to rank 1, and so on.
    `layer` is "MoE" or "Engram", each of which has the family of that name.
    """

    def __init__(self, layer: str, counts: np.ndarray, group: Any, place: Any) -> None:
        everyones: list[Tensor] = []
        dist.all_gather(everyones, paddle.to_tensor(counts, "int64", place), group)
        self._layer, self._group = layer, group
        self._sent = counts.tolist()
        self._received = [own.tolist()[group.rank] for own in everyones]

    def send(self, *rows: Tensor) -> list[Tensor]:
        """Return, for each tensor, the rows that all ranks have sent here, in the ranks' order."""
        return self._travel(rows, self._sent, self._received)

    def answer(self, rows: Tensor) -> Tensor:
        """Take a row for each one received, and return one for each one sent."""
        return self._travel([rows], self._received, self._sent)[0]

    def _travel(self, rows: Sequence[Tensor], sent: list[int], received: list[int]) -> list[Tensor]:
        group, wanted = self._group, [not own.stop_gradient for own in rows]

        def backward(*gradients: Tensor) -> list[Tensor | None]:
            return [
                _all_to_all(gradient, group, received, sent) if own else None
                for gradient, own in zip(gradients, wanted)
            ]

        with paddle.no_grad():
            results = [_all_to_all(own, group, sent, received) for own in rows]
        # Tensors share one node, so that all ranks send their gradients in the same order.
        recorded = with_gradient(self._layer.lower(), self._layer, rows, results, backward)
        return [result if own else result.detach() for result, own in zip(recorded, wanted)]


def _all_to_all(rows: Tensor, group: Any, sent: Sequence[int], received: Sequence[int]) -> Tensor:
    shape = [sum(received), *rows.shape[1:]]
    if group.backend.upper() != "GLOO":
        result = paddle.empty(shape, rows.dtype)
        dist.alltoall_single(
            in_tensor=rows.contiguous(),
            out_tensor=result,
            in_split_sizes=sent,
            out_split_sizes=received,
            group=group,
        )
        return result

    # Gloo has no all-to-all, and its sends block, so in each pair the lower rank sends first.
    parts, starts = [], list(accumulate(sent, initial=0))
    for rank, peer in enumerate(group.ranks):
        outgoing = rows[starts[rank] : starts[rank + 1]].clone() if sent[rank] else None
        if outgoing is not None and rank > group.rank:
            dist.send(outgoing, peer, group)
        if received[rank] and rank == group.rank:
            parts.append(outgoing)
        elif received[rank]:
            parts.append(paddle.empty([received[rank], *shape[1:]], rows.dtype))
            dist.recv(parts[-1], peer, group)
        if outgoing is not None and rank < group.rank:
            dist.send(outgoing, peer, group)
    return paddle.concat(parts) if parts else paddle.zeros(shape, rows.dtype)


def keep_apart(parameter: Tensor) -> None:
    """Mark a rank's own share, which `DataParallel` must neither broadcast nor average."""
    parameter.no_sync = parameter.is_distributed = True


class _OwnBuffer(Tensor):
    no_sync = is_distributed = True


def register_own_buffer(layer: Any, name: str, tensor: Tensor) -> None:
    """The same for a buffer, which on Paddle 2.6 takes no new attributes."""
    layer._buffers[name] = _OwnBuffer(tensor)
