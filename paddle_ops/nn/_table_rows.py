"""Reads and writes a large table a few rows at a time, so that it is never held twice."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from .._extension.versions import dtype_name

_ELEMENTS_AT_ONCE = 1 << 22


def runs_of(shape: Sequence[int]) -> Iterator[slice]:
    """Yield slices that cover a table's rows."""
    step = max(_ELEMENTS_AT_ONCE // shape[1], 1)
    for first in range(0, shape[0], step):
        yield slice(first, min(first + step, shape[0]))


def stored_dtype(dtype: Any) -> np.dtype:
    """Return NumPy's dtype for a tensor's. For bfloat16 it is uint16, as in checkpoints."""
    return np.dtype("uint16" if dtype_name(dtype) == "bfloat16" else dtype_name(dtype))


def expect_table(source: Any, shape: Sequence[int], may_be_codes: bool = False) -> None:
    """Refuse what is not a table of this shape, before any of it is copied."""
    if not isinstance(source, (Tensor, np.ndarray)):
        raise TypeError(
            f"Engram: the table must be a Tensor or an array, but is {type(source).__name__}"
        )
    if list(source.shape) != list(shape):
        raise ValueError(
            f"Engram: the table must have shape {list(shape)}, but has {list(source.shape)}"
        )
    floats = ("uint16", "bfloat16", "float16", "float32", "float64")
    if dtype_name(source.dtype) not in (*floats, *(["uint8"] if may_be_codes else [])):
        raise TypeError(f"Engram: the table must hold floats, but holds {dtype_name(source.dtype)}")


def rows_of(source: Any, rows: slice) -> np.ndarray:
    """Return some rows of an array, or of a tensor on any place."""
    if isinstance(source, Tensor):
        # Indexing would first copy a whole pinned tensor to the GPU.
        source = (
            source.detach()._slice(rows.start, rows.stop)
            if source.is_contiguous()
            else source[rows]
        )
        return source.numpy()
    return source[rows].view(np.uint16) if source.dtype.name == "bfloat16" else source[rows]


def as_tensor(rows: np.ndarray) -> Tensor:
    """Return stored rows as a tensor on the CPU."""
    return paddle.to_tensor(np.asarray(rows), place=paddle.CPUPlace())
