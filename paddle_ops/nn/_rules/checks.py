"""What rules ask before they take a fused path, and the way back to the stock one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import paddle
from paddle import Tensor

from ..._extension.versions import auto_cast_dtype, dtype_name, is_distributed


def fuses(x: Tensor, *others: Tensor) -> bool:
    """Tell whether our operators give the dtype that the stock ones would, and take the tensors."""
    dtype = dtype_name(x.dtype)
    if dtype not in ("float32", "float16", "bfloat16") or auto_cast_dtype() not in (None, dtype):
        return False
    return all(t.dtype == x.dtype and not is_distributed(t) for t in (x, *others))


def fuses_with_wide_weight(x: Tensor, weight: Tensor) -> bool:
    """The same for a layer that returns x's dtype even if its weight is float32."""
    is_wide = dtype_name(weight.dtype) == "float32" and not is_distributed(weight)
    return fuses(x) if is_wide else fuses(x, weight)


def may_be_equal(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """Compare shapes. In a graph, a size that is not known yet may equal any."""
    return len(first) == len(second) and all(
        not (isinstance(a, int) and isinstance(b, int)) or min(a, b) < 0 or a == b
        for a, b in zip(first, second)
    )


def stock_class(layer: Any) -> Any:
    """Return the layer's class before any `convert`."""
    return getattr(layer, "__dict__", {}).get("_stock_class", type(layer))


def is_plain(layer: Any, kind: type) -> bool:
    """Tell whether it is of just this class, with no hook or forward of its own."""
    return are_plain([layer], kind)


def are_plain(layers: Sequence[Any], kind: type) -> bool:
    """The same for many layers."""
    return all(type(one) is kind or stock_class(one) is kind for one in layers) and not any(
        one._forward_pre_hooks or one._forward_post_hooks or "forward" in one.__dict__
        for one in layers
    )


def is_silu(layer: Any) -> bool:
    """Tell whether calling it computes SiLU and does nothing else."""
    return is_plain(layer, paddle.nn.Silu)
