"""All that differs between Paddle 2.6 and Paddle 3 in Python."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import paddle
from paddle.base import core

from .graph_writes import protect_write, refuse_saving_older_graphs

_Function = TypeVar("_Function", bound=Callable[..., Any])

# A development build calls itself 0.0.0.
PADDLE_MAJOR = int(paddle.__version__.split(".")[0]) or 3
HAS_NATIVE_FP8 = PADDLE_MAJOR >= 3
SOT_TRACES_OURS = hasattr(paddle.jit, "marker")  # from Paddle 3.1 on
# Our grad node rests on Paddle's internals, so it serves only the releases that it is tested with.
TESTED_WITH_GRAD_NODE = paddle.__version__ in (
    "2.6.2",
    "3.0.0",
    "3.1.0",
    "3.1.1",
    "3.2.0",
    "3.2.1",
    "3.2.2",
    "3.3.0",
    "3.3.1",
)

_amp: Any = paddle.framework._dygraph_tracer() if PADDLE_MAJOR < 3 else core._get_amp_attrs()
_AMP_OFF = core.AmpLevel.O0

# paddle.is_grad_enabled, less its Python frames.
is_grad_enabled: Callable[[], bool] = (
    core._has_grad if PADDLE_MAJOR >= 3 else functools.partial(getattr, _amp, "_has_grad")
)


def dtype_name(dtype: Any) -> str:
    """Return "float32", "bfloat16" and so on, for any of Paddle's ways to spell a dtype."""
    name = str(getattr(dtype, "name", getattr(dtype, "__name__", dtype))).lower()
    return {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "fp64": "float64"}.get(
        name, name.replace("fp8_", "float8_")
    )


def auto_cast_dtype() -> str | None:
    """Return the dtype that `auto_cast` computes in, or None outside it."""
    return None if _amp._amp_level == _AMP_OFF else str(_amp._amp_dtype)


def traced_as_one_call(function: _Function) -> _Function:
    """Make `to_static` record calls of the function instead of looking into it."""
    if SOT_TRACES_OURS:
        paddle.jit.marker.unified(function)
        return function
    # An older SOT would look into it and miscompile it, so there ours run eagerly.
    from paddle.jit.sot.utils.paddle_api_config import add_break_graph_apis

    paddle.jit.not_to_static(function)
    add_break_graph_apis([function])
    core.eval_frame_skip_file_prefix((function.__code__.co_filename, os.path.dirname(__file__)))
    return function


def is_symbol(value: object) -> bool:
    """Tell whether the value stands for a tensor in a graph that is being traced."""
    if PADDLE_MAJOR >= 3 and isinstance(value, paddle.pir.Value):
        return True
    return isinstance(value, (paddle.static.Variable, paddle.Tensor))


def is_distributed(tensor: Any) -> bool:
    """Tell whether a tensor, or a graph's value, comes from `paddle.distributed.shard_tensor`."""
    return tensor is not None and hasattr(tensor, "is_dist") and bool(tensor.is_dist())


def append_operator(
    name: str, inputs: dict[str, Any], outputs: Sequence[str], arguments: str, writes: Sequence[str]
) -> list[Any]:
    """Add a registered operator to the graph that is being traced, and return its outputs.

    If it `writes` some inputs, its in-place form is taken.
    """
    name += "_inplace" if writes else ""
    if PADDLE_MAJOR >= 3 and paddle.framework.in_pir_mode():
        values = list(paddle._C_ops._run_custom_op(name, *inputs.values(), arguments))
        if writes:
            protect_write(values[0].get_defining_op())
        return values[: len(outputs)]
    helper = paddle.base.layer_helper.LayerHelper(name)
    results = {output: helper.create_variable(dtype="float32") for output in outputs}
    if writes:
        refuse_saving_older_graphs()
    updated = {f"{key}_updated": inputs[key] for key in writes}
    helper.append_op(
        type=name, inputs=inputs, outputs={**results, **updated}, attrs={"arguments": arguments}
    )
    return list(results.values())


@contextlib.contextmanager
def quiet_registration() -> Iterator[None]:
    """Hide the "has been registered" that Paddle logs for each library loaded earlier."""
    with tempfile.TemporaryFile() as log:
        standard_error = os.dup(2)
        os.dup2(log.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(standard_error, 2)
            os.close(standard_error)
            log.seek(0)
            for line in log.read().decode(errors="replace").splitlines():
                if "has been registered" not in line and "before InitGoogleLogging" not in line:
                    print(line, file=sys.stderr)
