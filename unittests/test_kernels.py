"""Forces each GPU kernel on inputs that it can take, whether or not select.h would choose it."""

import itertools
import re

from paddle_ops._check.cases import (
    block_fp8,
    causal_conv,
    channel_norm,
    delta_rule,
    engram,
    grouped_gemm,
    moe,
    row_norm,
)
from paddle_ops._check.compare import Draw
from paddle_ops._extension.cache import SOURCES

from .kernels import forced_kernel, logged_kernels
from .support import OperatorTest, needs_gpu


def rows(*shapes, functions=("rms_norm", "layer_norm", "fused_add_rms_norm"), frozen=False):
    def calls(draw):
        for function, shape in itertools.product(functions, shapes):
            drawn = row_norm.arguments(function, shape, draw)
            for name in ("weight", "bias") if frozen else ():
                if drawn.get(name) is not None:
                    drawn[name] = draw.given(drawn[name].values, gradient=False)
            yield function, drawn

    return calls


def channels(*shapes, functions=channel_norm.NORMS, formats=(False, True)):
    def calls(draw):
        for function, shape, last in itertools.product(functions, shapes, formats):
            options = {"channel_last": last, "num_groups": 4, "activation": "silu"}
            yield function, channel_norm.arguments(function, shape, draw, **options)

    return calls


def convolutions(*formats, widths=(4,), lengths=(1024, 200), extras=({}, {"states": True})):
    def calls(draw):
        for layout, width, length, extra in itertools.product(formats, widths, lengths, extras):
            options = {"data_format": layout, "width": width, **extra}
            yield "causal_conv1d_fn", causal_conv.fn_arguments((2, 24, length), draw, **options)

    return calls


def updates(*shapes):
    def calls(draw):
        for shape, pool in itertools.product(shapes, (False, True)):
            yield "causal_conv1d_update", causal_conv.update_arguments(shape, draw, pool=pool)

    return calls


def gates(draw):
    for shape, packed in itertools.product([(2, 19, 264), (2, 19, 4, 136)], (False, True)):
        yield "engram_gate_conv", engram.gate_conv_arguments(shape, draw, packed=packed, dilation=3)


def decoding(draw):
    for shape in [(1, 264), (19, 4, 136)]:
        yield "engram_decode", engram.decode_arguments(shape, 72, 9, draw, dilation=3)


def products(sizes, k, n, forms=grouped_gemm.FORMS):
    def calls(draw):
        for form in forms:
            yield "batched_gemm", grouped_gemm.arguments(form, sizes, k, n, draw)

    return calls


def maps(draw):
    for shape in [(3, 64), (70, 2064)]:
        yield "silu_and_mul", {"x": draw.normal(shape)}


def experts(*shapes, frozen=False):
    def calls(draw):
        for shape, apart in itertools.product(shapes, (False, True)):
            drawn = moe.experts_arguments(shape, draw, apart=apart, limit=0.4 if apart else None)
            for name, sample in drawn.items() if frozen else ():
                if hasattr(sample, "values"):
                    drawn[name] = draw.given(sample.values, sample.dtype)
            yield "moe_experts", drawn

    return calls


def rules(draw):
    for lengths in ((3, 0, 1), (130, 64)):
        sizes = (1, sum(lengths), 1, 2, 128, 128)
        yield (
            "chunk_gated_delta_rule",
            delta_rule.rule_arguments(sizes, draw, lengths=lengths, states=True),
        )


def blocks(*rows_of_a_block):
    def calls(draw):
        for size in rows_of_a_block:
            yield (
                "quantize_fp8",
                {"x": draw.normal((130, 272), gradient=False), "block": (size, 128)},
            )

    return calls


def fp8_products(draw):
    for sizes in ([300, 0, 67], [1, 9]):
        yield "fp8_batched_gemm", block_fp8.gemm_arguments(sizes, 272, 136, draw)


