import itertools

import numpy as np
import paddle
from hypothesis import given
from hypothesis import strategies as st

import paddle_ops.functional as F
from paddle_ops._check.cases.row_norm import MODEL_SHAPES, TENSORS, arguments
from paddle_ops._check.compare import Draw, Sample, Tolerance, compare, materialise
from paddle_ops._check.tensors import default_place, dtypes_on, to_tensor

from .support import (
    LAYOUTS,
    PLACES,
    OperatorTest,
    needs_gpu,
    poison_free_memory,
    portable_gpu_path,
    quick,
)

# Each side of every change of launch shape.
WIDTHS = (
    7,
    8,
    24,
    136,
    257,
    1032,
    2056,
    4095,
    4096,
    8192,
    8200,
    16384,
    16391,
    20488,
    32776,
    65536,
    120000,
)


def first(results):
    return results[0] if isinstance(results, tuple) else results


def run(function, drawn, place):
    """Return the results and the gradients, under incoming gradients that repeat the results."""
    given = materialise(drawn, place)
    results = getattr(F, function)(**given)
    results = list(results) if isinstance(results, tuple) else [results]
    leaves = [given[name] for name in TENSORS[function]]
    return results + paddle.grad(results, leaves, [result.detach() for result in results])


def repeating_rows_repeats_bits(function, drawn, leading_shape, place):
    """Return whether a larger input, made of the drawn rows in turn, gives their results."""
    picked = np.arange(np.prod(leading_shape)).reshape(leading_shape) % len(drawn["x"].values)
    small, large = materialise(drawn, place), {}
    for name, value in small.items():
        per_row = isinstance(value, paddle.Tensor) and value.ndim == 2
        large[name] = paddle.to_tensor(value.numpy()[picked]) if per_row else value
    expected = first(getattr(F, function)(**small)).numpy()[picked]
    return np.array_equal(first(getattr(F, function)(**large)).numpy(), expected)


class AgainstFloat64(OperatorTest):
    def test_required_shapes(self):
        for place in self.each_place():
            for shape, function in zip(MODEL_SHAPES, itertools.cycle(TENSORS)):
                # float64 references of every row would take minutes, so rows repeat.
                base = arguments(function, (16, shape[-1]), Draw("bfloat16"))
                self.assert_matches_reference(function, base, place)
                self.assertTrue(repeating_rows_repeats_bits(function, base, shape[:-1], place))

    def test_every_width_class(self):
        functions = itertools.cycle(TENSORS)
        for place, dtype in self.each_place_and_dtype():
            for width in WIDTHS[:6] if dtype == "float64" else WIDTHS:
                for function in itertools.islice(functions, 5 if place == "gpu" else 1):
                    drawn = arguments(function, (3, width), Draw(dtype))
                    self.assert_matches_reference(function, drawn, place)

    def test_wide_float64_rows(self):
        # Paddle's float64 sums of this length are too rough to judge float64.
        x = Draw("float64").normal((3, 70000)).values
        centered = x.astype(np.longdouble) - x.astype(np.longdouble).mean(1, keepdims=True)
        expected = centered / np.sqrt((centered**2).mean(1, keepdims=True) + 1e-5)
        self.assert_close(F.layer_norm(to_tensor(x, "float64", "cpu")), expected)

    def test_many_rows_to_a_block(self):
        for place in self.each_place():
            for function, shape in itertools.product(TENSORS, [(2, 700, 136), (2, 1300, 33)]):
                drawn = arguments(function, shape, Draw("float16"), per_sample="zero" in function)
                self.assert_matches_reference(function, drawn, place)

    @needs_gpu
    def test_many_wide_rows(self):
        for function, shape in [
            ("layer_norm", (400, 8200)),
            ("fused_add_rms_norm", (550, 2056)),
            ("fused_add_layer_norm", (1400, 776)),
        ]:
            self.assert_matches_reference(
                function, arguments(function, shape, Draw("bfloat16")), "gpu"
            )

    @needs_gpu
    def test_with_the_shared_memory_of_smaller_cards(self):
        with portable_gpu_path():
            for function, width in itertools.product(TENSORS, (512, 8191, 16384, 40000)):
                drawn = arguments(
                    function, (2, 3, width), Draw("bfloat16"), residual_dtype="float32"
                )
                self.assert_matches_reference(function, drawn, "gpu")

    @quick(100)
    @given(st.data())
    def test_any_shape_dtype_and_layout(self, data):
        def pick(choices):
            return data.draw(st.sampled_from(list(choices)))

        place, function = pick(PLACES[::-1]), pick(TENSORS)
        dtype = pick(dtypes_on(place))
        width = data.draw(st.integers(5, 300)) * pick((1, 8))
        shape = (*data.draw(st.lists(st.integers(1, 9), max_size=2)), width)
        narrower = [dtype] if dtype == "float64" else [dtype, "float32"]
        drawn = arguments(
            function,
            shape,
            Draw(dtype, data.draw(st.integers(0, 99))),
            parameter_dtype=pick(narrower),
            residual_dtype=pick(narrower),
            per_sample=len(shape) == 3 and data.draw(st.booleans()),
        )
        for name in ("weight", "bias"):
            if name in drawn and data.draw(st.integers(0, 4)) == 0:
                del drawn[name]
        self.assert_matches_reference(function, drawn, place, layout=pick(LAYOUTS))

    def test_trailing_axes_of_the_weight(self):
        for place in self.each_place():
            draw = Draw("float32")
            x, weight = draw.normal((3, 4, 5, 6)), draw.normal((5, 6))
            for function, extra in [
                ("rms_norm", {"weight": weight}),
                ("layer_norm", {"bias": weight}),
                ("layer_norm", {"normalized_shape": [4, 5, 6]}),
                ("layer_norm", {"normalized_shape": [5, 6], "weight": draw.normal((30,))}),
            ]:
                self.assert_matches_reference(
                    function, {"x": x, **extra}, place, layout="odd slice"
                )

    def test_float32_parameters_of_float64(self):
        drawn = arguments("layer_norm", (4, 50), Draw("float64"), parameter_dtype="float32")
        self.assert_matches_reference("layer_norm", drawn, "cpu")

    def test_large_mean_loses_nothing(self):
        means = np.array([[10000], [0], [1], [-30]])
        for place, width in itertools.product(
            PLACES, (24, 96, 500, 1001, 1024, 6004, 20004, 70000)
        ):
            draw = Draw("float32")
            x = draw.given(draw.normal((4, width)).values + means, gradient=True)
            drawn = {"x": x, "weight": draw.normal((width,))}
            self.assert_matches_reference("layer_norm", drawn, place)

    def test_every_subset_of_frozen_inputs(self):
        for place, (function, names) in itertools.product(PLACES, TENSORS.items()):
            for wanted in itertools.product((False, True), repeat=len(names)):
                drawn = arguments(function, (2, 70, 16), Draw("float32"), per_sample=wanted[0])
                for name, gradient in zip(names, wanted):
                    drawn[name] = Sample(drawn[name].values, "float32", gradient)
                shares = compare(function, drawn, place)
                # Paddle ties every output to every input, so also the sum to the weight.
                shares.pop("stop_gradient of result 1", None)
                self.assertLessEqual(max(shares.values()), 1, (function, place, wanted, shares))


