"""`python -m benchmarks.models`: training steps on the CPU, before and after one changed line.

It needs Paddle 3 and PaddleFormers.
"""

from __future__ import annotations

import json
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import paddle

from paddle_ops import nn

from .figures import RESULTS
from .machine import describe_machine
from .small_models import MODELS, VOCABULARY, small_model

TOKENS, ROUNDS = (2, 256), 7
SIZES = {"hidden_size": 128, "intermediate_size": 384, "moe_intermediate_size": 64}
EXPERTS = {"num_experts": 64, "n_routed_experts": 64, "num_experts_per_tok": 8}


def _step_ms(parameters: list[Any], loss: Callable[[], Any]) -> float:
    optimizer, times = paddle.optimizer.SGD(1e-4, parameters), []
    for _ in range(1 + ROUNDS):
        started = time.perf_counter()
        loss().backward()
        optimizer.step()
        optimizer.clear_grad(set_to_zero=False)
        times.append(1000 * (time.perf_counter() - started))
    return round(statistics.median(times[1:]), 2)


def converted(name: str) -> list[float]:
    """Return a step's milliseconds before and after `convert`."""
    known = {key: size for key, size in EXPERTS.items() if key in MODELS[name][2]}
    model, tokens = small_model(name, **SIZES, **known), paddle.randint(3, VOCABULARY, TOKENS)

    def loss() -> Any:
        return model(input_ids=tokens, labels=tokens, return_dict=True).loss

    before = _step_ms(model.parameters(), loss)
    return [before, _step_ms(nn.convert(model, verbose=False).parameters(), loss)]


def sparse_table(rows: int) -> list[float]:
    """Return the milliseconds of an Engram layer's step, dense and sparse."""
    hidden, tokens = paddle.randn([*TOKENS, 128]), paddle.randint(0, 50000, TOKENS)
    layers = (nn.Engram(128, 256, rows // 16, sparse=sparse) for sparse in (False, True))
    return [_step_ms(one.parameters(), partial(_sum_of, one, hidden, tokens)) for one in layers]


def _sum_of(layer: Any, *inputs: Any) -> Any:
    return layer(*inputs).sum()


if __name__ == "__main__":
    paddle.set_device("cpu")
    record = {
        "run": describe_machine("cpu"),
        "models": {MODELS[name][0]: converted(name) for name in MODELS},
        "tables": {f"{rows:,}": sparse_table(rows) for rows in (10**6, 10**7)},
    }
    print(record)
    (RESULTS / "models-cpu.json").write_text(json.dumps(record) + "\n")
