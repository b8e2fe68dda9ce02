"""`python -m benchmarks.models`: training steps on the CPU, before and after one changed line.

It needs Paddle 3 and PaddleFormers.
"""

from __future__ import annotations

import json
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import paddle

from paddle_ops import nn

from .figures import RESULTS
from .machine import describe_machine
from .small_models import MODELS, VOCABULARY, small_model

ROUNDS = 21
# A model's width, and the shape of its batch.
SIZES = {64: (2, 32), 128: (2, 256)}
TABLE_ROWS = (10**6, 10**7)
EXPERTS = {"num_experts": 64, "n_routed_experts": 64, "num_experts_per_tok": 8}


def _step_ms(models: Sequence[Any], loss: Callable[[Any], Any]) -> list[float]:
    """The models take turns, so that a busy moment of the machine falls on all alike."""
    optimizers = [paddle.optimizer.SGD(1e-4, model.parameters()) for model in models]
    times: list[list[float]] = [[] for _ in models]
    for _ in range(1 + ROUNDS):
        for model, optimizer, own in zip(models, optimizers, times):
            started = time.perf_counter()
            loss(model).backward()
            optimizer.step()
            optimizer.clear_grad(set_to_zero=False)
            own.append(1000 * (time.perf_counter() - started))
    return [round(statistics.median(own[1:]), 2) for own in times]


def converted(name: str, width: int) -> list[float]:
    """Return a step's milliseconds before and after `convert`."""
    sizes = {key: size for key, size in EXPERTS.items() if key in MODELS[name][2]}
    sizes |= {"intermediate_size": 3 * width, "moe_intermediate_size": width // 2}
    stock, fused = (small_model(name, hidden_size=width, **sizes) for _ in range(2))
    tokens = paddle.randint(3, VOCABULARY, SIZES[width])
    return _step_ms(
        [stock, nn.convert(fused, verbose=False)],
        lambda model: model(input_ids=tokens, labels=tokens, return_dict=True).loss,
    )


def table_steps(sparse: bool) -> list[float]:
    """Return the milliseconds of an Engram layer's step, for each size of table."""
    hidden, tokens = paddle.randn([2, 256, 128]), paddle.randint(0, 50000, [2, 256])
    layers = [nn.Engram(128, 256, rows // 16, sparse=sparse) for rows in TABLE_ROWS]
    return _step_ms(layers, lambda layer: layer(hidden, tokens).sum())


if __name__ == "__main__":
    paddle.set_device("cpu")
    tables = zip(TABLE_ROWS, table_steps(sparse=False), table_steps(sparse=True))
    record = {
        "run": describe_machine("cpu"),
        "sizes": [f"width {width}, {b} × {t} tokens" for width, (b, t) in SIZES.items()],
        "models": {MODELS[name][0]: [converted(name, width) for width in SIZES] for name in MODELS},
        "tables": {f"{rows:,}": times for rows, *times in tables},
    }
    print(record)
    (RESULTS / "models-cpu.json").write_text(json.dumps(record) + "\n")
