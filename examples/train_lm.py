"""Trains a small byte-level language model twice from the same weights: on the fused operators,
and on their pure-Paddle references. Then writes some text through the decode operators.

On several devices: python -m paddle.distributed.launch examples/train_lm.py
"""

from __future__ import annotations

import argparse
import json
import statistics
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import paddle
from byte_model import VOCABULARY, ByteModel, Cache, ReferenceModel

import paddle_ops

FAMILIES = ("row_norm", "causal_conv", "engram", "grouped_gemm", "moe")
CONTEXT = 64
PROMPT_BYTES = 24


class Trainer:
    """One model, its optimizer, and its record."""

    def __init__(self, model: ByteModel, ranks: int) -> None:
        self._ranks = ranks
        self._model = paddle.DataParallel(model) if ranks > 1 else model
        self._optimizer = paddle.optimizer.AdamW(3e-3, parameters=model.parameters())
        self.losses: list[float] = []
        self.seconds: list[float] = []

    def step(self, windows: paddle.Tensor) -> None:
        started = time.perf_counter()
        logits = self._model(windows[:, :-1])
        loss = paddle.nn.functional.cross_entropy(logits, windows[:, 1:])
        loss.backward()
        self._optimizer.step()
        self._optimizer.clear_grad()
        total = loss.detach().reshape([1])
        if self._ranks > 1:
            paddle.distributed.all_reduce(total)
        self.losses.append(total.item() / self._ranks)  # waits for the device
        self.seconds.append(time.perf_counter() - started)


@paddle.no_grad()
def generate(
    model: ByteModel, prompt: bytes, count: int, random: np.random.Generator
) -> tuple[bytes, float]:
    """Return the continued text, and how far decoding's logits are from those of a full pass."""
    tokens, cache, decoded = list(prompt), Cache(), []
    unseen = list(prompt)
    for _ in range(count):
        logits = model(paddle.to_tensor([unseen], "int64"), cache).numpy()[0, -1]
        decoded.append(logits)
        unseen = [int(np.argmax(logits / 0.6 + random.gumbel(size=VOCABULARY)))]
        tokens += unseen
    full = model(paddle.to_tensor([tokens[:-1]], "int64")).numpy()[0, -count:]
    return bytes(tokens), float(np.abs(full - np.array(decoded)).max())


def read_options() -> tuple[argparse.Namespace, bytes]:
    """Return the options and the training text."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "text", nargs="?", type=Path, help="a file; by default Python's help topics"
    )
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--batch", type=int, default=16, help="sequences a step, over all ranks")
    parser.add_argument("--report", type=Path, help="write the losses to this JSON file")
    options = parser.parse_args()
    ranks = paddle.distributed.get_world_size()
    if options.steps < 1 or options.batch < 1 or options.batch % ranks:
        parser.error(f"--steps must be positive, and --batch a positive multiple of {ranks}")
    if options.report and not options.report.parent.is_dir():
        parser.error(f"--report: there is no folder {options.report.parent}")
    try:
        text = options.text.read_bytes() if options.text else "\n".join(topics.values()).encode()
    except OSError as error:
        parser.error(f"cannot read the text: {error}")
    if len(text) <= CONTEXT:
        parser.error(f"the text must have more than {CONTEXT} bytes, but has {len(text)}")
    return options, text


def main() -> int:
    """Train, compare and generate."""
    options, text = read_options()
    rank, ranks = paddle.distributed.get_rank(), paddle.distributed.get_world_size()
    if ranks > 1:
        paddle.distributed.init_parallel_env()
    paddle_ops.load(*FAMILIES)

    def say(message: str) -> None:
        if rank == 0:
            print(message, flush=True)

    paddle.seed(0)
    model, twin = ByteModel(), ReferenceModel()
    twin.set_state_dict(model.state_dict())
    fused, stock = Trainer(model, ranks), Trainer(twin, ranks)
    say(f"Training on {len(text):,} bytes, on {ranks} x {paddle.get_device()}")
    say(f"{'step':>6}{'fused loss':>14}{'reference loss':>16}")
    data, random = np.frombuffer(text, np.uint8), np.random.default_rng(0)
    for step in range(1, options.steps + 1):
        starts = random.integers(len(data) - CONTEXT, size=options.batch)[rank::ranks]
        windows = paddle.to_tensor(data[starts[:, None] + np.arange(CONTEXT + 1)].astype("int64"))
        fused.step(windows)
        stock.step(windows)
        if step in (1, options.steps) or step % 25 == 0:
            say(f"{step:6}{fused.losses[-1]:14.5f}{stock.losses[-1]:16.5f}")

    gaps = np.abs(np.subtract(fused.losses, stock.losses))
    say(
        f"\nThe losses differ by at most {gaps[:20].max():.1e} in the first 20 steps, "
        f"and {gaps.max():.1e} in all."
    )
    if paddle.get_device() == "cpu":  # a model this small leaves a GPU waiting for Python
        ours, theirs = (1000 * statistics.median(trainer.seconds) for trainer in (fused, stock))
        say(f"A step takes {ours:.1f} ms fused and {theirs:.1f} ms with the references.")

    sample, logit_gap = generate(model, text[:PROMPT_BYTES], 200, random)
    printable = "".join(
        c if c.isprintable() or c == "\n" else "?" for c in sample.decode(errors="replace")
    )
    say(
        f"Decoding agrees with a full pass to {logit_gap:.1e} in the logits. "
        f"It wrote:\n\n{printable}"
    )
    if options.report and rank == 0:
        report = {"fused": fused.losses, "reference": stock.losses, "logit_gap": logit_gap}
        options.report.write_text(json.dumps(report))
    return 0


if __name__ == "__main__":
    sys.exit(main())
