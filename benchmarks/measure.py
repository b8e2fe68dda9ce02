"""Checks a case's contenders, then times them in turn."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Container, Sequence
from typing import Any

import numpy as np
import paddle

from paddle_ops._check.tensors import to_numpy

from .case import FP8_FORMATS, Case, Input, Peer
from .clocks import Clock, WallClock
from .contenders import Contender, PaddleContender, TorchContender
from .data import as_torch, make, uses_torch
from .figures import OURS
from .memory import kept_and_peak

# A coarse guard against timing a wrong result; the tests hold the fine tolerances.
_LARGEST_RELATIVE_ERROR = 0.03
_SMALL_CALL_BYTES = 50 << 20
_LARGEST_IDLE_POOL = 12 << 30


class Mismatch(Exception):
    """A contender's result is not the formula's."""


def median_times(
    clock: Clock, contenders: dict[str, Contender], rounds: int
) -> dict[str, list[float]]:
    """Return each contender's forward and backward time. They alternate, to share any drift."""
    labels = []
    clock.open()
    for _ in range(rounds):
        for name, contender in contenders.items():
            clock.start()
            results = contender.forward()
            clock.stop()
            labels.append((name, 0))
            if contender.incoming:
                contender.backward(results, clock.start)
                clock.stop()
                labels.append((name, 1))
            del results
    times = clock.read()
    if len(times) != len(labels):
        raise RuntimeError(f"the clock saw {len(times)} of {len(labels)} calls")
    medians: dict[str, list[float]] = {}
    for label in dict.fromkeys(labels):
        own = [us for us, whose in zip(times, labels) if whose == label]
        medians.setdefault(label[0], []).append(round(statistics.median(own), 2))
    return medians


def measure_rates(clock: Clock, place: str) -> dict[str, float]:
    """Return the bytes a microsecond of a large copy, and the operations of a large product."""
    count, side, dtype = (
        (1 << 28, 8192, "bfloat16") if place == "gpu" else (1 << 26, 1024, "float32")
    )
    tensors = {
        "source": make(Input([count], "float32", False), place),
        "target": make(Input([count], "float32", False), place),
        "a": make(Input([side, side], dtype, False), place),
        "b": make(Input([side, side], dtype, False), place),
    }
    if place == "cpu":
        source, target = (tensors[name].numpy() for name in ("source", "target"))
        copy = Contender(lambda: np.copyto(target, source), {}, ())
    elif uses_torch(place):
        tensors = {name: as_torch(tensor) for name, tensor in tensors.items()}
        copy = Contender(lambda: tensors["target"].copy_(tensors["source"]), {}, ())
    else:
        copy = Contender(lambda: paddle.assign(tensors["source"]), {}, ())
    product = Contender(lambda: tensors["a"] @ tensors["b"], {}, ())
    product.forward()
    times = {
        **median_times(clock, {"copy": copy}, 10),
        **median_times(clock, {"product": product}, 10),
    }
    return {
        "bytes_per_us": round(8 * count / times["copy"][0]),
        "flops_per_us": round(2 * side**3 / times["product"][0]),
    }


def measure_case(
    case: Case,
    place: str,
    clock: Clock,
    rates: dict[str, float],
    peers: Container[str],
    rounds: int,
) -> dict[str, Any]:
    """Return the case's record. A peer that is absent, fails or is wrong is skipped by name."""
    if place == "gpu":
        _release_pools()
    tensors = {name: make(spec, place) for name, spec in case.inputs.items()}
    leaves = [name for name, spec in case.inputs.items() if spec.gradient]
    with_torch = case.formula is not None and uses_torch(place)

    def torch_contender(function: Any, widen: bool = False) -> TorchContender:
        copies = {}
        for name, spec in case.inputs.items():
            copy = as_torch(tensors[name], spec.dtype if spec.dtype in FP8_FORMATS else None)
            if not spec.pinned:
                copy = (
                    copy.float()
                    if widen and spec.dtype in ("float16", "bfloat16")
                    else copy.clone()
                )
            copies[name] = _laid_out(function, name, copy).requires_grad_(spec.gradient)
        return TorchContender(function, copies, leaves)

    def paddle_contender(function: Any) -> PaddleContender:
        # What has no gradient may be a state that is updated in place.
        copies = {
            name: t if name in leaves or case.inputs[name].pinned else t.clone()
            for name, t in tensors.items()
        }
        return PaddleContender(function, copies, leaves)

    # All copies are made before anything runs.
    ours = PaddleContender(case.ours, tensors, leaves)
    ours.overwrites_incoming = False
    truth = torch_contender(case.formula, True) if with_torch else paddle_contender(case.reference)
    others: dict[str, Contender] = {}
    # A reference takes minutes on the largest cases, and says little beside Paddle's own operator.
    slow = None if case.stock or case.block or case.group == "extremes" else case.reference
    for name, function in (("paddle", case.stock), ("reference", slow)):
        if function and name in peers:
            others[name] = paddle_contender(function)
    torch_peers = [*case.formula_peers, *case.peers] if case.formula else []
    torch_peers = [name for name in torch_peers if name in peers]
    skipped = {} if with_torch else dict.fromkeys(torch_peers, "torch is not installed")
    for name in torch_peers if with_torch else ():
        function = (
            _compiled(case.formula) if name == "compile" else case.peers.get(name, case.formula)
        )
        others[name] = torch_contender(function)

    results = ours.forward()
    ours.draw_incoming(results, place)
    for contender in (truth, *others.values()):
        convert = as_torch if isinstance(contender, TorchContender) else lambda gradient: gradient
        contender.incoming = {number: convert(g) for number, g in ours.incoming.items()}
    expected = _outcome(truth, truth.forward())
    errors = {OURS: expect_agreement(_outcome(ours, results), expected)}
    contenders: dict[str, Contender] = {OURS: ours}
    for name, contender in others.items():
        try:
            names = [""] * len(results) + leaves
            own = [_laid_out(contender.function, *pair) for pair in zip(names, expected)]
            first, *rest = _outcome(contender, contender.forward())
            first = (
                contender.function.unpadded(first)
                if isinstance(contender.function, Peer)
                else first
            )
            errors[name] = expect_agreement([first, *rest], own)
            contenders[name] = contender
        except Exception as error:
            skipped[name] = f"{type(error).__name__}: {error}".splitlines()[0][:160]
    del truth, expected, results

    floors = [
        round(max(size / rates["bytes_per_us"], flops / rates["flops_per_us"]), 2)
        for size, flops in zip(case.bytes, case.flops)
    ]
    # On the CPU, whoever follows another contender finds that one's freed pages, or none.
    turns = [contenders] if place == "gpu" else [dict([pair]) for pair in contenders.items()]
    times = {name: us for turn in turns for name, us in median_times(clock, turn, rounds).items()}
    passes = 2 if ours.incoming else 1
    record: dict[str, Any] = {
        "name": case.name,
        "group": case.group,
        "bytes": case.bytes[:passes],
        "flops": case.flops[:passes],
        "floor_us": floors[:passes],
        "target": case.target,
        "us": times,
        "skipped": skipped,
    }
    if place == "gpu" and not is_small(case):
        record.update(_memory(ours))
    if place == "gpu" and case.block:
        record["wall_us"] = median_times(WallClock(), contenders, rounds)
        record["mib"] = {name: kept_and_peak(one) for name, one in contenders.items()}
        record["errors"] = errors
    return record


