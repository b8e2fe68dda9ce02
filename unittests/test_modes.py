"""Every function and layer gives its eager results, however Paddle runs it.

A function joins by its cases in `paddle_ops._check.cases`, and a layer by a line in `subjects`.
"""

import contextlib
import copy
import dataclasses
import pickle
import sys
import tempfile
import unittest
from types import SimpleNamespace
from unittest import mock

import numpy as np
import paddle
from paddle.distributed.fleet.utils import recompute

from paddle_ops import compat, functional, nn
from paddle_ops._check.tensors import EPSILON, to_tensor
from paddle_ops._extension import call as call_path
from paddle_ops._extension import versions

from .modes import (
    ModeTest,
    copying_hooks,
    fresh_sot,
    needs_sot,
    predictor,
    skipping_missing_kernels,
)
from .subjects import (
    FUNCTIONS,
    LAYERS,
    OWN_FUNCTIONS,
    SUBJECTS,
    Run,
    batched,
    outcome,
    with_a_smaller_batch,
)
from .support import LAYOUTS, PLACES, needs_gpu, needs_paddle_3, run_python


def input_specs(samples):
    dynamic = batched(samples)
    return [
        paddle.static.InputSpec(
            [None if name in dynamic else len(sample.values), *sample.values.shape[1:]],
            sample.dtype,
            name,
            stop_gradient=not sample.gradient,
        )
        for name, sample in samples.items()
    ]


def batches(call, samples):
    yield samples
    # Sizes in a list fix the number of rows, and SOT refuses to trace an empty batch.
    if "batch_sizes" not in call.options and len(next(iter(samples.values())).values) > 1:
        yield with_a_smaller_batch(samples)


def only(kind, found):
    return {name: value for name, value in found.items() if kind in name}


class SubjectTest(ModeTest):
    def for_each(self, subjects, check, places=PLACES):
        for place in self.each_place():
            for subject in subjects if place in places else ():
                with self.subTest(str(subject), place=place), skipping_missing_kernels():
                    check(subject, place)

    def assert_same_outcome(self, actual, expected, precision="float32"):
        self.assertEqual(sorted(actual), sorted(expected))
        for name, (values, dtype) in expected.items():
            if precision == "float32":
                self.assertEqual(actual[name][1], dtype, name)
            size = np.nanmax(np.abs(values[np.isfinite(values)]), initial=1)
            allowed = 4 * EPSILON[precision] * size if dtype in EPSILON else 0
            self.assertEqual(actual[name][0].shape, values.shape, name)
            np.testing.assert_allclose(actual[name][0], values, 0, allowed, err_msg=name)


class Coverage(SubjectTest):
    def test_every_public_function_and_layer_is_a_subject(self):
        layers = [name for name in nn.__all__ if hasattr(getattr(nn, name), "forward")]
        self.assertEqual({subject.name for subject in LAYERS}, set(layers))
        self.assertEqual({s.name for s in FUNCTIONS}, {*functional.__all__, *compat.__all__})


