"""Matrix products over consecutive groups of rows, as in a mixture of experts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from paddle import Tensor

from .._extension.call import operator
from .._extension.versions import dtype_name

_batched_gemm = operator("grouped_gemm", "batched_gemm")


def batched_gemm(
    lhs: Tensor,
    rhs: Tensor,
    batch_sizes: Sequence[int] | np.ndarray | Tensor,
    trans_lhs: bool = False,
    trans_rhs: bool = False,
    *,
    bias: Tensor | None = None,
    out_dtype: Any = None,
) -> Tensor:
    """Multiply each group of rows of lhs `[M, K]`; group g is the next `batch_sizes[g]` rows.

    | flag | rhs | result |
    |---|---|---|
    | none | `[G, K, N]` | `[M, N]`: group g times rhs[g], plus bias[g] |
    | `trans_rhs` | `[G, N, K]` | `[M, N]`: group g times rhs[g]ᵀ, plus bias[g] |
    | `trans_lhs` | `[M, N]` | `[G, K, N]`: group g of lhs, transposed, times group g of rhs |

    A list, tuple or array of sizes must sum to M. A tensor may sum to less, and the rows left over
    give zero; on the GPU it is never copied to the host. `out_dtype` may be float32.

    >>> import paddle
    >>> experts = paddle.to_tensor([[[1.0]], [[10.0]]])
    >>> batched_gemm(paddle.to_tensor([[1.0], [2.0], [3.0]]), experts, [1, 2]).tolist()
    [[1.0], [20.0], [30.0]]
    """
    if out_dtype is not None:
        out_dtype = dtype_name(out_dtype)
    return _batched_gemm(
        "batched_gemm",
        lhs=lhs,
        rhs=rhs,
        batch_sizes=batch_sizes,
        trans_lhs=trans_lhs,
        trans_rhs=trans_rhs,
        bias=bias,
        out_dtype=out_dtype,
    )[0]
