"""Calls of Engram's functions."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from ... import reference
from ..compare import NARROW_DTYPES, Case, Draw, Sample, Tolerance, materialise
from ..tensors import default_place, to_numpy, to_tensor
from .block_fp8 import quantized

# The gate is a sum over the row, whose rounding reaches every element of it.
TOLERANCE = Tolerance(noise=64)


def _parameters(
    row: Sequence[int], draw: Draw, taps: int, tied: bool, dtype: str | None, gradient: bool = True
) -> dict[str, Any]:
    def weight() -> Sample:
        return draw.normal(row, dtype, mean=0.75, std=0.5, gradient=gradient)

    return {
        "rms_w_h": weight(),
        "rms_w_k": None if tied else weight(),
        "rms_w_v": weight() if taps else None,
        "conv_w": draw.normal((taps, *row), dtype, gradient=gradient) if taps else None,
    }


def sequence_ids(batch: int, length: int, draw: Draw) -> Sample:
    """Return ids of short sequences, some of them padding and some repeating an earlier id."""
    starts = (draw.random.random((batch, length)) < 0.2).astype(np.int64).cumsum(axis=1)
    labels = draw.random.integers(-1, 3, (batch, length + 1))
    return draw.given(np.take_along_axis(labels, starts, axis=1), "int32")


def gate_conv_arguments(
    shape: Sequence[int],
    draw: Draw,
    *,
    taps: int = 4,
    tied: bool = True,
    packed: bool = False,
    state_rows: int | None = None,
    parameter_dtype: str | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Return random arguments for h of this shape."""
    batch, length, *row = shape
    drawn = {
        "h": draw.normal(shape),
        "k": draw.normal(shape, mean=0.0),  # two means would saturate the gate of a wide row
        "v": draw.normal((batch, length, row[-1])),
        **_parameters(row, draw, taps, tied, parameter_dtype),
    }
    if options.get("gate") == "signed_sqrt":
        drawn["k"] = _away_from_zero_score(drawn, draw)
    if packed:
        drawn["seq_idx"] = sequence_ids(batch, length, draw)
    if state_rows is not None:
        drawn["initial_state"] = draw.normal((batch, state_rows, *row), gradient=False)
    return {**drawn, **options}


def _away_from_zero_score(drawn: dict[str, Any], draw: Draw) -> Sample:
    """Return a k whose scores keep clear of 0, where the root's slope magnifies any rounding."""
    k = drawn["k"].values
    query = (
        drawn["h"].values * drawn["rms_w_h"].values * (drawn["rms_w_k"] or drawn["rms_w_h"]).values
    )
    side = np.where((query * k).sum(-1, keepdims=True) < 0, -1, 1)
    return draw.given(
        k + 0.5 * side * query / np.linalg.norm(query, axis=-1, keepdims=True), gradient=True
    )


def backward_arguments(shape: Sequence[int], draw: Draw, **options: Any) -> dict[str, Any]:
    """Return random arguments, with the statistics that the reference saves for them."""
    drawn = gate_conv_arguments(shape, draw, **options)

    def exactly(values: np.ndarray, dtype: str, place: str) -> Any:
        return to_tensor(values, dtype if dtype.startswith("int") else "float64", place)

    with default_place("cpu"):
        saved = reference.engram_gate_conv(**materialise(drawn, "cpu", exactly), return_saved=True)
    for name, statistic in zip(("alpha", "rrms_h", "rrms_k", "rrms_v"), saved[2:]):
        drawn[name] = draw.given(to_numpy(statistic), draw.accumulator)
    return {**drawn, "dy": draw.normal(shape), "vhat": None}


