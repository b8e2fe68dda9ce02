"""Calls of the mixture of experts."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from ..compare import Case, Draw, Sample, Tolerance

TOLERANCE = Tolerance(between_steps=2)


def route_arguments(
    tokens: int, experts: int, k: int, draw: Draw, *, biased: bool = False, **options: Any
) -> dict[str, Any]:
    """Return logits on a grid, so that two scores are equal or clearly apart."""
    bias = draw.normal([experts], "float32", std=0.1, gradient=False) if biased else None
    return {"logits": draw.summand((tokens, experts)), "k": k, "bias": bias, **options}


def random_ids(tokens: int, k: int, experts: int, draw: Draw, dtype: str = "int32") -> Sample:
    """Return ids of which some repeat, and some lie outside the experts."""
    return draw.given(draw.random.integers(-1, experts + 1, (tokens, k)), dtype)


def experts_arguments(
    shape: tuple[int, int, int, int, int],
    draw: Draw,
    *,
    apart: bool = False,
    limit: float | None = None,
) -> dict[str, Any]:
    """Return arguments for T, H, I, E and k."""
    tokens, hidden, width, experts, k = shape

    def weight(*matrix: int) -> Sample:
        return draw.normal((experts, *matrix), mean=0.25 / matrix[0], std=matrix[0] ** -0.5)

    def on_a_grid(*sizes: int) -> Sample:
        # The first product is then exact, so no rounding carries it across the limit.
        return draw.given(draw.random.integers(-2, 3, sizes) / 4, gradient=True)

    first = weight if limit is None else partial(on_a_grid, experts)
    return {
        "x": draw.normal((tokens, hidden)) if limit is None else on_a_grid(tokens, hidden),
        "gate_up": first(hidden, width if apart else 2 * width),
        "down": weight(width, hidden),
        "ids": random_ids(tokens, k, experts, draw, "int64" if apart else "int32"),
        "weights": draw.normal((tokens, k), draw.dtype if apart else draw.accumulator, std=0.25),
        "limit": limit,
        "up": first(hidden, width) if apart else None,
    }


def dispatch_arguments(tokens: int, width: int, experts: int, k: int, draw: Draw) -> dict[str, Any]:
    """Return random arguments."""
    ids = random_ids(tokens, k, experts, draw)
    return {"x": draw.normal((tokens, width)), "ids": ids, "num_experts": experts}


def combine_arguments(tokens: int, width: int, rows: int, k: int, draw: Draw) -> dict[str, Any]:
    """Return arguments whose positions may repeat, or lie outside the rows."""
    positions = np.asarray(random_ids(tokens, k, rows, draw).values)
    return {
        "rows": draw.normal((rows, width)),
        "positions": draw.given(positions, "int64"),
        "weights": draw.normal((tokens, k)),
    }


_DEEPSEEK: dict[str, Any] = {"scoring": "sigmoid", "num_groups": 8, "top_groups": 3, "scale": 2.5}

CASES = [
    Case("moe_route", partial(route_arguments, 9, 70, 4)),
    Case("moe_route", partial(route_arguments, 9, 7, 2, renormalize=False), "plain scores"),
    Case(
        "moe_route",
        partial(route_arguments, 5, 130, 33, biased=True, scoring="sqrtsoftplus"),
        "sqrtsoftplus",
    ),
    Case("moe_route", partial(route_arguments, 9, 96, 5, biased=True, **_DEEPSEEK), "groups"),
    Case("moe_experts", partial(experts_arguments, (9, 24, 16, 4, 2)), "", TOLERANCE),
    Case("moe_experts", partial(experts_arguments, (300, 136, 72, 3, 4)), "tall", TOLERANCE),
    Case("moe_experts", partial(experts_arguments, (7, 13, 5, 6, 3)), "odd widths", TOLERANCE),
    Case(
        "moe_experts",
        partial(experts_arguments, (11, 16, 24, 5, 3), apart=True, limit=0.4),
        "up apart, a limit",
        TOLERANCE,
    ),
    Case("moe_dispatch", partial(dispatch_arguments, 9, 24, 5, 3)),
    Case("moe_dispatch", partial(dispatch_arguments, 700, 3, 37, 9), "several chunks"),
    Case("moe_combine", partial(combine_arguments, 9, 264, 20, 3)),
    Case("moe_combine", partial(combine_arguments, 5, 7, 11, 10), "odd width"),
]
