"""What rules ask before they take a fused path, and the way back to the stock one."""

from __future__ import annotations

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


def stock_class(layer: Any) -> Any:
    """Return the layer's class before any `convert`."""
    return layer.__dict__.get("_stock_class") or type(layer)


def is_plain(layer: Any, *kinds: type) -> bool:
    """Tell whether it is of just one of these classes, with no hook or forward of its own."""
    own = layer.__dict__
    hooked = own["_forward_pre_hooks"] or own["_forward_post_hooks"] or "forward" in own
    return not hooked and stock_class(layer) in kinds


def is_silu(layer: Any) -> bool:
    """Tell whether calling it computes SiLU and does nothing else."""
    return isinstance(layer, paddle.nn.Layer) and is_plain(layer, paddle.nn.Silu)