def fp8_experts(draw):
    for tokens in (3, 150):
        yield "fp8_moe_experts", block_fp8.experts_arguments((tokens, 144, 256, 3, 2), draw)


TOLERANCES = {
    "engram_gate_conv": engram.TOLERANCE,
    "engram_decode": engram.TOLERANCE,
    "moe_experts": moe.TOLERANCE,
    "chunk_gated_delta_rule": delta_rule.TOLERANCE,
    "fp8_batched_gemm": block_fp8.PRODUCT_TOLERANCE,
    "fp8_moe_experts": block_fp8.EXPERTS_TOLERANCE,
}
MOE_PASSES = ("moe_forward", "moe_backward")
RULE_PASSES = ("delta_rule_forward", "delta_rule_backward")
PACKED = ({}, {"states": True}, {"packed": True})
ROW_PASSES = ("row_norm_forward", "row_norm_backward")
CHANNEL_PASSES = ("channel_norm_forward", "channel_norm_backward")
CONV_PASSES = ("causal_conv_forward", "causal_conv_backward")
ENGRAM_PASSES = ("engram_forward", "engram_backward")

# The passes, their kernel, and calls that it can take.
KERNELS = [
    (ROW_PASSES, "general", rows((37, 128), (37, 1001), (5, 4096))),
    (["row_norm_forward"], "narrow", rows((37, 8), (131, 128), (37, 192), (9, 512))),
    (["row_norm_forward"], "wide", rows((37, 528), (1100, 1024), (3, 8192))),
    (["row_norm_backward"], "many_rows", rows((37, 128), (300, 1001), (1100, 1024))),
    (
        ["row_norm_backward"],
        "separate_rows",
        rows((37, 128), (300, 2056), functions=("rms_norm", "layer_norm"), frozen=True),
    ),
    (CHANNEL_PASSES, "general", channels((3, 16, 49), (5, 40, 1024))),
    (CHANNEL_PASSES, "channel_first", channels((3, 16, 49), (5, 40, 1024), formats=[False])),
    (CHANNEL_PASSES, "channel_last", channels((3, 16, 49), (5, 40, 1024), formats=[True])),
    (CHANNEL_PASSES, "registers", channels((3, 16, 8), (5, 40, 200), formats=[False])),
    (CHANNEL_PASSES, "one_block", channels((3, 16, 49), (2, 40, 256), formats=[False])),
    (CHANNEL_PASSES, "flat", channels((70, 64), (9, 120), functions=["group_norm"])),
    (CONV_PASSES, "general", convolutions("NCL", "NLC", extras=PACKED)),
    (CONV_PASSES, "channel_first", convolutions("NCL", widths=(4, 7), extras=PACKED)),
    (["causal_conv_backward"], "whole_rows", convolutions("NCL", extras=PACKED)),
    (CONV_PASSES, "irregular", convolutions("NCL", widths=(4, 7), extras=PACKED)),
    (CONV_PASSES, "channel_last", convolutions("NLC", widths=(4, 7), extras=PACKED)),
    (CONV_PASSES, "wide_filter", convolutions("NLC", widths=(4, 31), extras=[{}])),
    (["causal_conv_update"], "general", updates((3, 24), (3, 24, 5))),
    (["causal_conv_update"], "few_tokens", updates((3, 24), (3, 24, 70))),
    (["causal_conv_update"], "one_token", updates((3, 24), (70, 520))),
    (ENGRAM_PASSES, "general", gates),
    (ENGRAM_PASSES, "sweep", gates),
    (["engram_decode"], "general", decoding),
    (["engram_decode"], "mma", decoding),
    (["grouped_gemm"], "general", products([130, 0, 67], 72, 136)),
    (["grouped_gemm"], "wgmma", products([130, 0, 67], 72, 136)),
    (["grouped_gemm"], "medium", products([130, 0, 67], 72, 136)),
    (["grouped_gemm"], "small", products([130, 0, 67], 72, 136)),
    (["grouped_gemm"], "split", products([700, 0, 67], 72, 136, ["trans_lhs"])),
    (["grouped_gemm"], "padded", products([130, 0, 67], 71, 131)),
    (["elementwise"], "general", maps),
    (["elementwise"], "aligned", maps),
    (MOE_PASSES, "general", experts((150, 136, 72, 3, 2))),
    (MOE_PASSES, "fused", experts((3, 8, 8, 3, 2), (300, 264, 136, 3, 2))),
    (["moe_forward"], "few_tokens", experts((1, 8, 8, 3, 2), (9, 264, 136, 3, 7), frozen=True)),
    (RULE_PASSES, "general", rules),
    (RULE_PASSES, "chunks", rules),
    (["quantize_fp8"], "general", blocks(1, 128)),
    (["quantize_fp8"], "segments", blocks(1)),
    (["quantize_fp8"], "squares", blocks(128)),
    (["fp8_gemm"], "general", fp8_products),
    (["fp8_gemm"], "wgmma", fp8_products),
    (["fp8_moe"], "general", fp8_experts),
    (["fp8_moe"], "fused", fp8_experts),
]
HOPPER_ONLY = {"wgmma", "medium", "fused", "chunks"}
WITHOUT_FLOAT32 = {"whole_rows", "mma", "few_tokens", *HOPPER_ONLY}


