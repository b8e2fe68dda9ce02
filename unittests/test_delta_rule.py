"""The gated delta rule, against the token-by-token recurrence."""

import itertools

import numpy as np
import paddle
from hypothesis import given
from hypothesis import strategies as st

from paddle_ops import nn
from paddle_ops._check.cases.delta_rule import TOLERANCE, rule_arguments, update_arguments
from paddle_ops._check.compare import Draw, Tolerance, materialise
from paddle_ops._check.tensors import to_numpy, to_tensor
from paddle_ops.functional import chunk_gated_delta_rule, gated_delta_rule_update

from .support import PLACES, OperatorTest, captured_graph, needs_gpu, quick

RULE, TOKENS = "chunk_gated_delta_rule", ("q", "k", "v", "g", "beta")
LAYER = Tolerance(between_steps=8)


class Training(OperatorTest):
    @quick(12)
    @given(
        lengths=st.lists(st.sampled_from([0, 1, 9, 63, 64, 65]), min_size=1, max_size=3).filter(
            any
        ),
        widths=st.sampled_from([(128, 128), (1, 1), (20, 33), (256, 8)]),
        dtype=st.sampled_from(["bfloat16", "float16", "float32"]),
        states=st.booleans(),
    )
    def test_any_packing(self, lengths, widths, dtype, states):
        sizes = (1, sum(lengths), 1, 2, *widths)
        drawn = rule_arguments(sizes, Draw(dtype), lengths=lengths, states=states)
        for place in PLACES:
            self.assert_matches_reference(RULE, drawn, place, TOLERANCE)

    def test_no_tokens_leave_the_state(self):
        for place in PLACES:
            made = materialise(
                rule_arguments((2, 0, 1, 2, 128, 128), Draw("float16"), states=True), place
            )
            o, state = chunk_gated_delta_rule(**made)
            self.assertEqual(o.shape, [2, 0, 2, 128])
            self.assert_same_bits(state, made["initial_state"])

    def test_extreme_gates(self):
        for name, value in (("g", 0), ("g", -200), ("beta", 0), ("beta", 1)):
            draw = Draw("bfloat16")
            drawn = rule_arguments((1, 70, 1, 1, 128, 128), draw, states=True)
            drawn[name] = draw.given(np.full((1, 70, 1), value), drawn[name].dtype, gradient=True)
            for place in PLACES:
                with self.subTest(name, value=value, place=place):
                    self.assert_matches_reference(RULE, drawn, place, TOLERANCE)

    def test_the_gradient_of_a_strong_decay_is_exact_for_its_own_size(self):
        draw = Draw("float32")
        drawn = rule_arguments((1, 40, 1, 2, 8, 8), draw)
        drawn["g"] = draw.given(np.full((1, 40, 2), -15), gradient=True)
        for place in PLACES:
            self.assert_matches_reference(RULE, drawn, place, Tolerance(least_size=0))

    def test_values_by_hand(self):
        steps = np.arange(1, 131)
        for (place, dtype), width, (decay, expected) in itertools.product(
            list(self.each_place_and_dtype()),
            (1, 128),
            ((-1e3, 1), (-30, 1), (0, 2 - 2 * 0.5**steps)),
        ):
            unit = np.broadcast_to(np.eye(width)[0], (1, 130, 1, width))
            gates = np.ones((1, 130, 1))
            inputs = [
                to_tensor(x, dtype, place) for x in (unit, unit, 2 * unit, decay * gates, gates / 2)
            ]
            for tensor in inputs:
                tensor.stop_gradient = False
            o, _ = chunk_gated_delta_rule(*inputs, scale=1.0)
            o.backward(o.detach())
            np.testing.assert_allclose(
                to_numpy(o)[0, :, 0, 0], expected, 2**-7 if "16" in dtype else 1e-6
            )
            self.assertTrue(all(np.isfinite(to_numpy(x.grad)).all() for x in inputs))

    def test_nan_stays_in_its_sequence(self):
        own = np.r_[0:40, 75:140]
        for place, width, name in itertools.product(PLACES, (8, 128), TOKENS):
            outcomes = []
            for poisoned in (False, True):
                sizes = (1, 140, 1, 2, width, width)
                drawn = rule_arguments(sizes, Draw("bfloat16"), lengths=(40, 35, 65), states=True)
                if poisoned:
                    drawn[name].values[0, 40:75] = np.nan
                made = materialise(drawn, place)
                o, state = chunk_gated_delta_rule(**made)
                paddle.autograd.backward([o, state], [o.detach(), state.detach()])
                outcomes.append(
                    [to_numpy(x)[0, own] for x in (o, *(made[n].grad for n in TOKENS))]
                    + [to_numpy(x)[::2] for x in (state, made["initial_state"].grad)]
                )
            for clean, beside_nan in zip(*outcomes):
                np.testing.assert_array_equal(beside_nan, clean, f"{name} on {place}")

    def test_refusals(self):
        made = materialise(rule_arguments((2, 3, 2, 4, 8, 8), Draw("float32"), states=True), "cpu")
        wide = to_tensor(np.zeros((2, 3, 2, 257)), "float32", "cpu")
        for word, wrong, error in (
            ("k", {"k": made["k"][:, :2]}, ValueError),
            ("v", {"v": made["v"][:, :, :3]}, ValueError),
            ("beta", {"beta": made["beta"][:1]}, ValueError),
            ("initial_state", {"initial_state": made["initial_state"][:1]}, ValueError),
            ("cu_seqlens", {"cu_seqlens": to_tensor([0, 3], "int32", "cpu")}, ValueError),
            ("256", {"q": wide, "k": wide, "initial_state": None}, ValueError),
            ("v", {"v": made["v"].astype("float64")}, TypeError),
        ):
            with self.subTest(word), self.assert_refuses(error, RULE, word):
                chunk_gated_delta_rule(**made | wrong)


