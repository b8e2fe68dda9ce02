"""The promises that every operator makes, tried on every family's cases."""

import itertools

import numpy as np
import paddle

import paddle_ops.functional as F
from paddle_ops._check.cases import cases_of
from paddle_ops._check.compare import Draw, Sample, materialise
from paddle_ops._check.tensors import EPSILON, dtypes_on, to_numpy, to_tensor
from paddle_ops._extension.cache import FAMILIES

from .support import (
    LAYOUTS,
    OperatorTest,
    captured_graph,
    needs_gpu,
    poison_free_memory,
    portable_gpu_path,
)


def draw(case, dtype="bfloat16"):
    return case.arguments(Draw(dtype if dtype in case.dtypes else case.dtypes[0]))


def other_data(drawn):
    """Return the same call with each float tensor's values in reverse."""
    return {
        name: Sample(
            value.values.ravel()[::-1].reshape(value.values.shape), value.dtype, value.gradient
        )
        if isinstance(value, Sample) and value.dtype in EPSILON
        else value
        for name, value in drawn.items()
    }


def run(case, given):
    """Return the results and the gradients, under incoming gradients that repeat the results."""
    results = getattr(F, case.function)(**given)
    results = [r for r in results if r is not None] if isinstance(results, tuple) else [results]
    carrying = [result for result in results if not result.stop_gradient]
    if not carrying:
        return results
    leaves = [t for t in given.values() if isinstance(t, paddle.Tensor) and not t.stop_gradient]
    return results + paddle.grad(carrying, leaves, [result.detach() for result in carrying])


def overwrite(given, sources):
    """Copy on the current stream, without waiting."""
    with paddle.no_grad():
        for name, source in sources.items():
            if isinstance(source, paddle.Tensor):
                address = given[name].data_ptr()
                given[name].copy_(source.detach(), False)
                assert given[name].data_ptr() == address


class EveryCase:
    """The base of tests that each family gets a class of, so that they can be run apart."""

    family: str

    def each_case(self):
        for case in cases_of(self.family):
            yield case, f"{case.function} {case.label}"

    def assert_same(self, outcome, expected, title):
        for number, pair in enumerate(zip(outcome, expected)):
            first, second = (t if isinstance(t, np.ndarray) else to_numpy(t) for t in pair)
            np.testing.assert_array_equal(first, second, f"{title}: result or gradient {number}")


class Poisoned(EveryCase):
    def assert_all_match(self, place, layouts):
        dtypes = itertools.cycle(dtypes_on(place))
        for (case, title), layout in itertools.product(self.each_case(), layouts):
            with self.subTest(title, place=place, layout=layout):
                drawn = draw(case, next(dtypes))
                poison_free_memory(place, 1)
                self.assert_matches_reference(case.function, drawn, place, case.tolerance, layout)

    def test_every_layout_on_the_cpu(self):
        self.assert_all_match("cpu", LAYOUTS)

    @needs_gpu
    def test_every_layout_on_the_gpu(self):
        self.assert_all_match("gpu", LAYOUTS)

    @needs_gpu
    def test_the_paths_of_other_cards(self):
        with portable_gpu_path():
            self.assert_all_match("gpu", ["contiguous", "odd slice"])


@needs_gpu
class OnTheGpu(EveryCase):
    def setUp(self):
        self.addCleanup(paddle.set_device, paddle.get_device())
        paddle.set_device("gpu")

    def test_wild_indices_and_sizes_do_no_harm(self):
        """A stray access would fault, or be caught under compute-sanitizer."""
        random = np.random.default_rng(0)
        for case, title in self.each_case():
            drawn = draw(case)
            expected = run(case, materialise(drawn, "gpu"))
            for name, sample in drawn.items():
                if not isinstance(sample, Sample) or sample.dtype not in ("int32", "int64"):
                    continue
                limits = np.iinfo(sample.dtype)
                wild = [limits.min, -7, -1, 0, 1, 1000, 2**31 - 1, limits.max]
                for _ in range(4):
                    values = random.choice(np.array(wild, sample.dtype), sample.values.shape)
                    run(case, materialise({**drawn, name: Sample(values, sample.dtype)}, "gpu"))
            self.assert_same(run(case, materialise(drawn, "gpu")), expected, title)

    def test_a_side_stream(self):
        ballast = to_tensor(np.ones(4096), "float32", "gpu").as_strided([1 << 16, 4096], [0, 1])
        for case, title in self.each_case():
            drawn = draw(case)
            expected = run(case, materialise(other_data(drawn), "gpu"))
            given, sources = materialise(drawn, "gpu"), materialise(other_data(drawn), "gpu")
            paddle.device.synchronize()
            with paddle.device.stream_guard(paddle.device.Stream()):
                for _ in range(10):  # so that work on any other stream would come too early
                    F.rms_norm(ballast)
                overwrite(given, sources)
                outcome = run(case, given)
            paddle.device.synchronize()
            self.assert_same(outcome, expected, title)

    def test_a_graph_replayed_on_new_data(self):
        for case, title in self.each_case():
            drawn = draw(case)
            expected = run(case, materialise(other_data(drawn), "gpu"))
            given = materialise(drawn, "gpu")
            with captured_graph() as graph:
                outcome = run(case, given)
            overwrite(given, materialise(other_data(drawn), "gpu"))
            graph.replay()
            self.assert_same(outcome, expected, title)
            del outcome
            graph.reset()

    def test_repeated_a_hundred_times_the_bits_are_the_same(self):
        for case, title in self.each_case():
            given, sources = (materialise(draw(case), "gpu") for _ in range(2))
            expected = [to_numpy(tensor) for tensor in run(case, given)]
            for _ in range(100):
                overwrite(given, sources)
                outcome = map(to_numpy, run(case, given))
                self.assertTrue(
                    all(a.tobytes() == b.tobytes() for a, b in zip(outcome, expected)), title
                )

    def test_repeated_ten_thousand_times_memory_does_not_grow(self):
        for case in {case.function: case for case in cases_of(self.family)}.values():
            given = materialise(draw(case), "gpu")
            run(case, given)
            before = paddle.device.cuda.memory_allocated()
            for _ in range(10_000):
                getattr(F, case.function)(**given)
            for _ in range(500):
                run(case, given)
            self.assertLessEqual(paddle.device.cuda.memory_allocated(), before, case.function)


for family, tests in itertools.product(FAMILIES, (Poisoned, OnTheGpu)):
    name = f"{tests.__name__}_{family}"
    globals()[name] = type(name, (tests, OperatorTest), {"family": family})