class Tracing(SubjectTest):
    @contextlib.contextmanager
    def assert_traces_an_operator(self):
        """Falling back to eager calls would give the right results too."""
        with mock.patch.object(
            call_path, "append_operator", wraps=call_path.append_operator
        ) as append:
            yield
        self.assertTrue(append.called)

    def test_full_graph_with_a_dynamic_batch(self):
        def check(subject, place):
            (eager, samples), (traced, _) = subject.build(), subject.build()
            paddle.jit.to_static(traced, [input_specs(samples)], full_graph=True)
            with self.assert_traces_an_operator():
                for batch in batches(eager, samples):
                    self.assert_same_outcome(
                        outcome(traced, batch, place), outcome(eager, batch, place)
                    )

        self.for_each(SUBJECTS, check)

    def test_full_graph_with_frozen_inputs(self):
        def check(subject, place):
            call, samples = subject.build()
            names = [name for name, sample in samples.items() if sample.gradient]
            for frozen in (names[:1], names[1:]) if len(names) > 1 else ():
                some = {
                    **samples,
                    **{n: dataclasses.replace(samples[n], gradient=False) for n in frozen},
                }
                traced = paddle.jit.to_static(subject.build()[0], full_graph=True)
                self.assert_same_outcome(outcome(traced, some, place), outcome(call, some, place))

        self.for_each(FUNCTIONS, check)

    def test_full_graph_refuses_a_tensor_for_an_option(self):
        @paddle.jit.to_static(full_graph=True)
        def traced(x):
            return functional.rms_norm(x, epsilon=x)

        with self.assertRaisesRegex(TypeError, "rms_norm: epsilon must"):
            traced(paddle.ones([1]))

    @unittest.skipIf(
        versions.SOT_TRACES_OURS or sys.version_info >= (3, 12),
        "needs the SOT of Paddle 2.6 or 3.0",
    )
    def test_an_older_sot_gives_eager_results(self):
        from paddle.jit.sot.opcode_translator.executor.executor_cache import OpcodeExecutorCache

        def check(subject, place):
            OpcodeExecutorCache().clear()  # it would take one subject's forward for another's
            (eager, samples), (traced, _) = subject.build(), subject.build()
            paddle.jit.to_static(traced, full_graph=False)
            self.assert_same_outcome(
                outcome(traced, samples, place), outcome(eager, samples, place)
            )

        self.for_each(SUBJECTS, check)

    def test_sot_may_make_the_first_call_of_a_process(self):
        script = (
            "import paddle, paddle_ops.functional as F\n"
            "paddle.set_device('cpu')\n"
            "def f(x): return F.rms_norm(x * 2, None, 0)\n"
            "print(paddle.jit.to_static(f, full_graph=False)(paddle.ones([1])).item())"
        )
        with tempfile.NamedTemporaryFile("w", suffix=".py") as file:
            print(script, file=file, flush=True)
            done = run_python(file.name)
        self.assertEqual(done.stdout.strip(), "1.0", done.stderr)

    @needs_sot
    def test_sot_with_a_changing_batch(self):
        def check(subject, place):
            (eager, samples), (traced, _) = subject.build(), subject.build()
            paddle.jit.to_static(traced, full_graph=False)
            with fresh_sot(), self.assert_traces_an_operator():
                for batch in batches(eager, samples):
                    self.assert_same_outcome(
                        outcome(traced, batch, place), outcome(eager, batch, place)
                    )

        self.for_each(SUBJECTS, check)

    @needs_sot
    def test_sot_with_integer_options_that_change(self):
        """SOT turns such an integer into a tensor, unless the function refuses one."""

        def model(x, weight, dilation, sizes, scale):
            y = functional.causal_conv1d_fn(x, weight, dilation=dilation)
            y = functional.batched_gemm(y[0], x, sizes, trans_rhs=True)
            return functional.from_fp8(functional.to_fp8(y, scale=scale))

        traced = paddle.jit.to_static(model, full_graph=False)
        weight = paddle.randn([6, 3])
        with fresh_sot(), self.assert_traces_an_operator():
            for n in (1, 2, 3, 4):
                arguments = paddle.randn([2, 6, 8 + n]), weight, n, [n, 6 - n], n
                self.assert_same_bits(traced(*arguments), model(*arguments))

    @needs_paddle_3
    def test_save_and_load(self):
        def check(subject, place):
            call, samples = subject.build()
            call.eval()
            with tempfile.TemporaryDirectory() as folder:
                paddle.jit.save(call, f"{folder}/model", [input_specs(samples)])
                loaded = paddle.jit.load(f"{folder}/model")
            for batch in batches(call, samples):
                with paddle.no_grad():
                    self.assert_same_outcome(
                        outcome(call, batch, place, through=lambda inputs: loaded(*inputs)),
                        outcome(call, batch, place),
                    )

        self.for_each(SUBJECTS, check)

    @needs_paddle_3
    def test_the_predictor(self):
        def check(subject, place):
            call, samples = subject.build()
            call.eval()
            # Paddle's own Linear on three axes is wrong after that operator.
            model = call if subject.name == "GatedDeltaNet" else AfterOneDnn(call)
            with tempfile.TemporaryDirectory() as folder:
                paddle.jit.save(model, f"{folder}/model", [input_specs(samples)])
                run = predictor(f"{folder}/model", place)
            for batch in batches(call, samples):
                with paddle.no_grad():
                    actual = outcome(call, batch, place, through=lambda inputs: run(*inputs))
                    expected = outcome(call, batch, place)
                self.assert_same_outcome(only("result", actual), only("result", expected))

        self.for_each(SUBJECTS, check)


