"""Our gradients behave as those of Paddle's own operators, whichever way they are recorded."""

import gc
import os
import unittest
import weakref
from pathlib import Path
from unittest import mock

import numpy as np
import paddle

import paddle_ops.functional as F
import paddle_ops.reference as R
from paddle_ops._check.tensors import to_numpy, to_tensor
from paddle_ops._extension import library, versions
from paddle_ops._extension.python_gradient import with_gradient

from .modes import copying_hooks
from .support import OperatorTest, run_python
from .test_call_path import leaf

OWN_NODE = library.grad_node_wanted()
needs_own_node = unittest.skipUnless(OWN_NODE, "needs our own grad node")


class LikeTheReference(OperatorTest):
    """Each script runs on our function and on the reference, which is made of stock operators."""

    def assert_agrees(self, script):
        for place in self.each_place():
            outcomes = []
            for module, where, dtype in ((F, place, "float32"), (R, "cpu", "float64")):
                x, residual, weight = (
                    leaf(shape, where, seed, dtype)
                    for seed, shape in enumerate([(3, 8), (3, 8), (8,)])
                )
                dy = leaf((3, 8), where, 3, dtype).detach()
                outcomes.append(script(module.fused_add_rms_norm, x, residual, weight, dy))
            for ours, exact in zip(*outcomes):
                self.assertEqual(ours is None, exact is None)
                if exact is not None:
                    self.assert_close(ours, to_numpy(exact))

    def test_backward_twice_on_a_retained_graph(self):
        def script(norm, x, residual, weight, dy):
            y, _ = norm(x, residual, weight)
            y.backward(dy, retain_graph=True)
            y.backward(dy)
            return x.grad, residual.grad, weight.grad

        self.assert_agrees(script)

    def test_grad_leaves_the_leaves_alone(self):
        def script(norm, x, residual, weight, dy):
            y, total = norm(x, residual, weight)
            first = paddle.grad([y, total], [x], [dy, dy], retain_graph=True)
            return *first, *paddle.grad(y, [weight, residual], dy), x.grad, weight.grad

        self.assert_agrees(script)

    def test_grad_of_an_intermediate_result(self):
        def script(norm, x, residual, weight, dy):
            y, total = norm(x, residual, weight)
            return paddle.grad(norm(y, total, weight)[0], [y, x], dy)

        self.assert_agrees(script)

    def test_an_unused_result(self):
        def script(norm, x, residual, weight, dy):
            norm(x, residual, weight)[1].backward(dy)
            return x.grad, residual.grad

        self.assert_agrees(script)

    def test_frozen_inputs(self):
        for frozen in ([0], [1, 2], [0, 1]):

            def script(norm, *tensors, frozen=frozen):
                for number in frozen:
                    tensors[number].stop_gradient = True
                norm(*tensors[:3])[0].backward(tensors[3])
                return [tensor.grad for tensor in tensors[:3]]

            self.assert_agrees(script)

    def test_one_tensor_as_two_inputs(self):
        def script(norm, x, residual, weight, dy):
            norm(x, x, weight)[0].backward(dy)
            return x.grad, weight.grad

        self.assert_agrees(script)

    def test_hooks_on_results_and_inputs(self):
        def script(norm, x, residual, weight, dy):
            seen = []
            y, _ = norm(x, residual, weight)
            y.register_hook(lambda gradient: gradient * 2)
            y.register_hook(lambda gradient: gradient * 100).remove()
            weight.register_hook(lambda gradient: seen.append(gradient.clone()))
            y.retain_grads()
            y.backward(dy)
            return x.grad, y.grad, *seen

        self.assert_agrees(script)

    def test_a_result_changed_in_place(self):
        def script(norm, x, residual, weight, dy):
            y, _ = norm(x, residual, weight)
            y.scale_(3.0).backward(dy)
            return x.grad, weight.grad

        self.assert_agrees(script)


class WrittenInPython(OperatorTest):
    def sum_and_double(self, a, b, backward=lambda first, second: (first + 2 * second, first)):
        with paddle.no_grad():
            outputs = a + b, 2 * a
        return with_gradient("moe", "example", [a, b], outputs, backward)

    def test_an_unused_result_and_a_frozen_input(self):
        for place in self.each_place():
            a, b = leaf((3,), place), leaf((3,), place).detach()
            self.sum_and_double(a, b)[1].sum().backward()
            self.assertEqual((a.grad.tolist(), b.grad), ([2, 2, 2], None))

    def test_a_second_backward_adds_up_or_is_refused(self):
        a = leaf((3,), "cpu")
        loss = sum(self.sum_and_double(a, a)).sum()
        loss.backward(retain_graph=True)
        if OWN_NODE:
            loss.backward()
        else:
            self.assertRaisesRegex(OSError, "example: .*only once", loss.backward)
        self.assertEqual(a.grad.tolist(), [8 if OWN_NODE else 4] * 3)

    @needs_own_node
    def test_grad_of_one_input_but_no_second_derivative(self):
        a, b = leaf((3,), "cpu"), leaf((3,), "cpu", 1)
        total = self.sum_and_double(a, b)[0]
        (gradient,) = paddle.grad(total.square().sum(), [b], create_graph=True)
        self.assert_close(gradient, 2 * to_numpy(total))
        self.assertRaisesRegex(ValueError, "second derivative", gradient.sum().backward)

    @needs_own_node
    def test_a_failure_is_raised_and_the_function_is_freed(self):
        def backward(*gradients):
            raise KeyError("the cause")

        a, alive = leaf((3,), "cpu"), weakref.ref(backward)
        loss = self.sum_and_double(a, a, backward)[0].sum()
        self.assertRaisesRegex(RuntimeError, "example: KeyError.*the cause", loss.backward)
        del loss, backward
        self.assertIsNone(alive())


