"""Calls of the gated activation and the fp8 functions. Their fp8 results must match bit for bit."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from ..compare import Case, Draw

SHAPES = {"": (2, 33, 1024), "one token": (1, 1024), "odd width": (3, 5, 2 * 77)}


def _floats(shape: Sequence[int], options: dict[str, Any], draw: Draw) -> dict[str, Any]:
    return {"x": draw.normal(shape, std=2.0, gradient=not options), **options}


def _codes(function: str, shape: Sequence[int], format: str, draw: Draw) -> dict[str, Any]:
    drawn = {"x": draw.given(draw.random.integers(0, 256, shape), "uint8"), "format": format}
    if function == "fp8_add":
        drawn["y"] = draw.given(draw.random.integers(0, 256, shape[-1:]), "uint8")
    if function == "fp8_silu_and_mul":
        # From 16 on, SiLU in float32 is the gate itself, and products may land on ties.
        drawn["x"] = draw.given(draw.random.integers(0, 256, shape) & 0xBF, "uint8")
    if function == "from_fp8":
        drawn["dtype"] = draw.dtype
    return drawn


def _cases(label: str, shape: Sequence[int]) -> list[Case]:
    cases = [Case("silu_and_mul", partial(_floats, shape, {}), label)]
    for format in ("e4m3fn", "e5m2"):
        named = f"{format} {label}".strip()
        cases += [
            Case("silu_and_mul", partial(_floats, shape, {"out_format": format}), named),
            Case("to_fp8", partial(_floats, shape, {"format": format, "scale": 0.25}), named),
            Case("from_fp8", partial(_codes, "from_fp8", shape, format), named),
        ]
        cases += [
            Case(function, partial(_codes, function, shape, format), named, dtypes=("float32",))
            for function in ("fp8_relu", "fp8_exp", "fp8_add", "fp8_silu_and_mul")
        ]
    return cases


CASES = [case for label, shape in SHAPES.items() for case in _cases(label, shape)]
