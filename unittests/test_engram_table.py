"""Engram's table when it is large: sparse gradients, host memory, and a pool of caches."""

import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import paddle
from paddle.distributed.fleet.utils import recompute
from paddle.nn.utils import clip_grad_norm_

from paddle_ops import nn
from paddle_ops._check.compare import Tolerance
from paddle_ops._check.tensors import to_numpy
from paddle_ops._extension.versions import PADDLE_MAJOR
from paddle_ops.functional import engram_lookup
from paddle_ops.nn import _host_table, _table_rows

from .modes import skipping_missing_kernels
from .support import OperatorTest, captured_graph, default_place, needs_gpu

LAYER = Tolerance(between_steps=8)


def small_layer(like=None, **options):
    paddle.seed(0)
    layer = nn.Engram(16, 32, 50, num_heads=2, **options)
    layer.conv_w.set_value(paddle.randn(layer.conv_w.shape))
    if like is not None:
        layer.set_state_dict(like.state_dict())
    return layer


def inputs(seed=0, shape=(2, 7)):
    random = np.random.default_rng(seed)
    hidden = paddle.to_tensor(random.normal(size=(*shape, 16)), "float32", stop_gradient=False)
    return hidden, paddle.to_tensor(random.integers(0, 3, shape))  # so that rows repeat


class Sparse(OperatorTest):
    def assert_trains_like_dense(self, step, **options):
        for _ in self.each_place():
            dense = small_layer()
            before, layers = dense.table.numpy(), (dense, small_layer(dense, sparse=True))
            for layer in layers:
                optimizer = paddle.optimizer.SGD(0.1, layer.parameters(), **options)
                for seed in range(2):
                    step(layer, optimizer, seed)
                    optimizer.clear_grad()
            self.assertFalse(np.array_equal(dense.table.numpy(), before))
            for expected, actual in zip(*(layer.parameters() for layer in layers)):
                self.assert_close(actual, expected.numpy(), LAYER)

    def test_several_backward_calls_a_clip_and_recompute(self):
        def step(layer, optimizer, seed):
            layer(*inputs(seed)).square().mean().backward()
            recompute(layer, *inputs(seed + 5), preserve_rng_state=False).square().mean().backward()
            optimizer.step()

        self.assert_trains_like_dense(step)
        self.assert_trains_like_dense(step, grad_clip=paddle.nn.ClipGradByGlobalNorm(0.1))

    def test_the_clips_of_paddle_nn_utils(self):
        clips = [
            lambda parameters: paddle.nn.utils.clip_grad_norm_(parameters, 0.01),
            lambda parameters: paddle.nn.utils.clip_grad_value_(parameters, 1e-3),
        ]
        if PADDLE_MAJOR >= 3:  # imported before any table was made
            clips.append(lambda parameters: clip_grad_norm_(parameters, 0.01))
        for clip in clips:

            def step(layer, optimizer, seed, clip=clip):
                layer(*inputs(seed)).square().mean().backward()
                clip(layer.parameters())
                optimizer.step()

            with skipping_missing_kernels():
                self.assert_trains_like_dense(step)

    def test_other_parameters_keep_their_gradients(self):
        with default_place("cpu"):
            weight = small_layer(sparse=True).key.weight
            weight.sum().backward()
            weight.grad_ = 2 * weight.grad_
        self.assertEqual(set(weight.grad.numpy().ravel()), {2})

    def test_a_batch_of_no_tokens_changes_no_row(self):
        for _ in self.each_place():
            layer = small_layer(sparse=True)
            before, y = layer.table.numpy(), layer(*inputs(shape=(2, 0)))
            y.backward(y.detach())
            paddle.optimizer.SGD(1.0, [layer.table]).step()
            np.testing.assert_array_equal(layer.table.numpy(), before)

    def test_grad_scaler_unscales_it_and_skips_an_overflow(self):
        def step(layer, optimizer, seed):
            # Paddle would turn it off on the CPU.
            with mock.patch("paddle.amp.grad_scaler._dygraph_tracer"):
                scaler = paddle.amp.GradScaler(
                    init_loss_scaling=256, use_dynamic_loss_scaling=False
                )
            loss = layer(*inputs(seed)).square().mean()
            scaler.scale(loss * (np.inf if seed else 1)).backward()
            scaler.step(optimizer)

        with skipping_missing_kernels():
            self.assert_trains_like_dense(step)

    def test_gradients_add_up_in_the_rows_that_were_used(self):
        for _ in self.each_place():
            layer = small_layer(sparse=True)
            before = layer.table.numpy()
            for _ in range(2):
                layer._storage.look_up(layer, paddle.to_tensor([[[7, 1, 7]]])).sum().backward()
            self.assertEqual(set(layer.table.grad.rows()), {1, 7})
            paddle.optimizer.SGD(1.0, [layer.table]).step()
            before[[7, 1]] -= [[4], [2]]
            self.assert_close(layer.table, before)

    def test_lazy_adam_under_auto_cast_moves_only_those_rows(self):
        for _ in self.each_place():
            layer = small_layer(sparse=True)
            before = layer.table.numpy()
            with paddle.amp.auto_cast(dtype="bfloat16"):
                y = layer(*inputs())
            y.astype("float32").square().mean().backward()
            used = set(layer.table.grad.rows())
            paddle.optimizer.Adam(0.1, parameters=layer.parameters(), lazy_mode=True).step()
            self.assertEqual(set(np.flatnonzero((layer.table.numpy() != before).any(1))), used)

    def test_what_cannot_apply_it_refuses_before_any_update(self):
        layer = small_layer(sparse=True)
        layer(*inputs()).sum().backward()
        before, clip = layer.key.weight.numpy(), paddle.nn.ClipGradByValue(1.0)
        for optimizer, word in (
            (paddle.optimizer.AdamW(parameters=layer.parameters()), "AdamW"),
            (paddle.optimizer.SGD(1.0, layer.parameters(), grad_clip=clip), "ClipGradByValue"),
        ):
            with self.assert_refuses(ValueError, word, "sparse"):
                optimizer.step()
        np.testing.assert_array_equal(layer.key.weight.numpy(), before)