class KnownValues(OperatorTest):
    def test_more_rows_than_a_grid_axis(self):
        for place in self.each_place():
            bias = to_tensor([0, 0], "float32", place, gradient=True)
            y = F.layer_norm(
                to_tensor(np.tile([1, 3], (65537, 1)), "float32", place), None, bias, 0
            )
            self.assert_close(y, [-1, 1])
            y.backward()
            self.assertEqual(bias.grad.tolist(), [65537, 65537])

    def test_very_wide_row(self):
        for place in self.each_place():
            ones = to_tensor(np.ones((2, 131072)), "float16", place)
            y, s = F.fused_add_rms_norm(ones, ones)
            self.assert_close(y, 1)
            self.assert_close(s, 2)

    def test_misaligned_weight(self):
        for place in self.each_place():
            x = to_tensor(np.tile([1, 3], (4, 512)), "float16", place)
            y = F.layer_norm(x, to_tensor(np.ones(1025), "float16", place)[1:])
            self.assert_close(y, np.tile([-1, 1], 512))

    def test_large_mean(self):
        for place in self.each_place():
            x = to_tensor(np.tile([9999, 10001], (2, 500)), "float32", place)
            zeros, ones = paddle.zeros_like(x), paddle.ones_like(x)
            for y in (
                F.layer_norm(x, epsilon=0),
                F.fused_add_layer_norm(x, zeros, epsilon=0)[0],
                F.ada_layer_norm(x, ones, zeros, 0),
                F.ada_layer_norm_zero(x, ones, zeros, ones, 0),
            ):
                self.assert_close(y, np.tile([-1, 1], 500))

    def test_offset_is_added_in_float32(self):
        for place in self.each_place():
            x, weight = (to_tensor(v, "bfloat16", place) for v in ([3, 4], [2**-8] * 2))
            self.assert_close(
                F.rms_norm(x, weight, weight_offset=1)[:1], 0.8515625, Tolerance(0, 0)
            )

    def test_offset_needs_a_weight(self):
        for place in self.each_place():
            self.assert_close(
                F.rms_norm(to_tensor([2, 2], "float32", place), None, 0, weight_offset=5), 1
            )

    def test_the_sum_is_rounded_before_the_norm(self):
        for place in self.each_place():
            draw = Draw("bfloat16")
            x, residual = (to_tensor(draw.normal((5, 512)).values, "bfloat16", place) for _ in "xr")
            y, s = F.fused_add_layer_norm(x, residual)
            self.assert_same_bits(y, F.layer_norm(s))

    def test_either_output_may_go_unused(self):
        for place, used in itertools.product(PLACES, (0, 1)):
            x, residual = (to_tensor(v, "float32", place, gradient=True) for v in ([1, 1], [2, 3]))
            with default_place(place):
                F.fused_add_rms_norm(x, residual, epsilon=0)[used].backward()
            expected = [1, 1] if used else np.array([4, -3]) / 25 / np.sqrt(12.5)
            self.assert_close(x.grad, expected)
            self.assert_close(residual.grad, expected)

    def test_x_and_residual_get_gradients_of_their_own(self):
        for place in self.each_place():
            a, b = (to_tensor([1, 2], "float32", place, gradient=True) for _ in "ab")
            x, residual = a * 1, b * 1
            (
                (x * 10).sum() + (residual * 100).sum() + F.fused_add_rms_norm(x, residual)[1].sum()
            ).backward()
            self.assertEqual((a.grad.tolist(), b.grad.tolist()), ([11, 11], [101, 101]))

    def test_the_incoming_gradient_is_left_alone(self):
        for place in self.each_place():
            a, b = (to_tensor([3, 4], "float32", place, gradient=True) for _ in "ab")
            (F.rms_norm(a, epsilon=0) + b).backward()
            self.assert_close(a.grad, np.array([4, -3]) / 25 / np.sqrt(12.5))
            self.assertEqual(b.grad.tolist(), [1, 1])

    def test_a_row_of_one(self):
        for place in self.each_place():
            x = to_tensor([[3], [-2]], "float32", place)
            self.assert_close(F.rms_norm(x, epsilon=0), [[1], [-1]])
            self.assert_close(F.layer_norm(x), 0)

    def test_nan_stays_in_its_row(self):
        for place, function, width in itertools.product(PLACES, TENSORS, (8, 77)):
            drawn = arguments(function, (5, width), Draw("float32"))
            drawn["x"].values[2, 3] = np.nan
            results = run(function, drawn, place)
            for rows in (results[0], results[-len(TENSORS[function])]):
                self.assertEqual(np.isnan(rows.numpy()).any(1).tolist(), [0, 0, 1, 0, 0])

    def test_empty_tensors(self):
        for place in self.each_place():
            for function, shape in itertools.product(TENSORS, [(0, 8), (3, 0), (2, 0, 8)]):
                poison_free_memory(place, 1)
                given = materialise(
                    arguments(function, shape, Draw("float32"), per_sample=len(shape) == 3), place
                )
                y = first(getattr(F, function)(**given))
                self.assertEqual(y.shape, list(shape))
                y.backward(y.detach())
                parameter = given.get("weight", given.get("scale"))
                if parameter.grad is not None:  # Paddle 2.6 drops gradients through empty tensors
                    self.assertEqual(parameter.grad.shape, parameter.shape)
                    self.assert_close(parameter.grad, 0)


