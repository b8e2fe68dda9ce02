"""Converted PaddleFormers models compute what the stock ones do."""

import collections
import contextlib
import functools
import itertools
import sys
import tempfile
import unittest
from pathlib import Path
from unittest import mock

import numpy as np
import paddle
from paddle.distributed.fleet.utils import recompute

from benchmarks.small_models import MODELS, VOCABULARY, small_model
from paddle_ops import compat, functional, nn
from unittests.support import run_python

ROUTED = {"moe_route", "moe_experts"}
OPERATORS = dict.fromkeys(["qwen3_moe", "deepseek_v3", "glm4_moe"], ROUTED)
OPERATORS["qwen3_next"] = ROUTED | {"causal_conv1d_fn", "chunk_gated_delta_rule", "gated_rms_norm"}
TOKENS = np.random.default_rng(0).integers(3, VOCABULARY, (2, 12))


@contextlib.contextmanager
def counted_calls():
    """Yield how often each of our functions has been called."""
    calls = collections.Counter()

    def counting(module, name):
        function = getattr(module, name)

        def call(*arguments, **options):
            calls[name] += 1
            return function(*arguments, **options)

        return mock.patch.object(module, name, call)

    with contextlib.ExitStack() as patches:
        patches.enter_context(counting(compat, "swiglu"))
        for name in functional.__all__:
            patches.enter_context(counting(functional, name))
        yield calls


def training_step(model):
    model.clear_gradients(set_to_zero=False)
    tokens = paddle.to_tensor(TOKENS)
    output = model(input_ids=tokens, labels=tokens, return_dict=True)
    output.loss.backward()
    found = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {
        name: t.numpy()
        for name, t in {**found, "logits": output.logits, "loss": output.loss}.items()
    }


def with_random_norms(model):
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.set_value(parameter + 0.2 * paddle.randn(parameter.shape))
    return model


def rounding_noise(model, expected):
    """Return how far each result moves if every parameter is rounded another way."""
    kept = [parameter.numpy() for parameter in model.parameters()]
    random = np.random.default_rng(0)
    for parameter, values in zip(model.parameters(), kept):
        towards = random.choice(np.float32([-np.inf, np.inf]), values.shape)
        parameter.set_value(np.nextafter(values, towards))
    moved = training_step(model)
    for parameter, values in zip(model.parameters(), kept):
        parameter.set_value(values)
    return {
        name: np.abs(moved[name] - values).max() + np.spacing(np.abs(values).max())
        for name, values in expected.items()
    }


def result_and_gradient(function, inputs):
    inputs[0].clear_gradient(set_to_zero=False)
    y = function(*inputs)
    y.backward(paddle.linspace(-1, 2, y.size).reshape(y.shape).astype(y.dtype))
    return y, inputs[0].grad.clone()


def first(model, kind):
    return next(layer for layer in model.sublayers() if type(layer).__name__ == kind)


class Comparison(unittest.TestCase):
    def setUp(self):
        paddle.set_device("cpu")

    def assert_near(self, actual, expected, name="", share=2e-5):
        self.assertEqual(actual.shape, expected.shape)
        self.assertLessEqual(np.abs(actual - expected).max(), share * np.abs(expected).max(), name)

    def assert_same_step(self, actual, expected):
        self.assert_same_keys(actual, expected)
        for name in expected:
            self.assert_near(actual[name], expected[name], name)

    def assert_same_keys(self, actual, expected):
        """An expert that got no token has a gradient of zero, where the stock one may have none."""
        self.assertLessEqual(expected.keys(), actual.keys())
        for name in actual.keys() - expected.keys():
            self.assertTrue(".experts." in name and not actual[name].any(), name)


