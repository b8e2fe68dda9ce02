"""Runs Paddle's extension build, in a process of its own: it patches setuptools and may exit.

Arguments: the module's name, and CppExtension's keywords as JSON. It leaves a copy of each
object file in the current folder.
"""

from __future__ import annotations

import json
import os
import shutil
import sys
from pathlib import Path
from typing import Any

from paddle.utils import cpp_extension


def make_extension(options: dict[str, list[str]]) -> Any:
    """Return the setuptools extension, with Paddle's own headers and libraries added."""
    # It is meant for other extensions. Paddle 3.3 fails on it, even with no CUDA source to compile.
    os.environ.pop("PADDLE_CUDA_ARCH_LIST", None)
    return cpp_extension.CppExtension(**options)


class _KeepingObjects(cpp_extension.BuildExtension):
    def build_extensions(self) -> None:
        super().build_extensions()
        for path in Path("build").rglob("*.o"):  # which Paddle 3.3 goes on to delete
            shutil.copy(path, ".")


if __name__ == "__main__":
    cpp_extension.setup(
        name=sys.argv[1],
        ext_modules=make_extension(json.loads(sys.argv[2])),
        cmdclass={"build_ext": _KeepingObjects.with_options(no_python_abi_suffix=True)},
        script_args=["build"],
    )
