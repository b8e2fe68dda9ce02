"""How a benchmark case is described."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

Function = Callable[..., Any]

# headline: the table of targets. models: real models' shapes, which the kernels are tuned for.
# required: small, common shapes. options: variations of a headline case. extremes: odd or very
# large shapes, which need only be half as fast as the best peer.
GROUPS = ("headline", "models", "required", "options", "extremes")
FP8_FORMATS = ("e4m3fn", "e5m2")


@dataclass(frozen=True)
class Input:
    """A tensor argument: normal random values, or the ones given."""

    shape: Sequence[int]
    dtype: str  # Paddle's name, or an fp8 format
    gradient: bool = True
    mean: float = 0.0
    std: float = 1.0
    values: np.ndarray | None = None
    order: Sequence[int] | None = None  # the axes as they lie in memory, outermost first
    pinned: bool = False  # in host memory, for the GPU to read
    first_columns: np.ndarray | None = None  # these take the place of random ones


@dataclass(frozen=True)
class Peer:
    """A peer that wants some inputs laid out in its own way, which is done before it is timed."""

    function: Function
    layouts: Mapping[str, Function]
    unpadded: Function = lambda result: result  # for the check

    def __call__(self, **tensors: Any) -> Any:
        return self.function(**tensors)


@dataclass(frozen=True)
class Case:
    """One call. Backward is timed too if any input has a gradient.

    Every contender is called with the inputs as keywords, and returns results like ours.
    """

    name: str
    ours: Function  # takes Paddle tensors
    inputs: Mapping[str, Input]
    bytes: tuple[int, int]  # the fewest that forward and backward must move
    flops: tuple[int, int] = (0, 0)  # counted against the dense bfloat16 rate
    group: str = "headline"
    target: tuple[float, ...] = ()  # efficiencies, forward and backward
    # The same in PyTorch. In float32 it checks all the others, and it is timed under these names.
    formula: Function | None = None
    formula_peers: Sequence[str] = ("torch", "compile")
    # Each takes torch tensors, and imports its library when called, so that it can be absent.
    peers: Mapping[str, Function] = field(default_factory=dict)
    # paddle_ops.reference's function, which is the check without PyTorch, and Paddle's own.
    reference: Function | None = None
    stock: Function | None = None
    block: bool = False  # a whole block of a model, whose wall time and memory are recorded too
