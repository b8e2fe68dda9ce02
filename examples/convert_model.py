"""Builds a small Qwen3-Next of PaddleFormers, converts it, trains it and generates with it.

It needs Paddle 3 and `pip install paddleformers==1.2.0`, and downloads nothing.
"""

from __future__ import annotations

import statistics
import sys
import time
from typing import Any
from unittest import mock

import paddle
from paddle import Tensor
from paddle.base import core

import paddle_ops


def small_qwen3_next() -> Any:
    """Return a model with random weights."""
    # These two import PaddleFleet, which is not on PyPI. This model never calls them.
    provider = type("GPTModelProvider", (), {"transform_rules": {}})
    sys.modules["paddleformers.transformers.gpt_provider"] = mock.Mock(GPTModelProvider=provider)
    sys.modules["paddleformers.transformers.fused_a2a"] = mock.Mock()
    from paddleformers.transformers.qwen3_next.configuration import Qwen3NextConfig
    from paddleformers.transformers.qwen3_next.modeling import Qwen3NextForCausalLM

    config = Qwen3NextConfig(
        vocab_size=256,
        hidden_size=128,
        num_hidden_layers=2,
        layer_types=["linear_attention", "full_attention"],
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=32,
        linear_num_key_heads=2,
        linear_num_value_heads=4,
        linear_key_head_dim=32,
        linear_value_head_dim=32,
        num_experts=32,
        num_experts_per_tok=4,
        moe_intermediate_size=64,
        shared_expert_intermediate_size=64,
        fuse_rms_norm=False,  # Paddle's has no CPU kernel
        _attn_implementation="eager",
    )
    return Qwen3NextForCausalLM(config)


def train(model: Any, optimizer: Any, tokens: Tensor, title: str) -> None:
    """Take some steps, and print the time and the peak memory of one."""
    memory = "host" if tokens.place.is_cpu_place() else "device"
    losses, seconds = [], []
    for _ in range(6):
        getattr(core, f"{memory}_memory_stat_reset_peak_value")("Allocated", 0)
        started = time.perf_counter()
        loss = model(input_ids=tokens[:, :-1], labels=tokens[:, 1:], return_dict=True).loss
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        losses.append(float(loss))  # waits for the device
        seconds.append(time.perf_counter() - started)
    peak = getattr(core, f"{memory}_memory_stat_peak_value")("Allocated", 0) / 2**20
    print(
        f"{title}: a step takes {1000 * statistics.median(seconds):.0f} ms and {peak:.0f} MiB. "
        f"The loss went from {losses[0]:.2f} to {losses[-1]:.2f}."
    )


def main() -> None:
    """Train before and after the one line, with the same optimizer."""
    paddle.seed(0)
    model = small_qwen3_next()
    optimizer = paddle.optimizer.AdamW(1e-2, parameters=model.parameters())
    tokens = paddle.to_tensor(list(b"one line. " * 52)[:514]).reshape([2, 257])
    train(model, optimizer, tokens, "Stock")

    paddle_ops.nn.convert(model)

    train(model, optimizer, tokens, "Converted")
    model.eval()
    written = model.generate(tokens[:1, :10], max_new_tokens=20, decode_strategy="greedy_search")
    print("It continues with", bytes(written[0][0].tolist()))


if __name__ == "__main__":
    main()