class Models(Comparison):
    def test_training(self):
        for name in MODELS:
            with self.subTest(name):
                model = with_random_norms(small_model(name))
                expected, state = training_step(model), model.state_dict()
                noise = rounding_noise(model, expected)
                with counted_calls() as calls:
                    actual = training_step(nn.convert(model))
                self.assert_same_keys(actual, expected)
                for key, values in expected.items():
                    self.assertLessEqual(np.abs(actual[key] - values).max(), 8 * noise[key], key)
                norms = sum("RMSNorm" in type(layer).__name__ for layer in model.sublayers())
                self.assertEqual(calls["rms_norm"] + calls["gated_rms_norm"], norms)
                self.assertLessEqual(OPERATORS.get(name, set()), set(calls))
                self.assertGreaterEqual(
                    calls["silu_and_mul"] + calls["swiglu"] + calls["moe_experts"], 2
                )
                self.assertEqual(
                    {key: id(t) for key, t in model.state_dict().items()},
                    {key: id(t) for key, t in state.items()},
                )

                with counted_calls() as calls:
                    training_step(nn.revert(model))
                self.assertFalse(calls)

    def test_generation(self):
        for name in sorted(MODELS.keys() - {"deepseek_v3"}):  # whose stock class cannot
            with self.subTest(name):
                model = small_model(name)
                model.eval()
                options = {"max_new_tokens": 6, "decode_strategy": "greedy_search"}
                expected = model.generate(paddle.to_tensor(TOKENS), **options)[0].tolist()
                with counted_calls() as calls:
                    actual = (
                        nn.convert(model).generate(paddle.to_tensor(TOKENS), **options)[0].tolist()
                    )
                self.assertEqual(actual, expected)
                self.assertTrue(calls)

    def test_the_default_norm_which_has_no_cpu_kernel(self):
        expected = training_step(small_model("llama"))
        self.assert_same_step(
            training_step(nn.convert(small_model("llama", fuse_rms_norm=True))), expected
        )

    def test_hooks_on_projections_and_a_later_one_on_the_activation_run(self):
        steps = []
        for prepare in (lambda model: model, nn.convert):
            model = prepare(small_model("llama"))
            for hooked in (first(model, "MLP").down_proj, first(model, "Silu")):
                hooked.register_forward_post_hook(lambda layer, inputs, y: 3 * y)
            steps.append(training_step(model))
        self.assert_same_step(*steps)


class Experts(Comparison):
    def test_stacked_experts_joined_projections_and_the_auxiliary_loss(self):
        for name, settings in itertools.product(
            OPERATORS,
            ({"fd_fallback": True}, {"fuse_attention_ffn": True}, {"output_router_logits": True}),
        ):
            with self.subTest(name, **settings):
                model = small_model(name, **settings)
                expected = training_step(model)
                with counted_calls() as calls:
                    self.assert_same_step(training_step(nn.convert(model)), expected)
                self.assertTrue(calls["moe_experts"])

    def test_an_earlier_optimizer_and_checkpoints_go_on_working(self):
        steps = []
        for prepare in (lambda model: model, nn.convert):
            model = small_model("qwen3_moe")
            optimizer = paddle.optimizer.Momentum(0.1, parameters=model.parameters())
            prepare(model)
            for _ in range(2):
                training_step(model)
                optimizer.step()
            steps.append(training_step(model))
        self.assert_same_step(*steps)

        stock, experts = small_model("qwen3_moe"), first(model, "Qwen3MoeSparseMoeBlock").experts
        addresses = [parameter.data_ptr() for parameter in experts.parameters()]
        training_step(model)
        self.assertEqual([parameter.data_ptr() for parameter in experts.parameters()], addresses)
        with tempfile.TemporaryDirectory() as folder:
            paddle.save(model.state_dict(), f"{folder}/trained")
            model.set_state_dict(stock.state_dict())
            self.assert_same_step(training_step(model), training_step(stock))
            stock.set_state_dict(paddle.load(f"{folder}/trained"))
        self.assert_same_step(training_step(stock), steps[0])

    def test_a_retained_graph_and_the_gradient_of_one_expert(self):
        outcomes = []
        for prepare in (lambda model: model, nn.convert):
            model, tokens = prepare(small_model("qwen3_moe")), paddle.to_tensor(TOKENS)
            weight = first(model, "Qwen3MoeSparseMoeBlock").experts[1].down_proj.weight
            loss = model(input_ids=tokens, labels=tokens, return_dict=True).loss
            (alone,) = paddle.grad(loss, [weight], retain_graph=True)
            for _ in range(2):
                loss.backward(retain_graph=True)
            outcomes.append({"alone": alone.numpy(), "twice": weight.grad.numpy()})
        self.assert_same_step(*outcomes)

    def test_experts_that_share_a_weight_are_left(self):
        model = small_model("qwen3_moe")
        experts = first(model, "Qwen3MoeSparseMoeBlock").experts
        experts[0].down_proj.weight = experts[3].down_proj.weight
        expected = training_step(model)
        with self.assertWarnsRegex(UserWarning, "cannot be put side by side"):
            self.assert_same_step(training_step(nn.convert(model)), expected)

    def test_a_hook_on_an_expert_runs_whenever_it_came(self):
        def hooked(model):
            projection = first(model, "Qwen3MoeSparseMoeBlock").experts[1].down_proj
            projection.register_forward_post_hook(lambda layer, inputs, y: 3 * y)
            return model

        expected = training_step(hooked(small_model("qwen3_moe")))
        with self.assertWarnsRegex(UserWarning, "an expert's projection has an adapter, a hook"):
            before = nn.convert(hooked(small_model("qwen3_moe")))
        for model in (before, hooked(nn.convert(small_model("qwen3_moe")))):
            self.assert_same_step(training_step(model), expected)

    def test_experts_with_lora_are_left(self):
        from paddleformers.peft.lora.lora_layers import LoRALinear

        model = small_model("qwen3_moe")
        expert = first(model, "Qwen3MoeSparseMoeBlock").experts[0]
        expert.down_proj = LoRALinear(32, 64, r=4, bias_attr=False)
        expected = training_step(model)
        with self.assertWarnsRegex(UserWarning, "layers.0.mlp.*adapter"):
            nn.convert(model)
        self.assert_same_step(training_step(model), expected)

    def test_recomputed_layers(self):
        names = sorted(OPERATORS.keys() - {"qwen3_next"})  # whose stock class never recomputes
        for name, reentrant in itertools.product(names, (False, True)):
            with self.subTest(name, reentrant=reentrant):
                model = small_model(name, use_cache=False)
                expected = training_step(nn.convert(model))
                model.config.recompute_granularity = "full"
                model.config.recompute_method, model.config.recompute_num_layers = "uniform", 1
                model.config.recompute_use_reentrant = reentrant
                with counted_calls() as calls:
                    self.assert_same_step(training_step(model), expected)
                self.assertEqual(calls["moe_experts"], 4 if "qwen" in name else 2)

    def test_the_example(self):
        done = run_python(str(Path(__file__).parents[2] / "examples/convert_model.py"))
        self.assertEqual(done.returncode, 0, done.stderr[-3000:])
        self.assertRegex(done.stdout, r"(?s)Stock: a step.*Converted: a step.*It continues")