class AfterOneDnn(paddle.nn.Layer):
    """Passes each float input through an exact operator that the Predictor gives to oneDNN."""

    def __init__(self, call):
        super().__init__()
        self.call = call
        self.one = self.create_parameter([1], default_initializer=paddle.nn.initializer.Constant(1))

    def forward(self, tensors):
        return self.call([self.through_convolution(tensor) for tensor in tensors])

    def through_convolution(self, x):
        if x.dtype != paddle.float32 or x.ndim not in (3, 4) or x.shape[1] < 0:
            return x
        identity = (paddle.eye(x.shape[1]) * self.one).reshape([x.shape[1], x.shape[1], 1, 1])
        if x.ndim == 4:
            return paddle.nn.functional.conv2d(x, identity)
        return paddle.nn.functional.conv2d(x.unsqueeze(3), identity).max(3)


class SavedTensorHooks(SubjectTest):
    def test_hooks_that_copy_on_every_layout(self):
        def check(subject, place):
            call, samples = subject.build()
            expected = outcome(call, samples, place)
            if not only("gradient", expected):
                return

            def through(inputs):
                with copying_hooks():
                    return call(inputs)

            # A layer's stock operators fail on views under such hooks.
            for layout in LAYOUTS if subject in OWN_FUNCTIONS else ["contiguous"]:
                actual = outcome(call, samples, place, through=through, layout=LAYOUTS[layout])
                for kind in ("result", "gradient"):
                    self.assert_same_outcome(only(kind, actual), only(kind, expected))

        self.for_each(SUBJECTS, check)


@needs_gpu
class OnTheGpu(SubjectTest):
    def test_pinned_inputs(self):
        def pinned(values, dtype, place):
            return to_tensor(values, dtype, "cpu").pin_memory()

        def check(subject, place):
            call, samples = subject.build()
            expected = outcome(subject.build()[0], samples, place)
            self.assert_same_outcome(outcome(call, samples, place, layout=pinned), expected)

        self.for_each(OWN_FUNCTIONS, check, ["gpu"])

    def test_three_streams_at_once(self):
        """Each stream has its own data, and is held up so that all three start together."""
        streams = [paddle.device.Stream() for _ in range(3)]
        ballast = to_tensor(np.ones(4096), "float32", "gpu").as_strided([1 << 16, 4096], [0, 1])

        def check(subject, place):
            runs, expected = [], []
            for number in range(len(streams)):
                call, samples = subject.build(seed=number)
                expected.append(outcome(copy.deepcopy(call), samples, place))
                runs.append(Run(call, samples, place))
                runs[-1].make_gradients(expected[-1])
            paddle.device.synchronize()
            held = []
            for stream in streams:
                with paddle.device.stream_guard(stream):
                    held += [functional.rms_norm(ballast) for _ in range(2)]
            for step in (Run.forward, Run.backward):
                for stream, run in zip(streams, runs):
                    with paddle.device.stream_guard(stream):
                        step(run)
            paddle.device.synchronize()
            for run, alone in zip(runs, expected):
                self.assert_same_outcome(run.outcome(), alone)

        self.for_each(SUBJECTS, check, ["gpu"])


class Recompute(SubjectTest):
    def test_both_modes(self):
        def check(subject, place):
            call, samples = subject.build()
            expected = outcome(call, samples, place)
            if not only("gradient", expected):
                return
            for reentrant in (True, False):

                def through(inputs, reentrant=reentrant):
                    return recompute(
                        lambda *tensors: call(tensors),
                        *inputs,
                        use_reentrant=reentrant,
                        preserve_rng_state=False,
                    )

                # Running statistics are updated twice, as those of Paddle's layers are.
                actual = outcome(call, samples, place, through=through)
                for kind in ("result", "gradient"):
                    self.assert_same_outcome(only(kind, actual), only(kind, expected))

        self.for_each(SUBJECTS, check)


class Copies(SubjectTest):
    def check_copies(self, duplicate):
        def check(subject, place):
            call, samples = subject.build()
            twin = duplicate(call)
            self.assertIs(type(twin.target), type(call.target))
            self.assert_same_outcome(outcome(twin, samples, place), outcome(call, samples, place))

        self.for_each(SUBJECTS, check)

    def test_deepcopy(self):
        self.check_copies(copy.deepcopy)

    def test_pickle(self):
        try:
            pickle.dumps(paddle.nn.Linear(1, 1))
        except TypeError:
            self.skipTest("this Paddle cannot pickle its own layers")
        self.check_copies(lambda call: pickle.loads(pickle.dumps(call)))


