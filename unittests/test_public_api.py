"""Pins what users' programs and checkpoints rely on.

After a deliberate change: python -m unittests.test_public_api > unittests/public_api.txt
"""

import inspect
import unittest
from pathlib import Path

import paddle

import paddle_ops
from paddle_ops import compat, functional, nn, reference

from .subjects import LAYERS


def signature(function):
    """Names, kinds and defaults. Annotations may change freely."""
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


def describe_class(name, kind):
    stock = getattr(paddle.nn, kind.__name__, None)
    if issubclass(kind, Exception):
        yield f"{name} is a {kind.__base__.__name__}"
    elif stock and kind.__init__ is stock.__init__:
        yield f"{name} takes the arguments of paddle.nn.{kind.__name__}"
    elif stock and "__init__" not in vars(kind):
        yield f"{name} takes the arguments of paddle.nn.{kind.__name__}, and activation"
    elif issubclass(kind, tuple):
        yield f"{name}({', '.join(kind._fields)})"
    else:
        yield name + signature(kind.__init__)
    for key, member in sorted(vars(kind).items()):
        if inspect.isfunction(member) and key[0] != "_" and key != "extra_repr":
            yield f"{name}.{key}{signature(member)}"


def describe():
    for module in (paddle_ops, functional, compat, nn):
        for key in sorted(module.__all__):
            name, member = f"{module.__name__}.{key}", getattr(module, key)
            if inspect.isclass(member):
                yield from describe_class(name, member)
            else:
                yield name + (signature(member) if callable(member) else "")
    for subject in LAYERS:
        state = subject.make().state_dict()
        yield f"{subject.name} saves " + ", ".join(
            f"{k} {list(state[k].shape)}" for k in sorted(state)
        )


class PublicApi(unittest.TestCase):
    maxDiff = None

    def test_signatures_and_checkpoints_are_as_pinned(self):
        pinned = Path(__file__).with_name("public_api.txt").read_text()
        self.assertEqual("".join(f"{line}\n" for line in describe()), pinned)

    def test_references_have_the_same_signatures(self):
        self.assertEqual(reference.__all__, functional.__all__)
        for name in functional.__all__:
            self.assertEqual(
                signature(getattr(reference, name)), signature(getattr(functional, name)), name
            )


if __name__ == "__main__":
    print(*describe(), sep="\n")