def window(made, tokens):
    return made | {name: made[name][:, tokens] for name in TOKENS}


class Serving(OperatorTest):
    def test_the_next_token_follows_the_drafts_that_were_kept(self):
        for place, kept in itertools.product(PLACES, range(4)):
            # A token that is certain, three drafts, and the next.
            drawn = update_arguments((1, 5, 1, 2, 16, 8), Draw("float32"), slots=[[0, 1, 2, 3]])
            drafted, plain = materialise(drawn, place), materialise(drawn, place)
            gated_delta_rule_update(**window(drafted, slice(4)))
            drafted["state_indices"] = to_tensor([kept], "int64", place)
            plain["state_indices"] = to_tensor([0], "int64", place)
            gated_delta_rule_update(**window(plain, slice(1 + kept)))
            self.assert_same_bits(
                *(gated_delta_rule_update(**window(made, slice(4, 5))) for made in (drafted, plain))
            )

    @needs_gpu
    def test_a_step_replays_in_a_graph(self):
        drawn = update_arguments((2, 1, 1, 2, 128, 128), Draw("bfloat16"), slots=[4, 1])
        eager, replayed = materialise(drawn, "gpu"), materialise(drawn, "gpu")
        expected = [gated_delta_rule_update(**eager) for _ in range(3)][-1]
        with captured_graph() as graph:
            o = gated_delta_rule_update(**replayed)
        for _ in range(3):
            graph.replay()
        self.assert_same_bits(o, expected)
        self.assert_same_bits(replayed["state"], eager["state"])
        graph.reset()


class Layer(OperatorTest):
    def each_layer(self):
        for _ in self.each_place():
            paddle.seed(0)
            yield nn.GatedDeltaNet(16, 2, 4, 8, 12), paddle.randn([2, 9, 16])

    def test_prefill_and_decoding_equal_the_whole_pass(self):
        for layer, x in self.each_layer():
            first, cache = layer(x[:, :2], return_cache=True)
            second, cache = layer(x[:, 2:5], cache=cache, return_cache=True)
            steps = [layer.step(x[:, 5:6], cache), layer.step(x[:, 6:], cache)]
            self.assert_close(paddle.concat([first, second, *steps], 1), to_numpy(layer(x)), LAYER)

    def test_packed_sequences_equal_separate_ones(self):
        for layer, x in self.each_layer():
            packed = layer(x.reshape([1, 18, 16]), paddle.to_tensor([0, 9, 9, 18], "int32"))
            self.assert_close(packed.reshape(x.shape), to_numpy(layer(x)), LAYER)

    def test_a_pool_of_slots(self):
        for layer, x in self.each_layer():
            pool, slots = layer.new_cache(4), paddle.to_tensor([3, 1], "int32")
            steps = [layer.step(x[:, t : t + 3], pool, slots) for t in (0, 3, 6)]
            self.assert_close(paddle.concat(steps, 1), to_numpy(layer(x)), LAYER)
            self.assertFalse(to_numpy(pool.state)[::2].any())

    def test_no_tokens_leave_the_cache(self):
        for layer, x in self.each_layer():
            cache = layer(x, return_cache=True)[1]
            y, after = layer(paddle.zeros([2, 0, 16]), cache=cache, return_cache=True)
            self.assertEqual([y.shape, layer.step(y, after).shape], [[2, 0, 16]] * 2)
            for actual, expected in zip(after, cache):
                np.testing.assert_array_equal(to_numpy(actual), to_numpy(expected))
            y, fresh = layer(paddle.zeros([0, 3, 16]), return_cache=True)
            self.assertEqual([y.shape, fresh.state.shape], [[0, 3, 16], [0, 4, 8, 12]])

    def test_a_refused_step_writes_nothing(self):
        for layer, x in self.each_layer():
            cache = layer.new_cache(2)
            for state in (layer.new_cache(3).state, cache.state.astype("float64")):
                with self.assert_refuses(ValueError, "cache.state must be float32 [2, 4, 8, 12]"):
                    layer.step(x, cache._replace(state=state))
            self.assertFalse(to_numpy(cache.conv_state).any())

    def test_refusals(self):
        with self.assert_refuses(ValueError, "num_value_heads"):
            nn.GatedDeltaNet(16, 3, 4)
        with self.assert_refuses(ValueError, "x must have shape [B, T, 16]"):
            nn.GatedDeltaNet(16, 1, 1, 4, 4)(paddle.zeros([2, 16]))
