"""Engram's table in host memory, from where the GPU's kernel reads the rows that it needs."""

from __future__ import annotations

import contextlib
import ctypes
import math
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from .._extension.toolchain import cards
from .._extension.versions import dtype_name
from ..functional.block_fp8 import quantize_fp8
from ..functional.engram import engram_lookup, mend_lookup
from ._engram_table import converted
from ._table_rows import as_tensor, expect_table, rows_of, runs_of, stored_dtype


class _HostTensor(Tensor):
    """set_state_dict calls set_value. Paddle's own would copy the whole table, and to the GPU."""

    scales: _HostTensor | None = None
    writes = 0

    def set_value(self, source: Any) -> None:
        """Copy a whole table in. Floats are converted or quantised, and codes taken as they are."""
        expect_table(source, self.shape, self.scales is not None)
        _wait_for_readers()
        self.writes += 1
        for run in runs_of(self.shape):
            rows = as_tensor(rows_of(source, run))
            if self.scales is None:
                rows = converted(rows, self.dtype)
            elif dtype_name(rows.dtype) != "uint8":
                rows, scales = quantize_fp8(rows)
                _memory_of(self.scales)[run] = scales.numpy()
            _memory_of(self)[run] = _memory_of(rows).view(stored_dtype(self.dtype))


class HostTable:
    """A table that starts as zero. It is pinned if there is a GPU."""

    def __init__(self, shape: Sequence[int], dtype: Any, is_fp8: bool) -> None:
        self.is_fp8 = is_fp8
        parts = [(shape, np.dtype("uint8") if is_fp8 else stored_dtype(dtype))]
        parts += [([shape[0], -(-shape[1] // 128)], np.dtype("float32"))] if is_fp8 else []
        self.table, *others = _allocate(parts)
        self.scales = others[0] if is_fp8 else None
        self._stream: Any = None
        self._prefetched: tuple[Tensor, Tensor, int] | None = None  # rows, values, and writes
        self.table.scales = self.scales

    def look_up(self, layer: Any, rows: Tensor) -> Tensor:
        """Return these rows side by side, in the projections' dtype."""
        prefetched, self._prefetched = self._prefetched, None
        if prefetched is not None and self._stream is not None:
            paddle.device.current_stream().wait_stream(self._stream)
        options = self._options(layer)
        if (
            prefetched is None
            or prefetched[2] != self._writes()
            or prefetched[0].shape != rows.shape
            or dtype_name(prefetched[1].dtype) != options["dtype"]
        ):
            return engram_lookup(rows=rows, **options)
        mend_lookup("Engram", rows=rows, known_rows=prefetched[0], values=prefetched[1], **options)
        return prefetched[1]

    def prefetch(self, layer: Any, rows: Tensor) -> None:
        """Start the lookup beside the current stream's work."""
        beside: Any = contextlib.nullcontext()
        if rows.place.is_gpu_place():
            self._stream = self._stream or paddle.device.Stream(priority=1)
            self._stream.wait_stream(paddle.device.current_stream())
            beside = paddle.device.stream_guard(self._stream)
        with beside:
            values = engram_lookup(rows=rows, **self._options(layer))
        self._prefetched = rows, values, self._writes()

    def save(self, layer: Any, path: str | os.PathLike[str]) -> None:
        """Write the table to a file, which takes the path once it is whole."""
        if self.is_fp8:
            raise ValueError("Engram: an fp8 table needs its scales; save the layer's state_dict")
        partial = Path(f"{os.fspath(path)}.partial")
        with partial.open("wb") as file:
            np.save(file, _memory_of(self.table))
        partial.replace(path)

    def load(self, layer: Any, source: Any) -> None:
        """Copy a whole table of floats in."""
        expect_table(source, self.table.shape)
        self.table.set_value(source)

    def __reduce__(self) -> Any:
        raise TypeError(
            "Engram: a layer whose table is on the host cannot be copied; use its state_dict"
        )

    def __del__(self) -> None:
        if hasattr(self, "table"):
            _wait_for_readers()

    def _writes(self) -> int:
        return self.table.writes + (0 if self.scales is None else self.scales.writes)

    def _options(self, layer: Any) -> dict[str, Any]:
        dtype = dtype_name(getattr(layer.value, "weight", layer.conv_w).dtype)
        return {"table": self.table, "scales": self.scales, "dtype": dtype}


def _allocate(parts: Sequence[tuple[Sequence[int], np.dtype]]) -> list[_HostTensor]:
    needed = sum(math.prod(shape) * dtype.itemsize for shape, dtype in parts)
    # Asked for more than there is, the system may kill the process instead of refusing.
    if needed > (available := _available_bytes()):
        raise MemoryError(
            f"Engram: the table needs {needed / 2**30:.1f} GiB of host memory, but "
            f"{available / 2**30:.1f} GiB are available"
        )
    place = paddle.CUDAPinnedPlace() if cards() else paddle.CPUPlace()
    try:
        # NumPy's zeros take no memory until they are written.
        return [_HostTensor(value=np.zeros(shape, dtype), place=place) for shape, dtype in parts]
    except (MemoryError, OSError, RuntimeError) as error:
        raise MemoryError(
            f"Engram: the table's {needed / 2**30:.1f} GiB of host memory could not be pinned"
        ) from error


def _available_bytes() -> int:
    return 1024 * int(re.findall(r"MemAvailable:\s*(\d+)", Path("/proc/meminfo").read_text())[0])


def _memory_of(tensor: Tensor) -> np.ndarray:
    """Return a contiguous host tensor's own memory."""
    dtype = np.dtype("uint8") if tensor.element_size() == 1 else stored_dtype(tensor.dtype)
    memory = (ctypes.c_uint8 * (math.prod(tensor.shape) * dtype.itemsize)).from_address(
        tensor.data_ptr()
    )
    return np.ctypeslib.as_array(memory).view(dtype).reshape(tensor.shape)


def _wait_for_readers() -> None:
    if cards():
        paddle.device.cuda.synchronize()