class DeltaNet(Comparison):
    def test_it_is_our_layer_with_the_same_checkpoint(self):
        stock = first(with_random_norms(small_model("qwen3_next")), "Qwen3NextGatedDeltaNet")
        ours, x = nn.GatedDeltaNet(64, 2, 4, 8, 8), paddle.randn([2, 70, 64])
        self.assertEqual(ours.set_state_dict(stock.state_dict()), ([], []))
        self.assert_near(ours(x).numpy(), stock(x).numpy())

    def test_decoding_with_the_stock_cache(self):
        model, x = small_model("qwen3_next"), paddle.randn([2, 6, 64])
        layer = first(model, "Qwen3NextGatedDeltaNet")
        expected = layer(x).numpy()
        cache = sys.modules[type(layer).__module__].Qwen3NextDynamicCache(model.config)
        nn.convert(layer)
        steps = [layer(x[:, :2], cache, paddle.arange(2))]
        steps += [layer(x[:, t : t + 1], cache, paddle.to_tensor([t])) for t in range(2, 6)]
        self.assert_near(paddle.concat(steps, 1).numpy(), expected)


class Layers(Comparison):
    def test_each_mix_of_dtypes_gives_the_stock_dtype(self):
        model = with_random_norms(small_model("qwen3_next"))
        layers = [first(model, kind) for kind in ("Qwen3NextRMSNorm", "Qwen3NextRMSNormGated")]
        layers.append(first(with_random_norms(small_model("llama")), "RMSNorm"))
        dtypes = ("float32", "bfloat16", "float64")
        for layer, weight_dtype, dtype in itertools.product(layers, dtypes[:2], dtypes):
            with self.subTest(type(layer).__name__, weight=weight_dtype, x=dtype):
                nn.revert(layer).to(dtype=weight_dtype)
                count = 2 if "Gated" in type(layer).__name__ else 1
                inputs = [
                    paddle.randn([5, *layer.weight.shape]).astype(dtype) for _ in range(count)
                ]
                expected, actual = layer(*inputs), nn.convert(layer)(*inputs)
                self.assertEqual(actual.dtype, expected.dtype)
                share = 2**-6 if "bfloat16" in (dtype, weight_dtype) else 2e-5
                self.assert_near(
                    *(y.astype("float32").numpy() for y in (actual, expected)), share=share
                )

    def test_each_form_of_the_mlp(self):
        model = small_model("llama")
        x = paddle.randn([5, 64])
        for joined, fuse_swiglu, dtype in itertools.product(
            (False, True), (False, True), ("float32", "float64")
        ):
            model.config.fuse_swiglu = fuse_swiglu
            layer = type(first(model, "MLP"))(model.config, fuse_up_gate=joined).to(dtype=dtype)
            expected = layer(x.astype(dtype)).numpy()
            with counted_calls() as calls:
                self.assert_near(nn.convert(layer)(x.astype(dtype)).numpy(), expected)
            self.assertEqual(bool(calls), dtype == "float32")
            graph = paddle.jit.to_static(layer, full_graph=True)
            self.assert_near(graph(x.astype(dtype)).numpy(), expected)

    def test_in_graphs_under_auto_cast_and_recomputed(self):
        def cast(layer):
            return paddle.amp.auto_cast(dtype="bfloat16")(layer.__call__)

        modes = {
            "SOT": lambda layer: paddle.jit.to_static(layer, full_graph=False),
            "full graph": lambda layer: paddle.jit.to_static(layer, full_graph=True),
            "recompute": lambda layer: functools.partial(recompute, layer),
            "auto_cast": cast,
        }
        kinds = {
            "RMSNorm": "llama",
            "MLP": "llama",
            "Qwen3NextRMSNorm": "qwen3_next",
            "Qwen3NextRMSNormGated": "qwen3_next",
        }
        for (mode, wrap), (kind, name) in itertools.product(modes.items(), kinds.items()):
            with self.subTest(kind, mode=mode):
                layer = first(with_random_norms(small_model(name)), kind)
                inputs = [
                    paddle.randn([5, 8 if "Gated" in kind else 64])
                    for _ in range(1 + ("Gated" in kind))
                ]
                inputs[0].stop_gradient = False
                stock = cast(layer) if mode == "auto_cast" else layer
                expected = result_and_gradient(stock, inputs)
                actual = result_and_gradient(wrap(nn.convert(layer)), inputs)
                for pair in zip(actual, expected):
                    self.assertEqual(pair[0].dtype, pair[1].dtype)
                    share = 2**-6 if mode == "auto_cast" else 2e-5
                    self.assert_near(*(t.astype("float32").numpy() for t in pair), share=share)

    def test_whole_blocks_are_exported_with_any_batch_and_length(self):
        x = paddle.randn([2, 5, 64])
        for name, kind in (
            ("qwen3_next", "Qwen3NextGatedDeltaNet"),
            ("deepseek_v3", "DeepseekV3MoE"),
            ("glm4_moe", "Glm4MoeMoE"),
        ):
            with self.subTest(kind), tempfile.TemporaryDirectory() as folder:
                layer = first(small_model(name, fd_fallback=True), kind)
                expected, spec = layer(x).numpy(), paddle.static.InputSpec([None, None, 64])
                with counted_calls() as calls:
                    paddle.jit.save(nn.convert(layer), f"{folder}/layer", input_spec=[spec])
                self.assertTrue(calls["gated_rms_norm"] or calls["moe_experts"])
                self.assert_near(paddle.jit.load(f"{folder}/layer")(x).numpy(), expected)

    def test_another_activation_is_left(self):
        with self.assertWarnsRegex(UserWarning, r"\(MLP\).*not SiLU; so too 1 more"):
            model = nn.convert(small_model("llama", hidden_act="gelu"))
        with counted_calls() as calls:
            training_step(model)
        self.assertEqual(set(calls), {"rms_norm"})

    def test_a_class_with_other_code_is_left(self):
        for method in ("forward", "_norm"):
            layer = first(small_model("qwen3_next"), "Qwen3NextRMSNorm")
            stock = type(layer)
            changed = mock.patch.object(stock, method, lambda self, x: 2 * x)
            with changed, self.assertWarnsRegex(UserWarning, f"its {method} is not the code"):
                nn.convert(layer)
            self.assertIs(type(layer), stock)
