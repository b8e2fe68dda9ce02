"""Converted ppdiffusers blocks compute what the stock ones do."""

import tempfile
import unittest
from unittest import mock

import numpy as np
import paddle
from diffusion_blocks import normalization, resnet

from paddle_ops import functional, nn
from paddle_ops.nn import _like_stock


def outcome(block, inputs, options):
    block.clear_gradients(set_to_zero=False)
    x = paddle.to_tensor(inputs[0], stop_gradient=False)
    results = block(x, *inputs[1:], **options)
    results = results if isinstance(results, tuple) else (results,)
    sum((y * paddle.linspace(-1, 2, y.size).reshape(y.shape)).sum() for y in results).backward()
    return [t.numpy() for t in (*results, x.grad, *(p.grad for p in block.parameters()))]


class Blocks(unittest.TestCase):
    def setUp(self):
        paddle.set_device("cpu")
        paddle.seed(0)

    def assert_converts(self, block, operator, *inputs, **options):
        expected = outcome(block, inputs, options)
        with mock.patch.object(*operator, wraps=getattr(*operator)) as spy:
            actual = outcome(nn.convert(block), inputs, options)
        self.assertTrue(spy.called)
        for own, stock in zip(actual, expected, strict=True):
            self.assertLessEqual(np.abs(own - stock).max(), 2e-5 * max(np.abs(stock).max(), 1))

    def test_adaptive_norms(self):
        x, condition = paddle.randn([2, 5, 16]), paddle.randn([2, 16])
        operator = functional, "ada_layer_norm"
        self.assert_converts(normalization.AdaLayerNorm(16, 10), operator, x, paddle.to_tensor(3))
        self.assert_converts(normalization.AdaLayerNormZero(16, None), operator, x, emb=condition)
        for affine in (False, True):
            block = normalization.AdaLayerNormContinuous(16, 16, elementwise_affine=affine)
            for parameter in block.norm.parameters():
                parameter.set_value(paddle.randn([16]))
            self.assert_converts(block, operator, x, condition)

    def test_the_residual_block(self):
        block = resnet.ResnetBlock2D(in_channels=8, out_channels=16, temb_channels=6, groups=4)
        inputs = paddle.randn([2, 8, 5, 5]), paddle.randn([2, 6])
        self.assert_converts(block, (_like_stock, "group_norm"), *inputs)

    def test_an_exported_norm_takes_any_batch_and_a_shared_condition(self):
        block, x = normalization.AdaLayerNormContinuous(16, 16), paddle.randn([3, 5, 16])
        conditions = paddle.randn([3, 16]), paddle.randn([1, 16])
        expected = [block(x, condition).numpy() for condition in conditions]
        specs = [paddle.static.InputSpec(shape) for shape in ([None, None, 16], [None, 16])]
        with tempfile.TemporaryDirectory() as folder:
            paddle.jit.save(nn.convert(block), f"{folder}/block", input_spec=specs)
            loaded = paddle.jit.load(f"{folder}/block")
        self.assertIn("paddle_ops", str(loaded.program()))
        for condition, stock in zip(conditions, expected):
            np.testing.assert_allclose(loaded(x, condition).numpy(), stock, atol=2e-5)

    def test_another_norm_is_left(self):
        with self.assertWarnsRegex(UserWarning, "is not a LayerNorm"):
            nn.convert(normalization.AdaLayerNormContinuous(16, 16, norm_type="rms_norm"))
