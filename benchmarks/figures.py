"""Reads the committed results."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

PROJECT = Path(__file__).resolve().parents[1]
RESULTS = PROJECT / "benchmarks/results"
BLOCKS = ("moe", "delta_rule", "block_fp8")
FAMILIES = (
    *BLOCKS,
    "row_norm",
    "channel_norm",
    "causal_conv",
    "engram",
    "elementwise",
    "grouped_gemm",
)
OURS = "paddle_ops"
LEVEL = 0.97  # of the best peer's speed


@dataclass(frozen=True)
class Figure:
    """One pass of one case."""

    family: str
    case: dict[str, Any]
    number: int

    @property
    def title(self) -> str:
        return str(self.case["name"]) + (", backward" if self.number else "")

    @property
    def us(self) -> float:
        return float(self.case["us"][OURS][self.number])

    @property
    def efficiency(self) -> float:
        return float(self.case["floor_us"][self.number]) / self.us

    @property
    def target(self) -> float | None:
        return dict(enumerate(self.case["target"])).get(self.number)

    @property
    def best_peer(self) -> tuple[float, str] | None:
        times = self.case["us"].items()
        return min(((us[self.number], name) for name, us in times if name != OURS), default=None)

    @property
    def ratio(self) -> float:
        return self.best_peer[0] / self.us if self.best_peer else float("nan")

    @property
    def loses(self) -> bool:
        return self.ratio < LEVEL


def load(place: str) -> tuple[dict[str, dict[str, Any]], list[Figure]]:
    """Return each family's run, and all figures."""
    runs, figures = {}, []
    for family in FAMILIES:
        stored = json.loads((RESULTS / f"{family}-{place}.json").read_bytes())
        runs[family] = stored["run"]
        for case in stored["cases"]:
            figures += [Figure(family, case, number) for number in range(len(case["us"][OURS]))]
    return runs, figures
