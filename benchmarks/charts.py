"""Draws the committed results. Needs matplotlib."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from .figures import FAMILIES, LEVEL, OURS, load

_LOSS, _WIN = "#c0392b", "#2471a3"
_LARGEST_RATIO_SHOWN = 8


def _canvas(height: float) -> Any:
    import matplotlib
    from matplotlib.figure import Figure as Canvas

    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": OURS, "font.size": 8})
    return Canvas(figsize=(9, height), layout="constrained")


def _save(canvas: Any, path: Path) -> None:
    canvas.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def draw_headline(path: Path) -> None:
    """Draw each headline case's speed against its best peer's."""
    runs, gpu = load("gpu")
    headline = [
        figure for figure in gpu if figure.case["group"] == "headline" and figure.best_peer
    ][::-1]
    canvas = _canvas(height=0.19 * len(headline) + 0.8)
    axes = canvas.subplots()
    ratios = [figure.ratio for figure in headline]
    colours = [_LOSS if round(ratio, 2) < 1 else _WIN for ratio in ratios]
    bars = axes.barh(
        [figure.title for figure in headline],
        [ratio - 1 for ratio in ratios],
        left=1,
        color=colours,
    )
    axes.bar_label(bars, [f"{ratio:.2f}×" for ratio in ratios], padding=2)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlim=(0.7, 1.3 * max(ratios)), ylim=(-1, len(headline)))
    axes.set_xticks([0.8, 1, 1.5, 2, 3, 4], ["0.8×", "1×", "1.5×", "2×", "3×", "4×"])
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_title(f"Speed against the fastest peer, {runs[FAMILIES[0]]['device']}")
    _save(canvas, path)


def draw_every_case(path: Path) -> None:
    """Draw a point for each pass of each case that has a peer: its time, and the peer's over it."""
    runs, gpu = load("gpu")
    canvas = _canvas(height=7)
    for family, axes in zip(FAMILIES, canvas.subplots(3, 3, sharex=True, sharey=True).flat):
        own = [figure for figure in gpu if figure.family == family and figure.best_peer]
        losses = [figure.loses for figure in own]
        axes.scatter(
            [figure.us for figure in own],
            [min(figure.ratio, _LARGEST_RATIO_SHOWN) for figure in own],
            c=[_LOSS if lost else _WIN for lost in losses],
            s=10,
            linewidths=0,
        )
        axes.axhline(1, color="black", linewidth=0.8)
        axes.set(xscale="log", yscale="log")
        axes.set_title(f"{family}: {sum(losses)} of {len(own)} under {LEVEL}×")
        axes.set_xticks([1, 10, 100, 1000], ["1", "10", "100", "1000"])
        axes.set_yticks([0.5, 1, 2, 4, _LARGEST_RATIO_SHOWN], ["0.5×", "1×", "2×", "4×", "≥ 8×"])
        axes.minorticks_off()
        axes.spines[["top", "right"]].set_visible(False)
    canvas.supxlabel("our kernel time, µs")
    canvas.suptitle(f"Every case against its fastest peer, {runs[FAMILIES[0]]['device']}")
    _save(canvas, path)