def decode_arguments(
    shape: Sequence[int],
    memory_size: int,
    state_rows: int,
    draw: Draw,
    *,
    taps: int = 4,
    tied: bool = True,
    parameter_dtype: str | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Return random arguments for h of this shape."""
    batch, *row = shape
    std = max(memory_size, 1) ** -0.5
    return {
        "e": draw.normal((batch, memory_size)),
        "h": draw.normal(shape),
        "conv_state": draw.normal((batch, state_rows, *row)),
        "w_k": draw.normal((memory_size, int(np.prod(row))), mean=0.0, std=std),
        "w_v": draw.normal((memory_size, row[-1]), mean=0.0, std=std),
        **_parameters(row, draw, taps, tied, parameter_dtype),
        **options,
    }


def hash_arguments(
    shape: Sequence[int],
    draw: Draw,
    *,
    orders: int = 2,
    heads: int = 4,
    packed: bool = False,
    history: bool = False,
) -> dict[str, Any]:
    """Return random arguments whose products wrap."""
    integers = draw.random.integers
    return {
        "token_ids": draw.given(integers(0, 130_000, shape), "int64"),
        "multipliers": draw.given(integers(1, 2**63, orders + 1), "int64"),
        "table_sizes": draw.given(integers(1, 10**7, (orders, heads)), "int64"),
        "pad_id": 2,
        "seq_idx": sequence_ids(shape[0], shape[1], draw) if packed else None,
        "history": draw.given(integers(0, 130_000, (shape[0], orders)), "int32")
        if history
        else None,
    }


_EVERY_OPTION: dict[str, Any] = {
    "tied": False,
    "packed": True,
    "state_rows": 9,
    "dilation": 3,
    "gate": "signed_sqrt",
    "conv_epsilon": 1e-2,
}


def lookup_arguments(width: int, draw: Draw, *, fp8: bool = False) -> dict[str, Any]:
    """Return a table of 37 rows, and rows of which some lie outside it."""
    drawn: dict[str, Any] = {"rows": draw.given(draw.random.integers(-2, 40, (3, 5, 4)), "int64")}
    if not fp8:
        return {**drawn, "table": draw.normal((37, width), gradient=False)}
    table, scales = quantized((37, width), 1, draw)
    return {**drawn, "table": table, "scales": scales, "dtype": draw.dtype}


CASES = [
    Case("engram_gate_conv", partial(gate_conv_arguments, (2, 40, 512)), "", TOLERANCE),
    Case(
        "engram_gate_conv",
        partial(gate_conv_arguments, (2, 23, 3, 77), return_state=True, **_EVERY_OPTION),
        "branches, odd width, every option",
        TOLERANCE,
    ),
    Case("engram_gate_conv", partial(gate_conv_arguments, (1, 9, 261)), "odd width", TOLERANCE),
    Case(
        "engram_gate_conv",
        partial(gate_conv_arguments, (1, 9, 3, 1048), taps=3),
        "three taps, a row over several blocks",
        TOLERANCE,
        NARROW_DTYPES,
    ),
    Case(
        "engram_gate_conv",
        partial(gate_conv_arguments, (1, 6, 4, 768)),
        "full block",
        TOLERANCE,
        NARROW_DTYPES,
    ),
    Case(
        "engram_gate_conv",
        partial(gate_conv_arguments, (1, 3, 4, 1536)),
        "two full blocks",
        TOLERANCE,
        NARROW_DTYPES,
    ),
    Case("engram_gate_conv_backward", partial(backward_arguments, (2, 20, 256)), "", TOLERANCE),
    Case("engram_decode", partial(decode_arguments, (3, 256), 128, 9, dilation=3), "", TOLERANCE),
    Case("engram_decode", partial(decode_arguments, (2, 3, 45), 77, 2), "odd sizes", TOLERANCE),
    Case("engram_decode", partial(decode_arguments, (2, 4, 904), 24, 3), "wide rows", TOLERANCE),
    Case("engram_hash", partial(hash_arguments, (2, 40), packed=True), dtypes=("float32",)),
    Case("engram_lookup", partial(lookup_arguments, 24)),
    Case("engram_lookup", partial(lookup_arguments, 5), "odd width"),
    Case(
        "engram_lookup",
        partial(lookup_arguments, 131, fp8=True),
        "fp8, odd width",
        dtypes=NARROW_DTYPES,
    ),
    Case("engram_lookup", partial(lookup_arguments, 144, fp8=True), "fp8", dtypes=NARROW_DTYPES),
]
