"""`python -m benchmarks.prefetch`: what Engram's table costs on the host, if it is prefetched.

A step is 10 ms of PyTorch's matrix products, and then the lookup. It needs a GPU.
"""

from __future__ import annotations

import json
from types import SimpleNamespace
from typing import Any

import numpy as np
import paddle

from paddle_ops import functional
from paddle_ops.nn._host_table import HostTable

from .case import Input
from .clocks import WallClock, clock_for
from .contenders import Contender
from .data import as_torch, make
from .figures import RESULTS
from .machine import describe_machine
from .measure import median_times

TABLE, ROWS, PRODUCTS = (1 << 22, 128), (6, 4096, 16), 29


def measure() -> dict[str, float]:
    """Return the wall time of a step in µs, for each place of the table."""
    clock_for("gpu")  # puts PyTorch on Paddle's stream
    table = make(Input(TABLE, "bfloat16", False), "gpu")
    host, layer = (
        HostTable(TABLE, "bfloat16", False),
        SimpleNamespace(value=SimpleNamespace(weight=table), conv_w=table),
    )
    rows = paddle.to_tensor(np.random.default_rng(0).integers(0, TABLE[0], ROWS))
    x, weight = (
        as_torch(make(Input(shape, "bfloat16", False), "gpu"))
        for shape in ((8192, 4096), (4096, 4096))
    )

    def step(on_host: bool, prefetches: bool) -> Any:
        if prefetches:
            host.prefetch(layer, rows)
        for _ in range(PRODUCTS):
            x @ weight
        return host.look_up(layer, rows) if on_host else functional.engram_lookup(table, rows)

    places = {
        "on the GPU": (False, False),
        "on the host, prefetched": (True, True),
        "on the host": (True, False),
    }
    contenders = {
        name: Contender(step, {"on_host": a, "prefetches": b}, ())
        for name, (a, b) in places.items()
    }
    median_times(WallClock(), contenders, 3)
    return {name: us for name, (us,) in median_times(WallClock(), contenders, 15).items()}


if __name__ == "__main__":
    paddle.set_device("gpu")
    record = {"run": describe_machine("gpu"), "us": measure()}
    print(record["us"])
    (RESULTS / "prefetch-gpu.json").write_text(json.dumps(record) + "\n")
