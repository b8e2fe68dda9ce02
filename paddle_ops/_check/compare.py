"""Runs an operator forward and backward, and measures it against its reference in float64."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from .. import functional, reference
from .._extension.versions import dtype_name
from .tensors import EPSILON, default_place, dtypes_on, rounded, to_numpy, to_tensor

# Makes a tensor from (values, dtype, place). Tests pass ones that make views.
Layout = Callable[[np.ndarray, str, str], Tensor]


@dataclass(frozen=True)
class Sample:
    """A tensor argument. Its values are exact in its dtype."""

    values: np.ndarray
    dtype: str
    gradient: bool = False


class Draw:
    """Seeded arguments for a call whose activations have `dtype`."""

    def __init__(self, dtype: str, seed: int = 0) -> None:
        self.dtype = dtype
        self.accumulator = "float64" if dtype == "float64" else "float32"
        self.random = np.random.default_rng(seed)

    def normal(
        self,
        shape: Sequence[int],
        dtype: str | None = None,
        *,
        mean: float = 0.25,
        std: float = 1.0,
        gradient: bool = True,
    ) -> Sample:
        """Return normal values. Their mean is not zero, since that would hide faults."""
        return self.given(self.random.normal(mean, std, tuple(shape)), dtype, gradient=gradient)

    def summand(self, shape: Sequence[int], dtype: str | None = None) -> Sample:
        """Return values on a grid so coarse that the sum of two is exact in every dtype."""
        return self.given(self.random.integers(-48, 65, tuple(shape)) / 32, dtype, gradient=True)

    def given(self, values: Any, dtype: str | None = None, *, gradient: bool = False) -> Sample:
        """Return these values, in any dtype: integers too."""
        dtype = dtype or self.dtype
        return Sample(rounded(values, dtype), dtype, gradient)


@dataclass(frozen=True)
class Tolerance:
    """The error allowed: `ulps` last places of the result's dtype, for the final rounding, plus
    `noise` last places of the arithmetic's, at the size of the largest result or of `least_size`.
    """

    ulps: float = 1.0
    noise: float = 16.0
    least_size: float = 1.0  # of the terms, where they may all cancel
    # For operators that round to half precision between their steps: so many last places of that
    # dtype join the noise.
    between_steps: float = 0.0

    def for_inputs(self, dtypes: Iterable[str]) -> Tolerance:
        """Return the tolerance of a call whose tensors have these dtypes."""
        half = max((EPSILON[d] for d in dtypes if d in ("float16", "bfloat16")), default=0)
        return replace(self, noise=self.noise + self.between_steps * half / EPSILON["float32"])

    def used(self, actual: np.ndarray, expected: np.ndarray, dtype: str) -> float:
        """Return the largest error as a share of what is allowed: over 1 is a mismatch."""
        if actual.shape != expected.shape:
            return np.inf
        if dtype not in EPSILON:
            return 0.0 if np.array_equal(actual, expected) else np.inf
        finite = np.isfinite(expected)
        if not np.array_equal(actual[~finite], expected[~finite], equal_nan=True):
            return np.inf
        size = np.abs(expected[finite])
        arithmetic = EPSILON["float64" if dtype == "float64" else "float32"]
        allowed = (
            self.ulps * EPSILON[dtype] * np.maximum(size, 2.0**-14 if dtype == "float16" else 0)
        )
        allowed += self.noise * arithmetic * size.max(initial=self.least_size) + 1e-300
        shares = np.abs(actual[finite] - expected[finite]) / allowed
        return float(np.nan_to_num(shares, nan=np.inf, posinf=np.inf).max(initial=0))


# For cases whose sums are so long that in float64 the reference itself drifts past the tolerance.
NARROW_DTYPES = tuple(dtypes_on("gpu"))


@dataclass(frozen=True)
class Case:
    """A small call of one public function, for `check` and for the tests that cover them all."""

    function: str
    arguments: Callable[[Draw], dict[str, Any]]
    label: str = ""
    tolerance: Tolerance = Tolerance()
    dtypes: tuple[str, ...] = tuple(EPSILON)


def materialise(
    arguments: dict[str, Any], place: str, layout: Layout = to_tensor
) -> dict[str, Any]:
    """Return the arguments with a tensor for each Sample."""
    made = dict(arguments)
    for name, sample in arguments.items():
        if isinstance(sample, Sample):
            made[name] = layout(sample.values, sample.dtype, place)
            made[name].stop_gradient = not sample.gradient
    return made


def compare(
    function: str,
    arguments: dict[str, Any],
    place: str,
    tolerance: Tolerance | None = None,
    layout: Layout = to_tensor,
) -> dict[str, float]:
    """Return `Tolerance.used` for each result, each gradient, and each input after the call.

    Arguments go by keyword. The operator runs through both of its entry points.
    """
    samples = {name: value for name, value in arguments.items() if isinstance(value, Sample)}
    tolerance = (tolerance or Tolerance()).for_inputs(s.dtype for s in samples.values())
    leaves = [name for name, sample in samples.items() if sample.gradient]
    shares: dict[str, float] = {}

    def measure(label: str, actual: Tensor, expected: Tensor) -> None:
        shares[label] = tolerance.used(
            to_numpy(actual), to_numpy(expected), dtype_name(actual.dtype)
        )

    with default_place("cpu"):
        exact = materialise(arguments, "cpu", _in_float64)
        exact.update({name: "float64" for name in ("dtype", "out_dtype") if exact.get(name)})
        expected = _as_list(getattr(reference, function)(**exact))

    for recording in (False, True) if leaves else (False,):
        mode = "" if recording else " under no_grad"
        with default_place(place), paddle.set_grad_enabled(recording):
            given = materialise(arguments, place, layout)
            actual = _as_list(getattr(functional, function)(**given))
        shares[f"number of results{mode}"] = 0.0 if len(actual) == len(expected) else np.inf
        for number, pair in enumerate(zip(actual, expected)):
            measure(f"result {number}{mode}", *pair)
        for name in samples:
            measure(f"{name} after the call{mode}", given[name], exact[name])

    carrying = [i for i, result in enumerate(expected) if not result.stop_gradient]
    for number, (ours, theirs) in enumerate(zip(actual, expected)):
        agree = ours.stop_gradient == theirs.stop_gradient
        shares[f"stop_gradient of result {number}"] = 0.0 if agree else np.inf
    if not carrying or any(actual[i].stop_gradient for i in carrying):
        return shares

    incoming = [
        Draw(dtype_name(actual[i].dtype), i + 1000).normal(actual[i].shape) for i in carrying
    ]

    def gradients(
        results: list[Tensor], inputs: dict[str, Any], where: str, make: Layout
    ) -> list[Any]:
        seeds = [make(sample.values, sample.dtype, where) for sample in incoming]
        with default_place(where):
            wanted = [inputs[name] for name in leaves]
            return list(
                paddle.grad([results[i] for i in carrying], wanted, seeds, allow_unused=True)
            )

    pairs = zip(
        gradients(actual, given, place, layout), gradients(expected, exact, "cpu", _in_float64)
    )
    for name, (ours, theirs) in zip(leaves, pairs):
        sample = samples[name]
        values = [
            np.zeros_like(sample.values) if g is None else to_numpy(g) for g in (ours, theirs)
        ]
        right_dtype = ours is None or dtype_name(ours.dtype) == sample.dtype
        shares[f"gradient of {name}"] = (
            tolerance.used(values[0], values[1], sample.dtype) if right_dtype else np.inf
        )
    return shares


def _in_float64(values: np.ndarray, dtype: str, place: str) -> Tensor:
    return to_tensor(values, "float64" if dtype in EPSILON else dtype, place)


def _as_list(results: Tensor | Sequence[Tensor]) -> list[Tensor]:
    listed = results if isinstance(results, (tuple, list)) else [results]
    return [result for result in listed if result is not None]