class Kernels(OperatorTest):
    def test_the_table_has_every_kernel(self):
        declared = set()
        for source in SOURCES.glob("*/select.h"):
            for names in re.findall(r"constexpr KernelNames<.*?;", source.read_text(), re.DOTALL):
                pass_, *kernels = re.findall(r'"(\w+)"', names)
                declared.update(itertools.product([pass_], kernels))
        forced = {(pass_, kernel) for passes, kernel, _ in KERNELS for pass_ in passes}
        self.assertEqual(forced, declared)

    def has_wgmma(self):
        drawn = grouped_gemm.arguments("plain", [1] * 40, 8, 8, Draw("float16"))
        with logged_kernels() as taken:
            self.assert_matches_reference("batched_gemm", drawn, "gpu")
        return "grouped_gemm=medium" in taken

    def check_forced(self, family):
        has_wgmma = self.has_wgmma()
        for (passes, kernel, calls), dtype in itertools.product(KERNELS, ("bfloat16", "float32")):
            is_half_only = kernel in WITHOUT_FLOAT32 and "causal_conv_update" not in passes
            if not passes[0].startswith(family) or (dtype == "float32" and is_half_only):
                continue
            with self.subTest(passes[0], kernel=kernel, dtype=dtype):
                if kernel in HOPPER_ONLY and not has_wgmma:
                    self.skipTest("needs Hopper")
                for function, drawn in calls(Draw(dtype)):
                    tolerance = TOLERANCES.get(function)
                    with forced_kernel(*(f"{pass_}={kernel}" for pass_ in passes)):
                        self.assert_matches_reference(function, drawn, "gpu", tolerance)

    @needs_gpu
    def test_forced_row_norm(self):
        self.check_forced("row_norm")

    @needs_gpu
    def test_forced_channel_norm(self):
        self.check_forced("channel_norm")

    @needs_gpu
    def test_forced_causal_conv(self):
        self.check_forced("causal_conv")

    @needs_gpu
    def test_forced_engram(self):
        self.check_forced("engram")

    @needs_gpu
    def test_forced_grouped_gemm(self):
        self.check_forced("grouped_gemm")

    @needs_gpu
    def test_forced_elementwise(self):
        self.check_forced("elementwise")

    @needs_gpu
    def test_forced_moe(self):
        self.check_forced("moe")

    @needs_gpu
    def test_forced_delta_rule(self):
        self.check_forced("delta_rule")

    @needs_gpu
    def test_forced_block_fp8(self):
        self.check_forced(("quantize_fp8", "fp8_"))
