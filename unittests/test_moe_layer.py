"""nn.MoE on one device."""

import copy
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np
import paddle

from paddle_ops import nn, reference
from paddle_ops._check.compare import Tolerance
from paddle_ops._check.tensors import to_numpy

from .support import OperatorTest

LAYER = Tolerance(between_steps=8)


def by_reference(layer, x):
    weights, ids = reference.moe_route(
        x @ layer.router.weight, layer.k, bias=layer.choice_bias, **layer.routing
    )
    gate, up = layer.shared.gate_up_proj(x).chunk(2, -1)
    shared = layer.shared.down_proj(paddle.nn.functional.silu(gate) * up)
    return shared + reference.moe_experts(x, layer.gate_up_proj, layer.down_proj, ids, weights)


def relative_error(actual, expected):
    return np.linalg.norm(to_numpy(actual) - to_numpy(expected)) / np.linalg.norm(
        to_numpy(expected)
    )


class Layer(OperatorTest):
    def setUp(self):
        paddle.seed(0)

    def test_results_and_gradients(self):
        for _ in self.each_place():
            layer = nn.MoE(
                16, 8, 6, 2, shared_size=12, scoring="sigmoid", choice_bias=True, scale=2.5
            )
            layer.choice_bias.set_value(paddle.linspace(0, 0.3, 6))
            wide, x = copy.deepcopy(layer).to(dtype="float64"), paddle.randn([3, 5, 16])
            wide.choice_bias = layer.choice_bias.astype("float64")
            y, expected = layer(x), by_reference(wide, x.flatten(0, 1).astype("float64"))
            self.assert_close(y, to_numpy(expected).reshape(x.shape), LAYER)
            for result in (y, expected):
                result.square().sum().backward()
            for own, exact in zip(layer.parameters(), wide.parameters()):
                self.assert_close(own.grad, to_numpy(exact.grad), LAYER)

    def test_the_routing_is_returned_for_a_balance_loss(self):
        for _ in self.each_place():
            layer = nn.MoE(8, 4, 5, 2)
            _, logits, ids = layer(paddle.randn([2, 3, 8]), return_routing=True)
            self.assertEqual(ids.tolist(), np.argsort(-logits.numpy())[..., :2].tolist())
            logits.sum().backward()
            self.assertTrue(layer.router.weight.grad.numpy().any())

    def test_refusals(self):
        with self.assert_refuses(ValueError, "k must be from 1 to num_experts"):
            nn.MoE(8, 4, 2, 3)
        with self.assert_refuses(ValueError, "x must have shape [..., 8]"):
            nn.MoE(8, 4, 2, 1)(paddle.zeros([2, 7]))


class Fp8(OperatorTest):
    def test_a_quantised_layer_serves_and_refuses_to_train(self):
        for _ in self.each_place():
            paddle.seed(0)
            layer, x = nn.MoE(256, 128, 4, 2), paddle.randn([9, 256])
            expected = layer(x)
            layer.quantize_experts()
            with self.assert_refuses(RuntimeError, "fp8", "eval()"):
                layer(x)
            layer.eval()
            # Four operands are rounded to three bits of mantissa, each by about 2.7%.
            self.assertTrue(0.02 < relative_error(layer(x), expected) < 0.08)

            other = nn.MoE(256, 128, 4, 2)
            other.quantize_experts()
            other.eval()
            with tempfile.TemporaryDirectory() as folder:
                paddle.save(layer.state_dict(), path := str(Path(folder, "layer")))
                other.set_state_dict(paddle.load(path))
            self.assert_same_bits(other(x), layer(x))

    def test_a_checkpoint_of_codes(self):
        random, checkpoint, floats = np.random.default_rng(0), {}, {}
        for name, shape in {"gate": (128, 256), "up": (128, 256), "down": (256, 128)}.items():
            codes = random.normal(size=(2, *shape)).astype(ml_dtypes.float8_e4m3fn)
            scales = random.uniform(0.02, 0.2, (2, shape[0] // 128, shape[1] // 128)).astype(
                "float32"
            )
            floats[name] = (
                codes.astype("float32") * scales.repeat(128, 1).repeat(128, 2)
            ).swapaxes(1, 2)
            for expert in range(2):
                checkpoint[f"experts.{expert}.{name}_proj.weight"] = codes[expert]
                checkpoint[f"experts.{expert}.{name}_proj.weight_scale_inv"] = scales[expert]
        for _ in self.each_place():
            layer, x = nn.MoE(256, 128, 2, 2), paddle.randn([5, 256])
            layer.eval()
            layer.gate_up_proj.set_value(np.concatenate([floats["gate"], floats["up"]], 2))
            layer.down_proj.set_value(floats["down"].copy())
            expected, key = layer(x), "experts.1.down_proj.weight_scale_inv"
            with self.assert_refuses(ValueError, key, "[2, 1]"):
                layer.load_fp8_experts(checkpoint | {key: checkpoint[key].T}, "experts.")
            self.assert_same_bits(layer(x), expected)
            layer.load_fp8_experts(checkpoint, "experts.")
            self.assertTrue(0.01 < relative_error(layer(x), expected) < 0.06)
