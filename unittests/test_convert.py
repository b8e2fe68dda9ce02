"""convert(), on single layers and on real models."""

import copy
import functools
import tempfile
import warnings

import numpy as np
import paddle
from paddle import nn as stock

from paddle_ops import nn
from paddle_ops._check.tensors import default_place, to_numpy, to_tensor

from .support import OperatorTest, biased_running_variance

# A layer's name, its arguments, and an input's shape.
LAYERS = [
    ("LayerNorm", {"normalized_shape": 6}, (4, 5, 6)),
    ("LayerNorm", {"normalized_shape": [5, 6], "epsilon": 1e-3}, (4, 5, 6)),
    (
        "LayerNorm",
        {"normalized_shape": [5, 6], "weight_attr": False, "bias_attr": False},
        (4, 5, 6),
    ),
    ("GroupNorm", {"num_groups": 2, "num_channels": 6, "epsilon": 0.1}, (4, 6, 3, 5)),
    ("GroupNorm", {"num_groups": 2, "num_channels": 6, "data_format": "NHWC"}, (4, 3, 5, 6)),
    ("InstanceNorm1D", {"num_features": 6}, (4, 6, 9)),
    ("InstanceNorm2D", {"num_features": 6, "epsilon": 0.1}, (4, 6, 3, 5)),
    ("InstanceNorm3D", {"num_features": 6}, (4, 6, 2, 3, 5)),
    ("BatchNorm1D", {"num_features": 6, "momentum": 0.5}, (9, 6)),
    ("BatchNorm1D", {"num_features": 6, "data_format": "NLC"}, (4, 5, 6)),
    ("BatchNorm2D", {"num_features": 6, "use_global_stats": True}, (4, 6, 3, 5)),
    ("BatchNorm3D", {"num_features": 6, "epsilon": 0.1}, (4, 6, 2, 3, 5)),
]


def randomise_norms(model):
    """Weights of 1 and biases of 0 would hide faults."""
    random = np.random.default_rng(1)
    for layer in model.sublayers(include_self=True):
        if "Norm" in type(layer).__name__:
            for tensor in layer.state_dict().values():
                tensor.set_value(
                    random.uniform(0.5, 1.5, tensor.shape).astype(tensor.numpy().dtype)
                )
    return model


def step(model, shape, place, seed=0):
    """Return the output, every gradient and the state after one pass, by name."""
    random = np.random.default_rng(seed)
    x = to_tensor(random.normal(0.5, 1, shape), "float32", place, gradient=True)
    model.clear_gradients()
    with warnings.catch_warnings(), biased_running_variance():
        warnings.filterwarnings("ignore", "When training, we now always track")
        y = model(x)
    y.backward(to_tensor(random.normal(0, 1, y.shape), "float32", place))
    trained = {name: p.grad for name, p in model.named_parameters() if not p.stop_gradient}
    found = {
        "y": y,
        "dx": x.grad,
        **model.state_dict(),
        **{f"d {n}": g for n, g in trained.items()},
    }
    return {name: to_numpy(tensor) for name, tensor in found.items()}


class ConvertTest(OperatorTest):
    def assert_same_step(self, ours, theirs, tolerance):
        self.assertEqual(list(ours), list(theirs))
        for name, expected in theirs.items():
            # Some gradients, such as that of a bias before a norm, are only rounding.
            allowed = tolerance * max(np.linalg.norm(expected), 1)
            self.assertLessEqual(np.linalg.norm(ours[name] - expected), allowed, name)

    def check_model(self, make, shape, tolerance):
        for place in self.each_place():
            with default_place("cpu"):
                paddle.seed(0)
                original = randomise_norms(make())
                converted = nn.convert(copy.deepcopy(original))
            converted.to(place)
            for mode in ("train", "eval"):
                getattr(original, mode)(), getattr(converted, mode)()
                with default_place("cpu"):
                    expected = step(original, shape, "cpu")
                self.assert_same_step(step(converted, shape, place), expected, tolerance)
        return original, converted

    def check_checkpoints(self, make, original, converted):
        with tempfile.TemporaryDirectory() as folder:
            for source, target in ((original, nn.convert(make())), (converted, make())):
                paddle.save(source.state_dict(), f"{folder}/model.pdparams")
                missing, unexpected = target.set_state_dict(paddle.load(f"{folder}/model.pdparams"))
                self.assertEqual((missing, unexpected), ([], []))
                for name, tensor in source.state_dict().items():
                    self.assert_same_bits(target.state_dict()[name], tensor)

    def test_each_layer(self):
        for name, arguments, shape in LAYERS:
            with self.subTest(name, **arguments):
                make = functools.partial(getattr(stock, name), **arguments)
                _, converted = self.check_model(make, shape, 1e-5)
                self.assertIs(type(converted), getattr(nn, name))

    def test_resnet18(self):
        def make():
            return paddle.vision.models.resnet18(num_classes=10)

        original, converted = self.check_model(make, (4, 3, 48, 48), 1e-3)
        self.assertEqual(sum(type(layer) is nn.BatchNorm2D for layer in converted.sublayers()), 20)
        with default_place("cpu"):
            self.check_checkpoints(make, original, converted)

    def test_transformer_encoder(self):
        def make():
            layer = stock.TransformerEncoderLayer(32, 4, 64, dropout=0.0, normalize_before=True)
            return stock.TransformerEncoder(layer, 2, stock.LayerNorm(32))

        original, converted = self.check_model(make, (3, 7, 32), 1e-4)
        self.assertEqual(sum(type(layer) is nn.LayerNorm for layer in converted.sublayers()), 5)
        self.check_checkpoints(make, original, converted)

    def test_layers_keep_their_identity(self):
        shared = stock.LayerNorm(4)
        model = stock.Sequential(shared, stock.BatchNorm1D(4), shared)
        model.eval()
        calls, before = [], model.parameters()
        shared.register_forward_post_hook(lambda *_: calls.append(1))
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            self.assertIs(nn.convert(nn.convert(model)), model)
        model(paddle.ones([2, 4]))
        self.assertEqual(len(calls), 2)
        self.assertEqual(list(map(id, model.parameters())), list(map(id, before)))
        self.assertFalse(model[1].training)

    def test_each_norm_that_is_left_gets_a_warning(self):
        class Shifted(stock.LayerNorm):
            def forward(self, x):
                return super().forward(x) + 1

        traced = paddle.jit.to_static(stock.LayerNorm(4))
        left = [stock.SyncBatchNorm(4), stock.BatchNorm(4), Shifted(4), traced]
        types = list(map(type, left))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            nn.convert(stock.Sequential(*left))
        self.assertEqual(list(map(type, left)), types)
        self.assertIn("changed nothing", str(caught.pop().message))
        self.assertEqual(len(caught), len(left))
        for index, (warning, kind) in enumerate(zip(caught, types)):
            self.assertIn(f"left {index} ({kind.__name__})", str(warning.message))

    def test_only_layers_are_converted(self):
        with self.assert_refuses(TypeError, "convert: model", "list"):
            nn.convert([stock.LayerNorm(4)])
