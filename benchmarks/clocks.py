"""Clocks with one interface: `start()` and `stop()` around each call, then `read()`.

On the GPU, `start()` first overwrites L2, so that no call finds its inputs there.
"""

from __future__ import annotations

import ctypes
import time
from typing import Any, Protocol

import paddle

from .data import uses_torch


class Clock(Protocol):
    """A second `start()` before `stop()` starts afresh."""

    method: str

    def open(self) -> None: ...
    def start(self) -> None: ...
    def stop(self) -> None: ...
    def read(self) -> list[float]:
        """Return the microseconds of each call since `open()`."""


class HostClock:
    """Wall time, for the CPU."""

    method = "wall time"

    def open(self) -> None:
        self._times: list[float] = []

    def start(self) -> None:
        self._started = time.perf_counter()

    def stop(self) -> None:
        self._times.append((time.perf_counter() - self._started) * 1e6)

    def read(self) -> list[float]:
        return self._times


class WallClock(HostClock):
    """Wall time from an idle GPU until it is idle again."""

    def start(self) -> None:
        paddle.device.synchronize()
        super().start()

    def stop(self) -> None:
        paddle.device.synchronize()
        super().stop()


class _Driver:
    """Calls the CUDA driver's functions by name."""

    def __init__(self) -> None:
        self._library = ctypes.CDLL("libcuda.so.1")

    def __call__(self, function: str, *arguments: Any) -> None:
        if status := getattr(self._library, function)(*arguments):
            raise RuntimeError(f"{function} failed with CUDA error {status}")


class KernelClock:
    """The sum of a call's kernels, copies and memsets, as CUPTI reports them through PyTorch."""

    method = "kernel time by CUPTI"

    def __init__(self) -> None:
        import torch

        self._torch, self._driver = torch, _Driver()
        # On one stream, the order of the kernels says whose they are.
        torch.cuda.set_stream(torch.cuda.ExternalStream(_paddle_stream()))
        # No contender fills a complex tensor or spins, so those two kernels mark start and stop.
        self._evictor = torch.empty(1 << 23, dtype=torch.complex128, device="cuda")

    def open(self) -> None:
        self._profile = self._torch.autograd.profiler.profile(
            use_cpu=False, use_device="cuda", use_kineto=True
        )
        self._profile.__enter__()

    def start(self) -> None:
        # Lines loaded as evict-last, as torch.compile's often are, would outlive the fill.
        self._torch.cuda.synchronize()
        self._driver("cuCtxResetPersistingL2Cache")
        self._evictor.fill_(1)

    def stop(self) -> None:
        self._torch.cuda._sleep(0)

    def read(self) -> list[float]:
        self._profile.__exit__(None, None, None)
        on_card = self._torch.autograd.DeviceType.CUDA
        events = [e for e in self._profile.kineto_results.events() if e.device_type() == on_card]
        times, total = [], 0.0
        for event in sorted(events, key=lambda event: event.start_ns()):
            if "FillFunctor<c10::complex<double>" in event.name():
                total = 0.0
            elif "spin_kernel" in event.name():
                times.append(total)
            else:
                total += event.duration_ns() / 1000
        return times


class EventClock:
    """CUDA events, through the driver alone. It includes the gaps around kernels, a few µs."""

    method = "CUDA events"

    def __init__(self) -> None:
        self._driver = _Driver()
        self._stream = ctypes.c_void_p(_paddle_stream())
        # Large enough to keep the card busy while the host queues the call.
        self._evictor = paddle.empty([1 << 28], "int32")

    def _record(self) -> ctypes.c_void_p:
        event = ctypes.c_void_p()
        self._driver("cuEventCreate", ctypes.byref(event), 0)
        self._driver("cuEventRecord", event, self._stream)
        self._events.append(event)
        return event

    def open(self) -> None:
        self._events: list[ctypes.c_void_p] = []
        self._spans: list[tuple[ctypes.c_void_p, ctypes.c_void_p]] = []

    def start(self) -> None:
        memory = ctypes.c_void_p(self._evictor.data_ptr())
        self._driver(
            "cuMemsetD32Async", memory, 1, ctypes.c_size_t(self._evictor.shape[0]), self._stream
        )
        self._started = self._record()

    def stop(self) -> None:
        self._spans.append((self._started, self._record()))

    def read(self) -> list[float]:
        paddle.device.synchronize()
        times, milliseconds = [], ctypes.c_float()
        for span in self._spans:
            self._driver("cuEventElapsedTime", ctypes.byref(milliseconds), *span)
            times.append(milliseconds.value * 1000)
        for event in self._events:
            self._driver("cuEventDestroy_v2", event)
        return times


def _paddle_stream() -> int:
    return int(paddle.device.current_stream().stream_base.cuda_stream)


def clock_for(place: str) -> Clock:
    """Return the best clock that is available."""
    if place == "cpu":
        return HostClock()
    return KernelClock() if uses_torch(place) else EventClock()
