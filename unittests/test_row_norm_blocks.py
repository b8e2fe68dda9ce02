"""The row norms of whole blocks: the gated one, and a DiT block's."""

import paddle
from hypothesis import given
from hypothesis import strategies as st

from paddle_ops._check.cases.row_norm import gated_arguments, residual_arguments
from paddle_ops._check.compare import Draw
from paddle_ops.functional import fused_add_ada_layer_norm, gated_rms_norm

from .support import PLACES, OperatorTest, quick

DTYPES = st.sampled_from(["bfloat16", "float16", "float32"])


class BlockNorms(OperatorTest):
    @quick(25)
    @given(
        rows=st.sampled_from([1, 37, 300]),
        group_size=st.sampled_from([3, 8, 128, 520]),
        groups=st.integers(1, 3),
        activation=st.sampled_from(["silu", "sigmoid"]),
        norm_first=st.booleans(),
        dtype=DTYPES,
    )
    def test_any_gated_norm(self, rows, group_size, groups, activation, norm_first, dtype):
        options = {
            "group_size": group_size,
            "activation": activation,
            "norm_before_gate": norm_first,
        }
        drawn = gated_arguments((rows, groups * group_size), Draw(dtype), **options)
        for place in PLACES:
            self.assert_matches_reference("gated_rms_norm", drawn, place)

    def test_each_group_has_its_own_norm(self):
        for _ in self.each_place():
            x, gate = paddle.to_tensor([3.0, 4, 30, 40]), paddle.full([4], 50.0)
            y = gated_rms_norm(x, gate, epsilon=0.0, activation="sigmoid", group_size=2)
            self.assert_close(y, [value * 12.5**-0.5 for value in (3, 4, 3, 4)])

    def test_no_rows(self):
        for _ in self.each_place():
            x, scale = paddle.empty([2, 0, 8]), paddle.ones([2, 1, 8])
            for y in (
                gated_rms_norm(x, x),
                *fused_add_ada_layer_norm(x, x, scale, scale, gate=scale),
            ):
                self.assertEqual(y.shape, x.shape)

    def test_groups_must_divide_the_row(self):
        with self.assert_refuses(ValueError, "group_size"):
            gated_rms_norm(paddle.ones([2, 8]), paddle.ones([2, 8]), group_size=3)

    @quick(20)
    @given(
        shape=st.tuples(
            st.integers(1, 3), st.sampled_from([1, 40]), st.sampled_from([7, 64, 1152])
        ),
        flags=st.tuples(st.booleans(), st.booleans(), st.booleans()),
        dtype=DTYPES,
    )
    def test_any_residual_adaptive_norm(self, shape, flags, dtype):
        options = dict(zip(("gated", "per_sample", "wide"), flags))
        drawn = residual_arguments(shape, Draw(dtype), **options)
        for place in PLACES:
            self.assert_matches_reference("fused_add_ada_layer_norm", drawn, place)