class Errors(OperatorTest):
    def test_a_second_backward_needs_retain_graph(self):
        y = F.rms_norm(leaf((3, 8), "cpu"))
        y.backward()
        with self.assertRaisesRegex((RuntimeError, SystemError, ValueError), "retain_graph|size"):
            y.backward()

    def test_a_saved_result_changed_in_place(self):
        y, total = F.fused_add_rms_norm(leaf((3, 8), "cpu"), leaf((3, 8), "cpu"))
        total.scale_(2.0)
        with self.assertRaisesRegex(RuntimeError, "inplace"):
            y.backward()

    def test_a_saved_input_that_one_of_our_operators_has_updated(self):
        state, weight = paddle.ones([1, 1, 3]), paddle.ones([1, 4])
        y = F.rms_norm(state, leaf((3,), "gpu" if state.place.is_gpu_place() else "cpu"))
        F.causal_conv1d_update(paddle.ones([1, 1]), state, weight)
        with self.assertRaisesRegex(RuntimeError, "inplace"):
            y.backward()

    def test_a_failure_in_the_grad_kernel(self):
        y = F.rms_norm(leaf((512, 1024), "cpu"))
        bad = mock.patch.dict(os.environ, PADDLE_OPS_NUM_THREADS="many")
        with bad, self.assertRaisesRegex(ValueError, "rms_norm: PADDLE_OPS_NUM_THREADS"):
            y.backward()

    @needs_own_node
    def test_a_hook_that_returns_another_shape(self):
        y = F.rms_norm(leaf((3, 8), "cpu"))
        y.register_hook(lambda gradient: gradient[:1])
        with self.assertRaisesRegex(ValueError, r"gradient of y must have shape \[3, 8\]"):
            y.backward()

    def test_a_gradient_of_another_dtype_is_cast(self):
        x = to_tensor([[3, 4]], "float32", "cpu", gradient=True)
        F.rms_norm(x, epsilon=0).backward(to_tensor([[4, -3]], "float64", "cpu"))
        self.assert_close(x.grad, np.array([4, -3]) / np.sqrt(12.5))

    def test_grad_refuses_a_second_derivative(self):
        x = leaf((3, 8), "cpu")
        (dx,) = paddle.grad(F.rms_norm(x), x, x.detach(), create_graph=True)
        with self.assertRaisesRegex(ValueError, "second derivative"):
            paddle.grad(dx, x)


def resident_bytes():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


class Memory(OperatorTest):
    def watched(self, shape):
        """Return a tensor, and a reference that dies when nothing holds its memory."""
        values = np.ones(shape, "float32")
        return paddle.Tensor(values, place=paddle.CPUPlace(), zero_copy=True), weakref.ref(values)

    def test_backward_frees_what_was_saved(self):
        x, memory = self.watched((3, 8))
        y = F.rms_norm(x, leaf((8,), "cpu"))
        del x
        self.assertIsNotNone(memory())
        y.backward()
        self.assertIsNone(memory())

    @needs_own_node
    def test_frozen_experts_keep_no_activations(self):
        x, memory = self.watched((4, 8))
        x.stop_gradient = False
        y = F.batched_gemm(x.reshape([4, 8]), leaf((2, 8, 3), "cpu").detach(), [1, 3])
        del x
        self.assertIsNone(memory())
        y.backward()

    def test_a_hundred_thousand_calls_leak_nothing(self):
        x, weight = leaf((1, 8), "cpu"), leaf((8,), "cpu")

        def train(steps):
            for step in range(steps):
                y, total = x, x
                for _ in range(10):
                    y, total = F.fused_add_rms_norm(y, total, weight)
                if step % 2:  # the other graphs are dropped unused
                    y.backward()

        train(500)
        before = resident_bytes()
        train(10_000)
        # The least that a call could leak is malloc's 32 bytes.
        self.assertLess(resident_bytes() - before, 100_000 * 16)

    def test_hooks_get_every_saved_tensor_and_nothing_else_holds_it(self):
        x, memory = self.watched((3, 8))
        weight = leaf((8,), "cpu")
        with copying_hooks():
            y = F.rms_norm(x, weight, 0.0)
        del x
        self.assertIsNone(memory())
        y.backward()
        self.assert_close(weight.grad, 3)


class Setting(OperatorTest):
    SCRIPT = (
        "import paddle, paddle_ops.functional as F\n"
        "from paddle_ops.__main__ import main\n"
        "x = paddle.to_tensor([1.0], place=paddle.CPUPlace(), stop_gradient=False)\n"
        "print(F.rms_norm(x).grad_fn.name()); main(['info'])"
    )

    def test_info_says_which_way_is_in_use(self):
        ways = {"registered": ("row_norm_grad", "registered operators")}
        if versions.TESTED_WITH_GRAD_NODE:
            ways[""] = ("paddle_ops_row_norm\n", "our own grad node")
        for setting, words in ways.items():
            printed = run_python("-c", self.SCRIPT, PADDLE_OPS_AUTOGRAD=setting).stdout
            for word in words:
                self.assertIn(word, printed)

    def test_an_untested_paddle_takes_the_registered_operators(self):
        with mock.patch.object(library, "TESTED_WITH_GRAD_NODE", False):
            self.assertFalse(library.uses_grad_node("row_norm"))

    def test_another_value_is_named(self):
        bad = mock.patch.dict(os.environ, PADDLE_OPS_AUTOGRAD="fast")
        with bad, self.assert_refuses(ValueError, "PADDLE_OPS_AUTOGRAD", "'fast'"):
            library.grad_node_wanted()