class OnTheHost(OperatorTest):
    def setUp(self):
        few_rows_at_once = mock.patch.object(_table_rows, "_ELEMENTS_AT_ONCE", 400)
        few_rows_at_once.start()
        self.addCleanup(few_rows_at_once.stop)

    def test_a_trained_table_is_loaded_in_place(self):
        for _ in self.each_place():
            layer = small_layer()
            address, values = (
                layer.table.data_ptr(),
                np.random.default_rng(0).normal(size=layer.table.shape),
            )
            layer.load_table(values)
            self.assertEqual(layer.table.data_ptr(), address)
            np.testing.assert_array_equal(layer.table.numpy(), values.astype(np.float32))

    def test_a_moved_table_gives_the_same_results(self):
        for place in self.each_place():
            layer = small_layer()
            expected = layer(*inputs())
            layer.table_to_host()
            self.assertFalse(layer.table.place.is_gpu_place())
            self.assertTrue(place == "cpu" or layer.table.place.is_cuda_pinned_place())
            self.assert_same_bits(layer(*inputs()), expected)
            layer.table_to_host(quantize=True)
            error = np.linalg.norm(to_numpy(layer(*inputs()) - expected))
            self.assertTrue(0 < error < 0.08 * np.linalg.norm(to_numpy(expected)))

    def test_checkpoints_load_straight_into_host_memory(self):
        for kind in self.on_each_place(["float", "fp8"]):
            trained = small_layer()
            served = small_layer(host_table=kind)
            address = served.table.data_ptr()
            with tempfile.TemporaryDirectory() as folder:
                paddle.save(trained.state_dict(), path := str(Path(folder, "layer")))
                served.set_state_dict(paddle.load(path, return_numpy=True))
                trained.save_table(Path(folder, "table.npy"))
                again = small_layer(served, host_table=kind)
                again.load_table(Path(folder, "table.npy"))
            self.assertEqual(served.table.data_ptr(), address)
            trained.table_to_host(quantize=kind == "fp8")
            for layer in (served, again, small_layer(served, host_table=kind)):
                self.assert_same_bits(layer(*inputs()), trained(*inputs()))

    def test_any_tokens_may_follow_a_prefetch(self):
        for prefetched in self.on_each_place([(0,), (1,), (1, (3, 2))]):
            layer = small_layer()
            expected = layer(*inputs())
            layer.table_to_host()
            layer.prefetch(inputs(*prefetched)[1])
            self.assert_same_bits(layer(*inputs()), expected)

    def test_scales_that_change_after_a_prefetch_are_used(self):
        for _ in self.each_place():
            layer, (hidden, tokens) = small_layer(), inputs()
            layer.table_to_host(quantize=True)
            layer.prefetch(tokens)
            layer.table_scales.set_value(2 * layer.table_scales.numpy())
            np.testing.assert_array_equal(*(to_numpy(layer(hidden, tokens)) for _ in range(2)))

    def test_too_little_memory_leaves_the_layer_as_it_was(self):
        layer = small_layer()
        table = layer.table
        scarce = mock.patch.object(_host_table, "_available_bytes", return_value=100)
        with scarce, self.assert_refuses(MemoryError, "host memory", "available"):
            layer.table_to_host()
        self.assertIs(layer.table, table)
        with self.assert_refuses(MemoryError, "GiB"):
            nn.Engram(16, 2**16, 2**28, num_heads=1, host_table="float")

    @needs_gpu
    def test_a_table_past_two_billion_elements(self):
        table = paddle.zeros([2**24 + 9, 128], "float16")
        table[-1:] = 3.0
        found = engram_lookup(table, paddle.to_tensor([[2**24 + 8], [8]]))
        self.assertEqual(found.numpy().mean(1).tolist(), [3, 0])


