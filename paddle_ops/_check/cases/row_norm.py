"""Calls of the row norms."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from ..compare import NARROW_DTYPES, Case, Draw

TENSORS = {
    "rms_norm": ("x", "weight"),
    "layer_norm": ("x", "weight", "bias"),
    "fused_add_rms_norm": ("x", "residual", "weight"),
    "fused_add_layer_norm": ("x", "residual", "weight", "bias"),
    "ada_layer_norm": ("x", "scale", "shift"),
    "ada_layer_norm_zero": ("x", "scale", "shift", "gate"),
}
# Usual sizes in models, which the tests check and the benchmarks time.
MODEL_SHAPES = [
    *[(1024, 4096), (4096, 4096), (1024, 3000), (1025, 4096), (2, 512, 4096), (1024, 1152)],
    *[(rows, width) for rows in (1, 2048) for width in (4096, 8192, 16384)],
]


def arguments(
    function: str,
    shape: Sequence[int],
    draw: Draw,
    *,
    parameter_dtype: str | None = None,
    residual_dtype: str | None = None,
    per_sample: bool = False,
) -> dict[str, Any]:
    """Return random arguments of any norm of `TENSORS`, for x of this shape."""
    names = TENSORS[function]
    drawn: dict[str, Any] = {
        "x": draw.summand(shape) if "residual" in names else draw.normal(shape)
    }
    for name in names[1:]:
        if name == "residual":
            drawn[name] = draw.summand(shape, residual_dtype)
        elif name in ("weight", "bias"):
            drawn[name] = draw.normal(shape[-1:], parameter_dtype)
        else:
            drawn[name] = draw.normal((shape[0], 1, shape[2]) if per_sample else shape)
    if "scale" in names:
        drawn["scale_offset"] = 1.0
    elif "bias" not in names:
        drawn["weight_offset"] = 0.5
    return drawn


def residual_arguments(
    shape: Sequence[int],
    draw: Draw,
    *,
    gated: bool = True,
    per_sample: bool = True,
    wide: bool = False,
) -> dict[str, Any]:
    """Return arguments of `fused_add_ada_layer_norm`, whose sum is exact in every dtype."""
    drawn = arguments("ada_layer_norm", shape, draw, per_sample=per_sample)
    drawn["x"] = draw.summand(shape)
    drawn["residual"] = draw.summand(shape, draw.accumulator if wide else None)
    gate = draw.random.choice([-1, 0, 0.5, 1, 2], drawn["scale"].values.shape)
    return {**drawn, "gate": draw.given(gate, gradient=True) if gated else None}


def gated_arguments(shape: Sequence[int], draw: Draw, **options: Any) -> dict[str, Any]:
    """Return arguments of `gated_rms_norm`."""
    weight = draw.normal(shape[-1:], draw.accumulator if options else None)
    return {"x": draw.normal(shape), "gate": draw.normal(shape), "weight": weight, **options}


CASES = [
    Case(function, partial(arguments, function, shape, per_sample=per_sample), label)
    for function in TENSORS
    for label, shape, per_sample in (("", (2, 40, 512), True), ("odd width", (3, 5, 77), False))
]
CASES += [
    Case(function, partial(arguments, function, (2, width)), f"{width} columns")
    for function, width in (
        ("ada_layer_norm_zero", 1032),
        ("fused_add_rms_norm", 1001),
        ("fused_add_layer_norm", 515),
        ("layer_norm", 10248),
        ("rms_norm", 24584),
    )
]
CASES += [
    Case("rms_norm", partial(arguments, "rms_norm", (1, 1032)), "one row"),
    Case(
        "ada_layer_norm_zero",
        partial(arguments, "ada_layer_norm_zero", (2, 5, 259), per_sample=True),
        "odd width for each sample",
    ),
]
_MAMBA: dict[str, Any] = {"norm_before_gate": False}
_DIT = partial(Case, "fused_add_ada_layer_norm")
CASES += [
    _DIT(partial(residual_arguments, (2, 40, 512))),
    _DIT(partial(residual_arguments, (2, 9, 1032), gated=False), "no gate"),
    _DIT(partial(residual_arguments, (2, 3, 8200)), "wide", dtypes=NARROW_DTYPES),
    _DIT(partial(residual_arguments, (3, 5, 77), per_sample=False, wide=True), "for each token"),
]
CASES += [
    Case("gated_rms_norm", partial(gated_arguments, shape, **options), label)
    for label, shape, options in (
        ("", (2, 40, 128), {}),
        ("sigmoid", (5, 1032), {"activation": "sigmoid"}),
        ("wide, gate first", (2, 8203), _MAMBA),
        ("odd groups", (1, 21), {"group_size": 7}),
        ("groups, gate first", (3, 45, 96), {"group_size": 32, **_MAMBA}),
    )
]
