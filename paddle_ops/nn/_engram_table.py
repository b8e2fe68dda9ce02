"""Engram's table as a parameter: dense or sparse, whole or shared out among ranks."""

from __future__ import annotations

import os
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import Tensor
from paddle.nn.initializer import Normal

from .._extension.versions import dtype_name
from ..functional.engram import engram_lookup
from . import _sparse_gradients
from ._exchange import Exchange, keep_apart, register_own_buffer
from ._table_rows import as_tensor, expect_table, rows_of, runs_of, stored_dtype


class TrainedTable:
    """Of R rows and n ranks, rank r holds those from r·R // n on."""

    def __init__(self, rows: int, sparse: bool, group: Any) -> None:
        self.sparse = sparse
        self.group: Any = group if group is not None and group.nranks > 1 else None
        ranks, rank = (1, 0) if self.group is None else (group.nranks, group.rank)
        if rows < ranks:
            raise ValueError(f"Engram: the table's {rows} rows are too few for {ranks} ranks")
        self._bounds = [rows * number // ranks for number in range(ranks + 1)]
        self._first, self._end = self._bounds[rank : rank + 2]

    def create(self, layer: Any, width: int, attr: Any) -> None:
        """Give the layer its `table`."""
        # Paddle cannot add up sparse gradients in half precision.
        dtype = "float32" if self.sparse and layer._dtype != "float64" else layer._dtype
        layer.table = layer.create_parameter(
            [self._end - self._first, width], attr, dtype, default_initializer=Normal()
        )
        if self.sparse:
            layer._cast_to_low_precision = False
            _sparse_gradients.adopt(layer.table)
        if self.group is not None:
            register_own_buffer(layer, "table_first_row", paddle.to_tensor([self._first], "int64"))
            keep_apart(layer.table)

    def look_up(self, layer: Any, rows: Tensor) -> Tensor:
        """Return these rows `[B, T, heads]` side by side."""
        if self.group is not None:
            return self._look_up_on_all_ranks(layer, rows)
        return self._own_rows(layer, rows).flatten(2)

    def _own_rows(self, layer: Any, rows: Tensor) -> Tensor:
        if not self.sparse:
            return paddle.nn.functional.embedding(rows, layer.table)
        if paddle.in_dynamic_mode() and 0 in rows.shape:
            return self._no_rows(layer, rows)  # Paddle's SGD crashes on a gradient of no rows
        if not paddle.in_dynamic_mode() and layer.training:
            raise ValueError(
                "Engram: a graph has no sparse gradients; train it eagerly, or call eval()"
            )
        if dtype_name(layer.table.dtype) not in ("float32", "float64"):
            raise TypeError(
                f"Engram: a sparse table must stay float32, but is {dtype_name(layer.table.dtype)}"
            )
        if not paddle.in_dynamic_mode():
            return _like_projections(layer, paddle.nn.functional.embedding(rows, layer.table))
        _sparse_gradients.adopt(layer.table)  # a copy of the layer has not been through create()
        with paddle.amp.auto_cast(False):  # which might cast the whole table
            found = paddle.nn.functional.embedding(rows, layer.table, sparse=True)
        return _like_projections(layer, found)

    def _no_rows(self, layer: Any, rows: Tensor) -> Tensor:
        found = paddle.zeros([*rows.shape, layer.table.shape[1]], layer.table.dtype)
        found = _like_projections(layer, found) if self.sparse else found
        found.stop_gradient = layer.table.stop_gradient  # other ranks wait for its backward
        return found

    def _look_up_on_all_ranks(self, layer: Any, rows: Tensor) -> Tensor:
        """Each distinct row travels once."""
        if (loaded := layer.table_first_row.item()) != self._first:
            raise ValueError(
                f"Engram: this rank holds the rows from {self._first} on, but was given the "
                f"state_dict of the one that holds those from {loaded} on; see load_table"
            )
        wanted, places = np.unique(rows.numpy().ravel(), return_inverse=True)
        counts = np.diff(np.searchsorted(wanted, self._bounds))
        exchange = Exchange("Engram", counts, self.group, rows.place)
        (asked,) = exchange.send(paddle.to_tensor(wanted, place=rows.place))
        width = layer.table.shape[1]
        if asked.shape[0]:
            found = self._own_rows(
                layer, asked - paddle.to_tensor(self._first, "int64", rows.place)
            )
        else:
            found = self._no_rows(layer, asked)
        memory = paddle.gather(exchange.answer(found), paddle.to_tensor(places, place=rows.place))
        return memory.reshape([*rows.shape[:2], rows.shape[2] * width])

    def save(self, layer: Any, path: str | os.PathLike[str]) -> None:
        """Write each rank's rows into one file, which takes the path once it is whole."""
        partial, leads = f"{os.fspath(path)}.partial", self._first == 0
        if leads:
            shape = (self._bounds[-1], layer.table.shape[1])
            np.lib.format.open_memmap(partial, "w+", stored_dtype(layer.table.dtype), shape)
        self._wait_for_all_ranks()
        file = np.load(partial, mmap_mode="r+")
        for run in runs_of(layer.table.shape):
            file[self._first : self._end][run] = rows_of(layer.table, run)
        file.flush()
        self._wait_for_all_ranks()
        if leads:
            os.replace(partial, path)
        self._wait_for_all_ranks()

    def load(self, layer: Any, source: Any) -> None:
        """Copy this rank's rows of a whole table."""
        table = layer.table
        expect_table(source, [self._bounds[-1], table.shape[1]])
        for run in runs_of(table.shape):
            rows = as_tensor(
                rows_of(source, slice(self._first + run.start, self._first + run.stop))
            )
            own = table.detach()._slice(run.start, run.stop)
            own.copy_(converted(rows, table.dtype)._copy_to(table.place, True), True)
        if self.group is not None:
            layer.table_first_row.set_value(np.array([self._first], np.int64))

    def _wait_for_all_ranks(self) -> None:
        if self.group is not None:
            dist.barrier(self.group)


def converted(rows: Tensor, dtype: Any) -> Tensor:
    """Return rows in another float dtype, rounded to nearest, which Paddle's own cast may not."""
    every = paddle.to_tensor(np.arange(rows.shape[0])[:, None], place=rows.place)
    return engram_lookup(rows, every, dtype=dtype)


def _like_projections(layer: Any, memory: Tensor) -> Tensor:
    dtype = getattr(layer.value, "weight", memory).dtype
    return memory if memory.dtype == dtype else memory.astype(dtype)