class Qwen4Exp(OperatorTest):
    def test_its_weights_give_its_output(self):
        """The file has `Qwen4ExpTextPLELayer` of transformers 5.27.1, with random weights."""
        stored = dict(np.load(Path(__file__).with_name("stored") / "qwen4_exp.npz"))
        for kind in self.on_each_place([None, "float"]):
            layer = nn.engram_from_qwen4_exp(stored, eos_token_id=2, host_table=kind)
            hidden = paddle.to_tensor(stored["hidden_states"].reshape(2, 14, 2, 8))
            y = layer(hidden, paddle.to_tensor(stored["input_ids"]))
            self.assert_close(y, stored["output"].reshape(y.shape))


class Pool(OperatorTest):
    @paddle.no_grad()
    def test_requests_join_and_leave(self):
        for _ in self.each_place():
            layer, (hidden, ids) = small_layer(), inputs()
            whole, pool = to_numpy(layer(hidden, ids)), layer.new_pool(3)

            def run(rows, tokens, slots, layer=layer, pool=pool, hidden=hidden, ids=ids):
                given = hidden[rows, tokens], ids[rows, tokens]
                return layer(*given, cache=pool, slots=paddle.to_tensor(slots))

            run(slice(0, 1), slice(7), [0])
            pool.reset(paddle.to_tensor([0]))
            self.assert_close(run(slice(1, 2), slice(5), [0]), whole[1:, :5], LAYER)
            self.assert_close(run(slice(0, 1), slice(5), [2]), whole[:1, :5], LAYER)
            for t in (5, 6):
                self.assert_close(
                    run(slice(2), slice(t, t + 1), [2, 0]), whole[:, t : t + 1], LAYER
                )
            self.assertFalse(pool.conv_state[1].numpy().any())

    @needs_gpu
    @paddle.no_grad()
    def test_a_step_from_a_host_table_replays_in_a_graph(self):
        layer, step, slots = small_layer(), inputs(shape=(2, 1)), paddle.to_tensor([2, 0])
        layer.table_to_host()
        eager, replayed = layer.new_pool(3), layer.new_pool(3)
        expected = [layer(*step, cache=eager, slots=slots) for _ in range(5)][-1]
        with captured_graph() as graph:
            y = layer(*step, cache=replayed, slots=slots)
        for _ in range(5):
            graph.replay()
        self.assert_same_bits(y, expected)
        graph.reset()
