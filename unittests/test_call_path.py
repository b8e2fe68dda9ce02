"""Paddle's ways with custom operators, each handled once in the shared call path."""

import gc
import itertools
import multiprocessing
import os
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import paddle
from paddle.distributed.fleet.utils import recompute

import paddle_ops.functional as F
import paddle_ops.reference as R
from paddle_ops._check.cases import cases_of
from paddle_ops._check.compare import Draw, Tolerance, materialise
from paddle_ops._check.tensors import to_numpy, to_tensor
from paddle_ops._extension.cache import FAMILIES
from paddle_ops._extension.library import binding_of

from .support import PLACES, OperatorTest

VIEWS = {
    "columns": lambda x: x[:, 3:19],
    "reversed": lambda x: x[::-1, ::-2],
    "transposed": lambda x: x.transpose([1, 0]),
    "offset": lambda x: x[2:],
}


def leaf(shape, place, seed=0, dtype="float32"):
    return to_tensor(Draw("float32", seed).normal(shape).values, dtype, place, gradient=True)


def results_of(case, place):
    """Return a case's results, and the inputs that need gradients."""
    given = materialise(case.arguments(Draw(case.dtypes[0])), place)
    results = getattr(F, case.function)(**given)
    results = [r for r in results if r is not None] if isinstance(results, tuple) else [results]
    leaves = [t for t in given.values() if isinstance(t, paddle.Tensor) and not t.stop_gradient]
    return results, leaves


class Recording(OperatorTest):
    def test_no_grad_records_nothing(self):
        for place in self.each_place():
            x = leaf((4, 8), place)
            with paddle.no_grad():
                y = F.rms_norm(x)
            self.assertTrue(y.stop_gradient)
            self.assertIsNone(y.grad_fn)

    def test_no_grad_keeps_nothing(self):
        values = np.ones((4, 8), "float32")
        x = paddle.Tensor(values, place=paddle.CPUPlace(), zero_copy=True, stop_gradient=False)
        memory = weakref.ref(values)
        with paddle.no_grad():
            y = F.rms_norm(x)
        del x, values
        gc.collect()
        self.assertIsNone(memory())
        self.assertEqual(y.shape, [4, 8])

    def test_a_second_derivative_is_an_error(self):
        for place, family in itertools.product(PLACES, FAMILIES):
            for case in {case.function: case for case in cases_of(family)}.values():
                results, leaves = results_of(case, place)
                if results[0].stop_gradient:
                    continue
                with self.subTest(case.function, place=place):
                    gradient = paddle.grad(
                        results[0], leaves[0], results[0].detach(), create_graph=True
                    )[0]
                    with self.assertRaisesRegex(ValueError, "second derivative"):
                        gradient.backward(gradient.detach())

    def test_an_input_changed_before_backward_is_an_error(self):
        for view in VIEWS.values():
            x = leaf((6, 24), "cpu") * 1
            y = F.rms_norm(view(x))
            x.add_(paddle.ones_like(x))
            with self.assertRaisesRegex(RuntimeError, "inplace"):
                y.backward()

    def test_names_do_not_shadow_paddle(self):
        for family in FAMILIES:
            for name in binding_of(family).describe_operators():
                self.assertTrue(
                    paddle.base.framework.OpProtoHolder.instance().has_op_proto(
                        f"paddle_ops_{name}"
                    )
                )


