"""Calls of the gated delta rule."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from ..compare import Case, Draw, Tolerance

TOLERANCE = Tolerance(between_steps=2)

Sizes = tuple[int, int, int, int, int, int]  # B, T, H, HV, K, V


def tokens(sizes: Sizes, draw: Draw, normalize: bool, decay: float = 0.1) -> dict[str, Any]:
    """Return q, k, v and the gates. Keys are short enough for the rule to be stable."""
    batch, length, key_heads, heads, key_dim, value_dim = sizes
    keys, gates = (batch, length, key_heads, key_dim), (batch, length, heads)
    std = 1 if normalize else 0.5 * key_dim**-0.5
    return {
        "q": draw.normal(keys),
        "k": draw.normal(keys, mean=std / 4, std=std),
        "v": draw.normal((*gates, value_dim)),
        "g": draw.given(-draw.random.exponential(decay, gates), draw.accumulator, gradient=True),
        "beta": draw.given(draw.random.uniform(0, 1, gates), gradient=True),
        "use_qk_l2norm_in_kernel": normalize,
    }


def rule_arguments(
    sizes: Sizes,
    draw: Draw,
    *,
    normalize: bool = True,
    states: bool = False,
    lengths: Sequence[int] | None = None,
    decay: float = 0.1,
) -> dict[str, Any]:
    """Return random arguments. With `lengths`, the sequences are packed."""
    drawn = tokens(sizes, draw, normalize, decay)
    if lengths is not None:
        drawn["cu_seqlens"] = draw.given(np.cumsum([0, *lengths]), "int32")
    if states:
        count = sizes[0] if lengths is None else len(lengths)
        drawn["initial_state"] = draw.normal((count, *sizes[3:]), draw.accumulator)
        drawn["output_final_state"] = True
    return drawn


def update_arguments(sizes: Sizes, draw: Draw, *, slots: Any = None) -> dict[str, Any]:
    """Return random arguments. With `slots`, the state is a pool of seven."""
    drawn = tokens(sizes, draw, True)
    count = sizes[0] if slots is None else 7
    drawn["state"] = draw.normal((count, *sizes[3:]), draw.accumulator, gradient=False)
    if slots is not None:
        drawn["state_indices"] = draw.given(slots, "int64")
    return drawn


_CHUNK, _RECURRENT = "chunk_gated_delta_rule", "fused_recurrent_gated_delta_rule"
_UPDATE = "gated_delta_rule_update"

CASES = [
    Case(_CHUNK, partial(rule_arguments, (3, 9, 2, 2, 8, 12), normalize=False), "", TOLERANCE),
    Case(
        _CHUNK,
        partial(rule_arguments, (1, 90, 1, 2, 128, 128), states=True, lengths=(70, 0, 17)),
        "packed heads of 128",
        TOLERANCE,
    ),
    Case(_CHUNK, partial(rule_arguments, (1, 5, 1, 1, 131, 133), states=True), "wide", TOLERANCE),
    Case(_CHUNK, partial(rule_arguments, (2, 70, 2, 4, 7, 19), states=True), "states", TOLERANCE),
    Case(_RECURRENT, partial(rule_arguments, (1, 9, 1, 2, 16, 8), lengths=(4, 0, 3))),
    Case(_RECURRENT, partial(rule_arguments, (3, 2, 1, 2, 128, 20), states=True), "states"),
    Case(_UPDATE, partial(update_arguments, (3, 1, 2, 2, 16, 8))),
    Case(_UPDATE, partial(update_arguments, (3, 2, 1, 1, 5, 7), slots=[4, -1, 0]), "a pool"),
    Case(
        _UPDATE,
        partial(update_arguments, (2, 3, 1, 2, 8, 36), slots=[[5, 1, 2], [0, -1, 6]]),
        "draft tokens",
    ),
]
