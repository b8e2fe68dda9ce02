"""The kernel that ends a parameter's gradient on the GPU, in each of its block shapes."""

import itertools

import numpy as np
import paddle

import paddle_ops.functional as F
from paddle_ops._check.tensors import to_tensor

from .support import OperatorTest, needs_gpu


@needs_gpu
class ExactSums(OperatorTest):
    def test_every_part_counts_once(self):
        # Instance norm leaves a part for each sample. Small whole numbers add up without rounding.
        random = np.random.default_rng(0)
        sizes = [(2, 131), (8, 5), (9, 33), (33, 33), (70, 9001), (129, 9), (1500, 3), (2051, 11)]
        for (samples, channels), dtype in itertools.product(
            sizes, ("bfloat16", "float16", "float32")
        ):
            with self.subTest(samples=samples, channels=channels, dtype=dtype):
                x = to_tensor(random.normal(size=(samples, channels, 2)), dtype, "gpu")
                weight, bias = (
                    to_tensor(np.ones(channels), dtype, "gpu", gradient=True) for _ in "wb"
                )
                dy = random.integers(-1, 2, x.shape)
                y = F.instance_norm(x, weight, bias, data_format="NCL")
                dbias = paddle.grad(y, [weight, bias], to_tensor(dy, dtype, "gpu"))[1]
                self.assertEqual(dbias.astype("float32").tolist(), dy.sum((0, 2)).tolist())
