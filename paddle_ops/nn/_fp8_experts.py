"""The fp8 weights of `MoE`: made from float ones, or read from a checkpoint."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from .._extension.versions import dtype_name
from ..functional.block_fp8 import quantize_fp8

_SIDE = 128


def quantized(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return the codes, as uint8, and the scales of each matrix's transpose."""
    codes, scales = quantize_fp8(weight.detach().transpose([0, 2, 1]), (_SIDE, _SIDE))
    return _bits(codes), scales


def from_checkpoint(
    checkpoint: Mapping[str, Any], experts: Sequence[str], hidden: int, width: int, place: Any
) -> list[tuple[Tensor, Tensor]]:
    """Return these experts' stacked codes and scales: of gate_up, and of down."""
    if width % _SIDE:
        raise ValueError(
            f"MoE: intermediate_size must be a multiple of {_SIDE} for the gate's blocks and up's "
            f"to be joined, but is {width}"
        )

    def stacked(names: Sequence[str], suffix: str, shape: Sequence[int]) -> Tensor:
        keys = [f"{expert}.{name}.{suffix}" for expert in experts for name in names]
        matrices = np.stack([_read(checkpoint, key, shape, suffix == "weight") for key in keys])
        return paddle.to_tensor(matrices.reshape(len(experts), -1, shape[1]), place=place)

    return [
        (
            stacked(names, "weight", shape),
            stacked(names, "weight_scale_inv", [-(-n // _SIDE) for n in shape]),
        )
        for names, shape in (
            (("gate_proj", "up_proj"), [width, hidden]),
            (("down_proj",), [hidden, width]),
        )
    ]


def _bits(codes: Tensor) -> Tensor:
    """uint8 is saved, loaded and moved alike by every Paddle."""
    return codes.view("uint8") if dtype_name(codes.dtype) == "float8_e4m3fn" else codes


def _read(
    checkpoint: Mapping[str, Any], key: str, shape: Sequence[int], is_codes: bool
) -> np.ndarray:
    if key not in checkpoint:
        raise ValueError(f"MoE: the checkpoint has no {key}")
    value = checkpoint[key]
    array = np.asarray(_bits(value).numpy() if isinstance(value, Tensor) else value)
    if array.dtype.name not in (("float8_e4m3fn", "uint8") if is_codes else ("float32",)):
        expected = "float8_e4m3fn, or uint8 that holds it" if is_codes else "float32"
        raise TypeError(f"MoE: {key} must be {expected}, but is {array.dtype}")
    if list(array.shape) != list(shape):
        raise ValueError(f"MoE: {key} must have shape {list(shape)}, but has {list(array.shape)}")
    return array.view(np.uint8) if is_codes else array
