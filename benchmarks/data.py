"""Makes a case's tensors, and shows the same memory to PyTorch where that is installed."""

from __future__ import annotations

import importlib.util
import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import paddle

from paddle_ops import functional
from paddle_ops._check.tensors import to_tensor
from paddle_ops._extension.versions import HAS_NATIVE_FP8, dtype_name

from .case import FP8_FORMATS, Input

HAS_TORCH = importlib.util.find_spec("torch") is not None


def uses_torch(place: str) -> bool:
    """Tell whether PyTorch can work on this place."""
    if not HAS_TORCH:
        return False
    import torch

    return place == "cpu" or bool(torch.cuda.is_available())


def strides_of(tensor: paddle.Tensor) -> list[int]:
    """Return the strides in elements."""
    return list(tensor.get_strides())


def as_torch(tensor: paddle.Tensor, fp8_format: str | None = None) -> Any:
    """Return a torch tensor over the same memory; on the CPU, over a copy."""
    import torch

    name = f"float8_{fp8_format}" if fp8_format else dtype_name(tensor.dtype)
    dtype = getattr(torch, name)
    if tensor.place.is_cpu_place():
        return torch.from_numpy(tensor.numpy()).view(dtype)
    strides = strides_of(tensor)
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, strides))
    interface = {
        "shape": (span * dtype.itemsize,),
        "typestr": "|u1",
        "data": (tensor.data_ptr(), False),
        "version": 2,
    }
    if tensor.place.is_gpu_place():
        memory = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface, owner=tensor))
    else:
        pinned = SimpleNamespace(__array_interface__=interface, owner=tensor)
        memory = torch.from_numpy(np.asarray(pinned))
    return memory.view(dtype).as_strided(tensor.shape, strides)


def make(spec: Input, place: str) -> paddle.Tensor:
    """Return the tensor that `spec` describes."""
    order = list(spec.order or range(len(spec.shape)))
    shape = [spec.shape[axis] for axis in order]
    if spec.values is not None:
        tensor = to_tensor(np.transpose(spec.values, order), spec.dtype, place)
    else:
        tensor = _normal(shape, spec, place)
    if order != sorted(order):
        tensor = tensor.transpose(np.argsort(order).tolist())
    if spec.pinned:
        tensor = tensor.pin_memory()
    tensor.stop_gradient = not spec.gradient
    return tensor


def gradient_like(result: paddle.Tensor, place: str) -> paddle.Tensor:
    """Return a random incoming gradient, laid out as the result is."""
    order = np.argsort([-stride for stride in strides_of(result)], kind="stable").tolist()
    return make(Input(result.shape, dtype_name(result.dtype), False, order=order), place)


def _normal(shape: Sequence[int], spec: Input, place: str) -> paddle.Tensor:
    fp8_format = spec.dtype if spec.dtype in FP8_FORMATS else None
    if place == "gpu" and uses_torch(place):
        import torch

        stored = (
            (f"float8_{fp8_format}" if HAS_NATIVE_FP8 else "uint8") if fp8_format else spec.dtype
        )
        tensor = paddle.empty(shape, stored)
        drawn = torch.empty(shape, device="cuda").normal_(spec.mean, spec.std)
        if spec.first_columns is not None:
            drawn[:, : spec.first_columns.shape[1]] = torch.from_numpy(spec.first_columns)
        as_torch(tensor, fp8_format).copy_(drawn)
        return tensor
    if place == "gpu" and spec.first_columns is None:
        tensor = paddle.normal(spec.mean, spec.std, shape)
        return functional.to_fp8(tensor, fp8_format) if fp8_format else tensor.astype(spec.dtype)
    values = (
        _random.standard_normal(math.prod(shape), np.float32).reshape(shape) * spec.std + spec.mean
    )
    if spec.first_columns is not None:
        values[:, : spec.first_columns.shape[1]] = spec.first_columns
    tensor = to_tensor(values, "float32" if fp8_format else spec.dtype, place)
    return functional.to_fp8(tensor, fp8_format) if fp8_format else tensor


_random = np.random.default_rng(0)