def _laid_out(function: Any, name: str, tensor: Any) -> Any:
    layouts = function.layouts if isinstance(function, Peer) else {}
    return layouts[name](tensor) if name in layouts else tensor


def _release_pools() -> None:
    """Neither framework can take memory from the other's pool."""
    if paddle.device.cuda.memory_reserved() > _LARGEST_IDLE_POOL:
        paddle.device.cuda.empty_cache()
    if uses_torch("gpu"):
        import torch

        if torch.cuda.memory_reserved() > _LARGEST_IDLE_POOL:
            torch.cuda.empty_cache()


def _compiled(formula: Any) -> Any:
    import torch

    torch._dynamo.reset()  # cases share their formulas' code, which may be compiled only so often
    return torch.compile(formula, dynamic=False)


def _outcome(contender: Contender, results: list[Any]) -> list[Any]:
    return results + (contender.backward(results, lambda: None) if contender.incoming else [])


def expect_agreement(outcome: Sequence[Any], expected: Sequence[Any]) -> list[float]:
    """Return each tensor's relative error, and raise Mismatch unless they are all small."""
    errors = []
    if len(outcome) != len(expected):
        raise Mismatch(f"{len(outcome)} results and gradients, where {len(expected)} are expected")
    for number, (actual, wanted) in enumerate(zip(outcome, expected)):
        if isinstance(wanted, paddle.Tensor):
            first, second = (to_numpy(t).astype(np.float64) for t in (actual, wanted))
            error = float(np.linalg.norm(first - second) / np.linalg.norm(second))
        else:
            actual = as_torch(actual) if isinstance(actual, paddle.Tensor) else actual
            actual = (
                actual.view(wanted.dtype)
                if actual.dtype.itemsize == wanted.dtype.itemsize == 1
                else actual
            )
            first, second = actual.detach().float(), wanted.detach().float()
            error = float((first.reshape(second.shape) - second).norm() / second.norm())
        if not error <= _LARGEST_RELATIVE_ERROR:
            raise Mismatch(f"result or gradient {number} has a relative error of {error:.3g}")
        errors.append(round(error, 5))
    return errors


def is_small(case: Case) -> bool:
    """Tell whether the host's time for a call may well exceed the card's."""
    return case.bytes[0] < _SMALL_CALL_BYTES


def host_times(case: Case) -> dict[str, float]:
    """Return the host's microseconds for a GPU call, launch included, without and with recording.

    Call it before any profiling: once CUPTI is attached, every launch costs several more.
    """
    tensors = {name: make(spec, "gpu") for name, spec in case.inputs.items()}

    def each_call() -> float:
        calls, times = 100, []
        for _ in range(7):
            paddle.device.synchronize()
            started = time.perf_counter()
            for _ in range(calls):
                case.ours(**tensors)
            times.append((time.perf_counter() - started) / calls * 1e6)
        return round(statistics.median(times), 1)

    with paddle.no_grad():
        figures = {"host_us": each_call()}
    if any(spec.gradient for spec in case.inputs.values()):
        figures["recording_host_us"] = each_call()
    return figures


def _memory(ours: Contender) -> dict[str, int]:
    """Return the bytes that forward keeps for backward, beyond its inputs and results."""
    before = paddle.device.cuda.memory_allocated()
    results = ours.forward()
    held = paddle.device.cuda.memory_allocated() - before
    returned = sum(math.prod(result.shape) * result.element_size() for result in results)
    return {"kept_bytes": held - returned}
