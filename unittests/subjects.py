"""Every function and every layer as a Layer with tensor inputs, for tests that cover them all."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import paddle

from paddle_ops import compat, functional, nn
from paddle_ops._check.cases import cases_of
from paddle_ops._check.compare import Draw, Sample
from paddle_ops._check.tensors import EPSILON, to_numpy, to_tensor
from paddle_ops._extension.cache import FAMILIES
from paddle_ops._extension.versions import dtype_name

# The arguments whose first axis is the batch, where it has the size of the first argument's.
BATCHED = {"x", "y", "residual", "scale", "shift", "gate", "grad_out", "lhs", "rhs", "condition"}
BATCHED |= {"seq_idx", "initial_states", "conv_state", "cache_seqlens", "conv_state_indices"}
BATCHED |= {"h", "k", "v", "e", "dy", "alpha", "rrms_h", "rrms_k", "rrms_v", "initial_state"}
BATCHED |= {"input", "hidden", "token_ids", "history"}
BATCHED |= {"logits", "ids", "weights", "q", "g", "beta", "state", "state_indices", "lhs_scales"}


class Call(paddle.nn.Layer):
    """Calls a function or a layer by keyword, and returns a tuple of tensors."""

    def __init__(self, target, names, options):
        super().__init__()
        self.target, self.names, self.options = target, names, options

    def forward(self, tensors):
        inputs = {}
        for name, tensor in zip(self.names, tensors):  # SOT cannot trace dict(zip(...))
            inputs[name] = tensor
        results = self.target(**inputs, **self.options)
        if not isinstance(results, (tuple, list)):
            return (results,)
        return tuple(results[:-1] if results[-1] is None else results)


@dataclass(frozen=True)
class Subject:
    name: str
    make: Callable  # returns the function or the layer
    arguments: Callable  # of a Draw
    label: str = ""

    def __str__(self):
        return f"{self.name} {self.label}".strip()

    def build(self, dtype="float32", seed=0):
        """Return a Call, and its inputs by name."""
        drawn = self.arguments(Draw(dtype, seed))
        samples = {name: value for name, value in drawn.items() if isinstance(value, Sample)}
        options = {name: value for name, value in drawn.items() if name not in samples}
        call = Call(self.make(), list(samples), options)
        draw = Draw("bfloat16", 1)  # many layers start at zero, which would hide faults
        for parameter in call.parameters():
            values = draw.given(draw.random.uniform(0.25, 1, parameter.shape)).values
            parameter.set_value(values.astype(np.float32))
        return call, samples


def batched(samples):
    """Return the names of the inputs that grow with the batch."""
    size = len(next(iter(samples.values())).values)
    return {name for name in BATCHED & set(samples) if len(samples[name].values) == size}


def with_a_smaller_batch(samples):
    shorter = {
        n: Sample(samples[n].values[:-1], samples[n].dtype, samples[n].gradient)
        for n in batched(samples)
    }
    return {**samples, **shorter}


class Run:
    """One forward and one backward pass, which keeps all of its tensors alive."""

    def __init__(self, call, samples, place, layout=to_tensor):
        self.call, self.place, self.gradients = call, place, None
        self.inputs = {name: layout(s.values, s.dtype, place) for name, s in samples.items()}
        for name, sample in samples.items():
            self.inputs[name].stop_gradient = not sample.gradient
        for parameter in call.parameters():
            parameter.clear_gradient(False)

    def forward(self, through=None):
        results = (through or self.call)(list(self.inputs.values()))
        self.results = list(results) if isinstance(results, (tuple, list)) else [results]

    def make_gradients(self, results, change=None):
        """Make the incoming gradients for float results, given as `outcome` returns them."""
        self.gradients = {}
        for number, (name, (values, dtype)) in enumerate(results.items()):
            if name.startswith("result") and dtype in EPSILON:
                drawn = Draw("bfloat16", number).summand(values.shape).values
                drawn = change(drawn) if change else drawn
                self.gradients[number] = to_tensor(drawn, dtype, self.place)

    def backward(self):
        carrying = [n for n in self.gradients if not self.results[n].stop_gradient]
        if carrying:
            paddle.autograd.backward(
                [self.results[n] for n in carrying], [self.gradients[n] for n in carrying]
            )

    def outcome(self):
        """Return the results, the inputs, the parameters and the gradients, as (values, dtype)."""
        found = {f"result {number}": result for number, result in enumerate(self.results)}
        for name, tensor in [*self.inputs.items(), *self.call.named_parameters()]:
            found[f"{name} afterwards"] = tensor
            if tensor.grad is not None:
                found[f"gradient of {name}"] = tensor.grad
        return {name: (to_numpy(t), dtype_name(t.dtype)) for name, t in found.items()}


def outcome(call, samples, place, *, through=None, seed=None, layout=to_tensor):
    """Run forward and backward, and return all that came of it by name."""
    run = Run(call, samples, place, layout)
    run.forward(through)
    run.make_gradients(run.outcome(), seed)
    run.backward()
    return run.outcome()


def _function_subjects():
    """The first and the last case of each function, which are a plain and an elaborate one."""
    ends = {}
    for case in (case for family in FAMILIES for case in cases_of(family)):
        ends[case.function] = [*ends.get(case.function, [])[:1], case]
    return [
        Subject(name, functools.partial(getattr, functional, name), case.arguments, case.label)
        for name, cases in ends.items()
        for case in cases
    ]


def _compat(name, shapes, **options):
    def arguments(draw):
        return {**{key: draw.summand(shape) for key, shape in shapes.items()}, **options}

    return Subject(name, functools.partial(getattr, compat, name), arguments)


def _layer(name, arguments, shapes, integers=None, **options):
    def inputs(draw):
        drawn = {key: draw.normal(shape) for key, shape in shapes.items()}
        return {**drawn, **{key: draw.given(v, "int64") for key, v in (integers or {}).items()}}

    return Subject(name, functools.partial(getattr(nn, name), *arguments, **options), inputs)


_ROWS = {
    "x": (3, 2, 8),
    "norm_weight": [16],
    "norm_bias": [16],
    "bias": [16],
    "residual": (3, 2, 8),
}
OWN_FUNCTIONS = _function_subjects()
FUNCTIONS = [
    *OWN_FUNCTIONS,
    _compat("fused_rms_norm", _ROWS, epsilon=1e-6),
    _compat("fused_layer_norm", _ROWS, epsilon=1e-6, residual_alpha=2.0),
    _compat("fused_rms_norm_ext", {"x": (3, 2, 8), "scale": [8]}),
    _compat("swiglu", {"x": (3, 8), "y": (3, 8)}),
]
LAYERS = [
    _layer("LayerNorm", [[5, 8]], {"input": (3, 5, 8)}),
    _layer("RMSNorm", [8], {"x": (3, 5, 8)}),
    _layer("AdaLayerNorm", [8, 4], {"x": (3, 5, 8), "condition": (3, 4)}),
    _layer("AdaLayerNormZero", [8, 4], {"x": (3, 5, 8), "condition": (3, 4)}),
    _layer("GroupNorm", [2, 4], {"input": (3, 4, 5, 5)}),
    *[
        _layer(f"{kind}Norm{rank}D", [4], {"input": (3, 4, *[5] * rank)})
        for kind in ("Instance", "Batch")
        for rank in (1, 2, 3)
    ],
    _layer("CausalConv1D", [8, 4], {"x": (3, 8, 9)}, dilation=2, activation="silu"),
    _layer("GroupedLinear", [2, 8, 6], {"x": (9, 8)}, {"batch_sizes": [3, 5]}),
    _layer("GatedDeltaNet", [8, 1, 2, 4, 4], {"x": (3, 5, 8)}),
    _layer("MoE", [8, 16, 4, 2], {"x": (3, 5, 8)}, shared_size=8, choice_bias=True),
    _layer(
        "Engram",
        [8, 8, 11],
        {"hidden": (3, 5, 8)},
        {"token_ids": np.arange(15).reshape(3, 5)},
        num_heads=2,
    ),
]
SUBJECTS = FUNCTIONS + LAYERS
