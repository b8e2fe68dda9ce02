"""`python -m benchmarks [FAMILY...]`: checks, times and records the cases of each family."""

from __future__ import annotations

import argparse
import datetime
import importlib
import json
import sys
from pathlib import Path
from typing import Any

import paddle

import paddle_ops
from paddle_ops._check.tensors import places
from paddle_ops._extension.cache import FAMILIES

from .case import GROUPS, Case
from .clocks import clock_for
from .figures import OURS, RESULTS
from .machine import describe_machine
from .measure import Mismatch, host_times, is_small, measure_case, measure_rates


class _Peers:
    """The peers that a --peers value selects."""

    def __init__(self, setting: str) -> None:
        self._words = setting.split(",")

    def __contains__(self, name: object) -> bool:
        return name in self._words or ("all" in self._words and f"no-{name}" not in self._words)


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("families", nargs="*", metavar="FAMILY", help=f"of {', '.join(FAMILIES)}; all by default")
    add("--place", choices=places(), default=places()[-1])
    add("--group", action="append", choices=GROUPS, help="may be repeated; all by default")
    add(
        "--only", action="append", metavar="TEXT", help="cases whose name has this; may be repeated"
    )
    add("--peers", default="all", help="none, names such as torch,compile, or all,no-NAME")
    add("--rounds", type=int, default=15, help="timed calls of each contender")
    add("--out", type=Path, help="folder for the JSON; a complete run goes to benchmarks/results")
    options = parser.parse_args()
    for family in options.families:
        if family not in FAMILIES:
            parser.error(f"FAMILY must be one of {', '.join(FAMILIES)}, but is {family!r}")
    if options.rounds < 1:
        parser.error(f"--rounds must be at least 1, but is {options.rounds}")
    if options.out is None and not (options.group or options.only):
        options.out = RESULTS
    return options


def _show(record: dict[str, Any]) -> None:
    ours = record["us"][OURS]
    for number, us in enumerate(ours):
        floor = record["floor_us"][number]
        line = f"{record['name'] if number == 0 else '  backward':58}"
        line += f"{us:10.1f} us  floor {floor:8.1f} {floor / us:5.0%}"
        line += f" {record['bytes'][number] / us / 1e6:6.3f} TB/s"
        if record["flops"][number]:
            line += f" {record['flops'][number] / us / 1e6:6.1f} TFLOP/s"
        if number == 0 and "host_us" in record:
            line += f"  host {record['host_us']} us"
        for name, times in record["us"].items():
            if name != OURS:
                line += f"  {name} {times[number]:.1f} ({times[number] / us:.2f}x)"
        print(line, flush=True)
    for key, label in (("wall_us", "wall time, us"), ("mib", "MiB kept, and at the peak")):
        if key in record:
            print(f"  {label}: {record[key]}", flush=True)
    for name, reason in record["skipped"].items():
        print(f"  skipped {name}: {reason}", flush=True)


def _selected_cases(family: str, options: argparse.Namespace) -> list[Case]:
    module = importlib.import_module(f"benchmarks.cases.{family}")
    return [
        case
        for case in (module.gpu_cases() if options.place == "gpu" else module.cpu_cases())
        if case.group in (options.group or GROUPS)
        and any(text in case.name for text in options.only or [""])
    ]


def _write(path: Path, run: dict[str, Any], records: list[dict[str, Any]]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    lines = ",\n".join(json.dumps(record, ensure_ascii=False) for record in records)
    path.write_text(f'{{"run": {json.dumps(run)},\n"cases": [\n{lines}\n]}}\n', "utf-8")


def main() -> int:
    """Run the benchmarks, and return 1 if any of our results was wrong."""
    options = _parse()
    families, place = options.families or FAMILIES, options.place
    paddle_ops.load(*families)
    paddle.set_device(place)
    cases = {family: _selected_cases(family, options) for family in families}
    small = [case for own in cases.values() for case in own if place == "gpu" and is_small(case)]
    host_figures = {case.name: host_times(case) for case in small}
    clock = clock_for(place)
    rates = measure_rates(clock, place)
    run = {
        **describe_machine(place),
        "date": str(datetime.date.today()),
        "method": clock.method,
        "rounds": options.rounds,
        **rates,
    }
    print(
        f"{run['device']}: copy {rates['bytes_per_us'] / 1e6:.3f} TB/s, "
        f"dense product {rates['flops_per_us'] / 1e6:.1f} TFLOP/s, {clock.method}"
    )
    status, peers = 0, _Peers(options.peers)
    for family in families:
        records = []
        for case in cases[family]:
            try:
                record = measure_case(case, place, clock, rates, peers, options.rounds)
            except Mismatch as error:
                print(f"{case.name}: WRONG, not timed: {error}", flush=True)
                status = 1
                continue
            record.update(host_figures.get(case.name, {}))
            _show(record)
            records.append(record)
            if options.out:  # after each case, so that an interrupted run keeps what it has
                _write(options.out / f"{family}-{place}.json", run, records)
    return status


if __name__ == "__main__":
    sys.exit(main())
