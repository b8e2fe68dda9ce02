"""The benchmark harness works with Paddle alone, and the docs show its results."""

import contextlib
import dataclasses
import io
import json
import sys
import tempfile
import unittest
from pathlib import Path
from unittest import mock

import paddle

from benchmarks import report
from benchmarks.__main__ import main
from benchmarks.cases import row_norm
from benchmarks.figures import Figure
from paddle_ops._extension.cache import FAMILIES


class Harness(unittest.TestCase):
    def run_harness(self, folder):
        self.addCleanup(paddle.set_device, paddle.get_device())
        arguments = [
            "row_norm",
            "--place",
            "cpu",
            "--group",
            "required",
            "--peers",
            "paddle,reference",
            "--rounds",
            "1",
            "--out",
            folder,
        ]
        with (
            mock.patch.object(sys, "argv", ["benchmarks", *arguments]),
            contextlib.redirect_stdout(io.StringIO()) as printed,
        ):
            return main(), printed.getvalue()

    def test_records_us_and_the_peers(self):
        with tempfile.TemporaryDirectory() as folder:
            self.assertEqual(self.run_harness(folder)[0], 0)
            (case,) = json.loads((Path(folder) / "row_norm-cpu.json").read_bytes())["cases"]
        self.assertEqual({"paddle_ops", "paddle"}, set(case["us"]))
        self.assertEqual(case["bytes"], [(2 * 4096 + 2) * 256 * 4, (3 * 4096 + 3) * 256 * 4])

    def test_a_wrong_result_is_not_timed(self):
        wrong = [
            dataclasses.replace(case, ours=lambda x, weight, bias: x * weight + bias)
            for case in row_norm.cpu_cases()
        ]
        with (
            tempfile.TemporaryDirectory() as folder,
            mock.patch.object(row_norm, "cpu_cases", lambda: wrong),
        ):
            status, printed = self.run_harness(folder)
            self.assertEqual((status, list(Path(folder).iterdir())), (1, []))
        self.assertIn("WRONG", printed)


class Report(unittest.TestCase):
    def test_a_near_miss_is_not_rounded_up_to_its_goal(self):
        def row(floor, peer):
            times = {"paddle_ops": [100.0], "torch": [peer]}
            case = {"name": "x", "us": times, "floor_us": [floor], "target": [0.94]}
            return report._gpu_table([Figure("row_norm", case, 0)]).splitlines()[-1]

        self.assertEqual(
            row(93.6, 96.8), "| x | 100.0 | **93.6%** (94%) | 96.8 torch | **0.968**× |"
        )
        self.assertEqual(row(94.2, 97.1), "| x | 100.0 | 94% (94%) | 97.1 torch | 0.97× |")

    def test_the_docs_show_the_committed_results(self):
        self.assertEqual(sorted(report.FAMILIES), sorted(FAMILIES))
        tables = report.tables()
        self.assertNotRegex("".join(tables.values()), r"\bnan\b")  # of a case with no peer
        for name in report.PAGES:
            page = (report.PROJECT / name).read_text("utf-8")
            self.assertTrue(report.filled(page, tables) == page, f"{name}: run benchmarks.report")