@needs_gpu
class PastTwoToThe31(OperatorTest):
    def test_huge_tensors(self):
        rows, width = 524289, 4096
        draw = Draw("bfloat16")
        # Overlapping views stand for inputs too large to draw; the sum is really that large.
        stream = draw.summand([rows * 8 + width]).values
        x = to_tensor(stream, "bfloat16", "gpu").as_strided([rows, width], [8, 1])
        s = F.fused_add_rms_norm(x, x)[1]
        last = to_tensor(2 * stream[(rows - 1) * 8 :][None, :width], "bfloat16", "gpu")
        self.assert_same_bits(s[-1:], last)
        for norm in (
            F.rms_norm,
            F.layer_norm,
            lambda t: F.ada_layer_norm_zero(t, *[t.detach()] * 3),
        ):
            outcomes = []
            for tensor in (s.detach(), last.detach()):
                tensor.stop_gradient = False
                y = norm(tensor)
                outcomes.append((y[-1:], paddle.grad(y, tensor, tensor.detach())[0][-1:]))
            for pair in zip(*outcomes):
                self.assert_same_bits(*pair)
            del outcomes, pair, y


class Repeatable(OperatorTest):
    def test_the_same_bits_every_time(self):
        for place, function in itertools.product(PLACES, TENSORS):
            drawn = arguments(function, (2, 300, 264), Draw("float32"), per_sample=True)
            expected = run(function, drawn, place)
            for _ in range(3):
                for pair in zip(run(function, drawn, place), expected):
                    self.assert_same_bits(*pair)

    def test_a_row_does_not_depend_on_the_others(self):
        for place, function, width in itertools.product(PLACES, TENSORS, (64, 1001, 1024, 4096)):
            drawn = arguments(function, (150, width), Draw("float32"))
            alone = {
                name: Sample(value.values[149:], "float32", True)
                if isinstance(value, Sample) and value.values.ndim == 2
                else value
                for name, value in drawn.items()
            }
            for among, single in zip(run(function, drawn, place), run(function, alone, place)):
                if among.ndim == 2:
                    self.assert_same_bits(among[149:], single)

    @needs_gpu
    def test_forward_has_the_same_bits_for_few_rows_and_many(self):
        # Few rows and many take different kernels.
        means = np.array([[0], [40], [1]])
        for function, width, (dtype, parameter_dtype) in itertools.product(
            TENSORS,
            (1544, 8200),
            [("bfloat16", None), ("float16", "float32"), ("float32", None)],
        ):
            draw = Draw(dtype)
            drawn = arguments(function, (3, width), draw, parameter_dtype=parameter_dtype)
            drawn["x"] = draw.given(drawn["x"].values + means)
            self.assertTrue(
                repeating_rows_repeats_bits(function, drawn, [(1 << 22) // width], "gpu"),
                (function, width, dtype),
            )


class BadArguments(OperatorTest):
    def test_each_is_named(self):
        for place in self.each_place():

            def ones(*shape, dtype="float32", place=place):
                return to_tensor(np.ones(shape), dtype, place)

            x, half = ones(2, 3, 8), ones(2, 3, 8, dtype="float16")
            calls = [
                (
                    F.rms_norm,
                    (x, ones(7)),
                    ValueError,
                    "weight must have shape [8], like the last axis of x, but has [7]",
                ),
                (F.rms_norm, (x, ones(2, 8)), ValueError, "[3, 8]"),
                (F.rms_norm, (x, ones(1, 2, 3, 8)), ValueError, "weight must have shape [2, 3, 8]"),
                (F.rms_norm, (x, ones()), ValueError, "but has []"),
                (F.rms_norm, (ones(),), ValueError, "x must have shape [..., D]"),
                (F.rms_norm, (x, None, -1e-6), ValueError, "epsilon must not be negative"),
                (F.rms_norm, (x, None, float("nan")), ValueError, "epsilon must be finite"),
                (F.rms_norm, (x, None, "small"), TypeError, "epsilon must be a number, but is str"),
                (F.rms_norm, (x, None, None), TypeError, "epsilon must be a number, but is None"),
                (F.rms_norm, (ones(8, dtype="int32"),), TypeError, "but is int32"),
                (F.rms_norm, (np.ones(8),), TypeError, "x must be a Tensor, but is numpy.ndarray"),
                (F.rms_norm, (None,), TypeError, "x must be a Tensor, but is None"),
                (F.rms_norm, (x, ones(8, dtype="float16")), TypeError, "weight must be float32"),
                (F.layer_norm, (half, ones(8), ones(8, dtype="float16")), TypeError, "like weight"),
                (F.layer_norm, (x, ones(8), ones(3, 8)), ValueError, "bias must have shape [8]"),
                (F.fused_add_rms_norm, (x, None), TypeError, "residual must be a Tensor"),
                (F.fused_add_rms_norm, (x, half), TypeError, "residual must be float32"),
                (F.fused_add_layer_norm, (x, ones(3, 8)), ValueError, "residual must have shape"),
                (F.ada_layer_norm, (x, ones(8), ones(8)), ValueError, "like x, or [2, 1, 8]"),
                (F.ada_layer_norm, (x, x, ones(2, 1, 8)), ValueError, "shift must have shape"),
                (F.ada_layer_norm, (half, x, x), TypeError, "scale must be float16"),
                (F.ada_layer_norm_zero, (x, x, x, None), TypeError, "gate must be a Tensor"),
            ]
            for frozen, (function, passed, error, words) in itertools.product((True, False), calls):
                x.stop_gradient = half.stop_gradient = frozen
                with self.assert_refuses(error, f"{function.__name__}: ", words):
                    function(*passed)

    @needs_gpu
    def test_places_and_float64_on_the_gpu(self):
        x = to_tensor(np.ones(8), "float32", "gpu")
        with self.assert_refuses(ValueError, "weight must be on Place(gpu:0), like x", "cpu"):
            F.rms_norm(x, to_tensor(np.ones(8), "float32", "cpu"))
        with self.assert_refuses(TypeError, "on the GPU, but is float64"):
            F.rms_norm(to_tensor(np.ones(8), "float64", "gpu"))