class Views(OperatorTest):
    def assert_same_gradient(self, loss):
        for place in self.each_place():
            for name, view in VIEWS.items():
                ours, exact = leaf((6, 24), place), leaf((6, 24), "cpu", dtype="float64")
                loss(F.layer_norm, view, ours)
                loss(R.layer_norm, view, exact)
                with self.subTest(name, place=place):
                    self.assert_close(ours.grad, to_numpy(exact.grad))

    @staticmethod
    def weighted(y):
        weights = np.cos(np.arange(np.prod(y.shape))).reshape(y.shape).astype("float32")
        return (y * paddle.to_tensor(weights, y.dtype, y.place)).sum()

    def test_several_consumers(self):
        def loss(norm, view, x):
            v = view(x)
            (
                self.weighted(norm(v)) + self.weighted(norm(v, epsilon=1.0)) + self.weighted(v)
            ).backward()

        self.assert_same_gradient(loss)

    def test_retained_graph(self):
        def loss(norm, view, x):
            total = self.weighted(norm(view(x)))
            total.backward(retain_graph=True)
            total.backward()

        self.assert_same_gradient(loss)

    def test_recompute(self):
        for reentrant in (True, False):

            def loss(norm, view, x, reentrant=reentrant):
                def block(x):
                    return norm(view(x * 2))

                if norm is R.layer_norm:
                    return self.weighted(block(x)).backward()
                y = recompute(block, x, use_reentrant=reentrant, preserve_rng_state=False)
                return self.weighted(y).backward()

            self.assert_same_gradient(loss)

    def test_a_view_stays_a_view(self):
        for place, view in itertools.product(PLACES, VIEWS.values()):
            v = view(leaf((6, 24), place))
            before = v.data_ptr(), v.get_strides(), v.shape
            F.rms_norm(v)
            self.assertEqual((v.data_ptr(), v.get_strides(), v.shape), before)

    def test_zero_strides(self):
        for place in self.each_place():
            row = to_tensor([3, 4], "float32", place)
            y = F.rms_norm(row.as_strided([5, 2], [0, 1]), epsilon=0)
            self.assert_close(y, np.array([3, 4]) / np.sqrt(12.5))

    def test_options_may_be_numpy_scalars(self):
        x = to_tensor([3, 4], "float64", "cpu")
        y = F.rms_norm(x, paddle.ones_like(x), np.float32(3.5), weight_offset=np.int64(1))
        self.assert_close(y, [1.5, 2], Tolerance(1, 0))


def _digest_of_every_case():
    outcome = []
    for case in (case for family in FAMILIES for case in cases_of(family)):
        results, leaves = results_of(case, "cpu")
        if not results[0].stop_gradient:
            results += paddle.grad(results[0], leaves, results[0].detach(), allow_unused=True)
        outcome += [to_numpy(result).tobytes() for result in results if result is not None]
    return outcome


def _large_norm(_=None):
    x = leaf((512, 1024), "cpu")
    weight = leaf((1024,), "cpu")
    y = F.layer_norm(x, weight)
    return [t.numpy().tobytes() for t in (y, *paddle.grad(y, [x, weight], y.detach()))]


def _cores_after_calls_on(cores):
    """Return the caller's cores, and those of any thread that the calls started."""
    x = leaf((512, 1024), "cpu")
    earlier = set(os.listdir("/proc/self/task"))
    os.sched_setaffinity(0, cores)
    for _ in range(20):
        F.rms_norm(x)
    threads = map(int, set(os.listdir("/proc/self/task")) - earlier)
    return os.sched_getaffinity(0), set().union(*map(os.sched_getaffinity, threads))


class Threads(OperatorTest):
    def setUp(self):
        self.addCleanup(paddle.set_device, paddle.get_device())
        paddle.set_device("cpu")

    def test_the_thread_count_changes_no_bit(self):
        outcomes = []
        for threads in ("1", "3"):
            with mock.patch.dict(os.environ, PADDLE_OPS_NUM_THREADS=threads):
                outcomes.append(_large_norm() + _digest_of_every_case())
        self.assertTrue(outcomes[0] == outcomes[1])

    def test_a_bad_thread_count_is_named(self):
        bad = mock.patch.dict(os.environ, PADDLE_OPS_NUM_THREADS="many")
        with bad, self.assert_refuses(ValueError, "PADDLE_OPS_NUM_THREADS", "'many'"):
            F.rms_norm(leaf((4, 8), "cpu"))

    def test_calls_from_several_threads(self):
        def forward(case):
            with paddle.no_grad():
                return [to_numpy(result).tobytes() for result in results_of(case, "cpu")[0]]

        cases = [case for family in FAMILIES for case in cases_of(family)]
        expected = [forward(case) for case in cases]
        with ThreadPoolExecutor(4, initializer=paddle.disable_static) as pool:
            self.assertTrue(list(pool.map(forward, cases * 2)) == expected * 2)

    def test_a_call_after_a_fork(self):
        with mock.patch.dict(os.environ, PADDLE_OPS_NUM_THREADS="2"):
            expected = _large_norm()
            with multiprocessing.get_context("fork").Pool(1) as pool:
                self.assertTrue(pool.apply_async(_large_norm).get(timeout=60) == expected)

    def test_threads_keep_to_the_cores_that_the_caller_may_use(self):
        for count in (1, 2):
            cores = set(sorted(os.sched_getaffinity(0))[:count])
            with (
                mock.patch.dict(os.environ, PADDLE_OPS_NUM_THREADS="3"),
                multiprocessing.get_context("fork").Pool(1) as pool,
            ):
                used = pool.apply_async(_cores_after_calls_on, [cores]).get(timeout=60)
            self.assertEqual(used[0], cores)
            self.assertTrue(used[1] and used[1] <= cores, used)
