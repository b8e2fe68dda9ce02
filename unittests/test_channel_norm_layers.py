"""The channel norm layers against Paddle's own."""

import copy
import warnings

import numpy as np
import paddle

from paddle_ops import nn
from paddle_ops._check.tensors import default_place, to_numpy, to_tensor

from .support import OperatorTest, biased_running_variance

LAYERS = [
    ("GroupNorm", (2, 6), {"epsilon": 0.125}, (3, 6, 4, 5)),
    ("GroupNorm", (2, 6), {"data_format": "NHWC"}, (3, 4, 5, 6)),
    ("InstanceNorm1D", (6,), {}, (3, 6, 9)),
    ("InstanceNorm2D", (6,), {"epsilon": 0.125}, (3, 6, 4, 5)),
    ("InstanceNorm3D", (6,), {"weight_attr": False, "bias_attr": False}, (3, 6, 2, 3, 4)),
    ("BatchNorm1D", (6,), {}, (9, 6)),
    ("BatchNorm1D", (6,), {"data_format": "NLC"}, (3, 9, 6)),
    ("BatchNorm2D", (6,), {"momentum": 0.5, "epsilon": 0.125}, (3, 6, 4, 5)),
    ("BatchNorm2D", (6,), {"use_global_stats": True}, (3, 6, 4, 5)),
    ("BatchNorm3D", (6,), {"data_format": "NDHWC"}, (3, 2, 3, 4, 6)),
]


def step(layer, place, shape, seed):
    """Return y, dx and the layer's state after one call on random data."""
    random = np.random.default_rng(seed)
    with default_place(place), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "When training")
        x = to_tensor(random.normal(1, 2, shape), "float32", place, gradient=True)
        with biased_running_variance():
            y = layer(x)
        y.backward(to_tensor(random.normal(size=shape), "float32", place))
    return [to_numpy(tensor) for tensor in (y, x.grad, *layer.state_dict().values())]


class Layers(OperatorTest):
    def assert_agree(self, ours, theirs):
        self.assertEqual(len(ours), len(theirs))
        for actual, expected in zip(ours, theirs):
            np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)

    def test_an_activation_follows_the_norm(self):
        for name, sizes, options, shape in self.on_each_place(LAYERS):
            plain, fused = (
                getattr(nn, name)(*sizes, **options, activation=a) for a in (None, "silu")
            )
            x = paddle.randn(shape)
            y = to_numpy(plain(x))
            self.assert_agree([to_numpy(fused(x))], [y / (1 + np.exp(-y))])
        with self.assert_refuses(ValueError, "activation", "gelu"):
            nn.GroupNorm(2, 6, activation="gelu")

    def pair(self, name, *sizes, **options):
        """Return our layer and a stock one on the CPU, with the same random checkpoint."""
        ours = getattr(nn, name)(*sizes, **options)
        with default_place("cpu"):
            stock = getattr(paddle.nn, name)(*sizes, **options)
            for seed, parameter in enumerate(stock.parameters()):
                parameter.set_value(
                    np.random.default_rng(seed).uniform(0.5, 2, 6).astype("float32")
                )
        self.assertEqual(list(ours.state_dict()), list(stock.state_dict()))
        ours.set_state_dict({key: value.numpy() for key, value in stock.state_dict().items()})
        return ours, stock

    def test_each_layer_follows_paddle_in_training_and_evaluation(self):
        for place in self.each_place():
            for name, sizes, options, shape in LAYERS:
                ours, stock = self.pair(name, *sizes, **options)
                for seed in range(2):
                    self.assert_agree(
                        step(ours, place, shape, seed), step(stock, "cpu", shape, seed)
                    )
                    for own, theirs in zip(ours.parameters(), stock.parameters()):
                        if not theirs.stop_gradient:
                            self.assert_agree([to_numpy(own.grad)], [to_numpy(theirs.grad)])
                    ours.eval()
                    stock.eval()

    def test_running_statistics_follow_paddle_over_twenty_steps(self):
        for place in self.each_place():
            ours, stock = self.pair("BatchNorm2D", 6)
            for seed in range(20):
                shape = (4, 6, 7, 7)
                self.assert_agree(step(ours, place, shape, seed), step(stock, "cpu", shape, seed))

    def test_a_stock_layer_can_change_class(self):
        for name, sizes, options, shape in LAYERS:
            _, stock = self.pair(name, *sizes, **options)
            with default_place("cpu"):
                changed = copy.deepcopy(stock)
            changed.__class__ = getattr(nn, name)
            self.assert_agree(step(changed, "cpu", shape, 0), step(stock, "cpu", shape, 0))

    def test_a_static_graph_updates_running_statistics(self):
        with default_place("cpu"):
            ours, stock = self.pair("BatchNorm2D", 6)
            ours = paddle.jit.to_static(ours, full_graph=True)
        for seed in range(4):
            shape = (4, 6, 3, 3)
            self.assert_agree(step(ours, "cpu", shape, seed), step(stock, "cpu", shape, seed))

    def test_group_norm_without_parameters(self):
        # Paddle 3.3's own dx is wrong without them, so the stock layer keeps its ones and zeros.
        with default_place("cpu"):
            expected = step(paddle.nn.GroupNorm(3, 6), "cpu", (3, 6, 4, 5), 0)
        for place in self.each_place():
            ours = nn.GroupNorm(3, 6, weight_attr=False, bias_attr=False)
            self.assert_agree(step(ours, place, (3, 6, 4, 5), 0)[:2], expected[:2])

    def test_batch_statistics_in_evaluation(self):
        for place in self.each_place():
            ours, training = self.pair("BatchNorm1D", 6, use_global_stats=False)
            ours.eval()
            self.assert_agree(step(ours, place, (9, 6), 0), step(training, "cpu", (9, 6), 0))

    def test_instance_norm_of_single_values_gives_the_bias(self):
        for place in self.each_place():
            ours, _ = self.pair("InstanceNorm1D", 6)
            y = ours(to_tensor(np.arange(12).reshape(2, 6), "float32", place))
            self.assertEqual(y.shape, [2, 6])
            self.assert_close(y, to_numpy(ours.bias))

    def test_the_wrong_rank_is_refused(self):
        for layer in (nn.BatchNorm2D(6), nn.InstanceNorm2D(6)):
            with self.assert_refuses(ValueError, "expected 4D input"):
                layer(paddle.ones([2, 6, 3]))