def auto_cast(place, level, dtype):
    if place == "gpu":
        return paddle.amp.auto_cast(level=level, dtype=dtype)
    # Paddle turns auto_cast off on the CPU, so there only our own casts run.
    state = SimpleNamespace(_amp_level=getattr(paddle.base.core.AmpLevel, level), _amp_dtype=dtype)
    return mock.patch.object(versions, "_amp", state)


def in_float32(samples, names):
    wide = {
        n: dataclasses.replace(samples[n], dtype="float32")
        for n in names
        if samples[n].dtype in EPSILON
    }
    return {**samples, **wide}


class AutoCast(SubjectTest):
    def check_level(self, subjects, level, widened, prepare=None):
        """`widened` picks the inputs that come in float32. They are exact in half precision."""

        def check(subject, place):
            for dtype in ("float16", "bfloat16"):
                call, samples = subject.build(dtype)
                expected = outcome(subject.build()[0], in_float32(samples, samples), place)
                mixed = in_float32(samples, widened(list(samples)))
                if prepare:
                    prepare(call, dtype)

                def through(inputs, call=call, dtype=dtype):
                    with auto_cast(place, level, dtype):
                        return call(inputs)

                actual = outcome(call, mixed, place, through=through)
                self.assert_same_outcome(actual, expected, dtype)
                for name, sample in mixed.items():
                    if f"gradient of {name}" in actual:
                        self.assertEqual(actual[f"gradient of {name}"][1], sample.dtype)

        self.for_each(subjects, check)

    def test_o1_where_the_first_input_comes_from_a_matmul(self):
        # These hand it to a stock Linear, which Paddle does not cast for on the CPU.
        subjects = [s for s in SUBJECTS if s.name not in ("GatedDeltaNet", "MoE")]
        self.check_level(subjects, "O1", lambda names: names[1:])

    def test_o1_where_all_but_the_first_input_do(self):
        self.check_level(FUNCTIONS, "O1", lambda names: names[:1])

    def test_o1_in_float32(self):
        self.check_level(SUBJECTS, "O1", lambda names: names)

    def test_o2(self):
        self.check_level(FUNCTIONS, "O2", lambda names: [])

    def test_o2_on_decorated_layers(self):
        def decorate(call, dtype):
            paddle.amp.decorate(call, level="O2", dtype=dtype)

        # The others hold a stock Linear, which Paddle cannot run in half precision on the CPU.
        layers = [subject for subject in LAYERS if not subject.make().sublayers()]
        self.check_level(layers, "O2", lambda names: [], decorate)

    @needs_paddle_3
    def test_o1_in_a_full_graph(self):
        def trace(call, dtype):
            paddle.jit.to_static(call, full_graph=True)

        self.check_level(FUNCTIONS, "O1", lambda names: names[1:], trace)

    def test_matrix_products_run_in_half_precision(self):
        subject = next(subject for subject in LAYERS if subject.name == "GroupedLinear")
        for place, dtype in ((p, d) for p in self.each_place() for d in ("float16", "bfloat16")):
            with auto_cast(place, "O1", dtype):
                self.assertEqual(outcome(*subject.build(), place)["result 0"][1], dtype)

    def test_overflow_reaches_the_gradients(self):
        """GradScaler skips a step, and lowers its scale, only if it finds inf or NaN."""
        overflows = []

        def check(subject, place):
            call, samples = subject.build("float16")
            plain, scaled, infinite = (
                only("gradient", outcome(call, samples, place, seed=seed))
                for seed in (None, lambda dy: dy * 2.0**14, lambda dy: dy + np.inf)
            )
            for name, (values, dtype) in plain.items():
                self.assertFalse(np.isfinite(infinite[name][0]).all(), name)
                beyond = np.abs(values) * 2.0**14 > (66000 if dtype == "float16" else np.inf)
                self.assertFalse(np.isfinite(scaled[name][0][beyond]).any(), name)
                overflows.append(beyond.any())

        self.for_each(FUNCTIONS, check)
        self.assertGreater(sum(overflows), 20)
