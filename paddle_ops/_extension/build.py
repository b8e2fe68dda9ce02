"""Compiles a family into one shared library.

The sources that are free of Paddle are compiled here, in parallel. `paddle.utils.cpp_extension`
then compiles the binding against the installed Paddle and links everything.
"""

from __future__ import annotations

import json
import os
import shlex
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from . import cache
from .toolchain import BuildError, Toolchain, cuda_archs, find_cuda_home
from .versions import PADDLE_MAJOR

BINDING_MODULE = "paddle_ops_binding"
_MOST_LINES_SHOWN = 60
_cores = threading.Semaphore(len(os.sched_getaffinity(0)))


def lacks_nvcc(library: Path, archs: Sequence[str]) -> bool:
    """Tell whether a library has GPU kernels, and is neither built nor buildable."""
    return bool(archs) and not library.exists() and find_cuda_home() is None


def library_for(family: str) -> Path:
    """Return the family's library, building it if the cache lacks it."""
    if family not in cache.FAMILIES:
        raise ValueError(f"family must be one of {', '.join(cache.FAMILIES)}, but is {family!r}")
    archs = cuda_archs()
    target = cache.library_path(family, archs)
    if lacks_nvcc(target, archs):
        # CPU tensors still work; the library refuses the first GPU tensor.
        archs = ()
        target = cache.library_path(family, archs)
    return cache.make_once(target, lambda scratch: _build(family, archs, scratch))


def build(families: Sequence[str]) -> list[Path]:
    """Build several families side by side."""
    with ThreadPoolExecutor(len(cache.FAMILIES)) as pool:
        return list(pool.map(library_for, families))


def _build(family: str, archs: Sequence[str], scratch: Path) -> Path:
    tools = Toolchain(archs, cache.SOURCES)
    started = time.monotonic()
    targets = " and ".join(["the CPU", *(f"sm_{arch}" for arch in archs)])
    _say(f"building {family} for {targets}, once; it is kept in {cache.cache_folder()}")
    common = cache.make_once(
        cache.cache_folder() / cache.entry_name(cache.COMMON, archs),
        lambda common_scratch: _compile_folder(cache.COMMON, tools, common_scratch),
    )
    own = _compile_folder(family, tools, scratch)
    library = _link(family, tools, [*sorted(own.iterdir()), *sorted(common.iterdir())], scratch)
    _say(f"built {family} in {time.monotonic() - started:.0f} s")
    return library


def _compile_folder(folder: str, tools: Toolchain, scratch: Path) -> Path:
    suffixes = (".cu", ".cc") if tools.cuda_home else (".cc",)
    sources = [
        source
        for suffix in suffixes
        for source in sorted((cache.SOURCES / folder).rglob(f"*{suffix}"))
        if source.parent.name != "binding"
    ]
    objects = scratch / "objects"
    objects.mkdir()

    def compile_one(number: int) -> None:
        source = sources[number]
        command = tools.compile_command(source, objects / f"{source.name}.o")
        _run(f"{folder} [{number + 1}/{len(sources)}] compiling {source.name}", command, scratch)

    with ThreadPoolExecutor(len(sources)) as pool:
        list(pool.map(compile_one, range(len(sources))))
    return objects


def _link(family: str, tools: Toolchain, objects: Sequence[Path], scratch: Path) -> Path:
    options = {
        "sources": [str(cache.SOURCES / "common/binding/binding.cc")],
        "extra_objects": [str(path) for path in objects],
        **tools.extension_options(PADDLE_MAJOR),
    }
    script = Path(__file__).with_name("paddle_setup.py").read_text()
    compiler = shlex.join(tools.cxx)
    environment = {**os.environ, "CC": compiler, "CXX": compiler, "CUDA_VISIBLE_DEVICES": ""}
    environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
    if tools.cuda_home:
        environment["CUDA_HOME"] = str(tools.cuda_home)
    command = [sys.executable, "-c", script, BINDING_MODULE, json.dumps(options)]
    _run(f"{family} compiling the binding to Paddle", command, scratch, environment)
    return next(scratch.rglob(f"{BINDING_MODULE}*.so"))


def _run(
    step: str, command: Sequence[str], folder: Path, environment: dict[str, str] | None = None
) -> None:
    with _cores:
        _say(f"  {step}")
        done = subprocess.run(
            command,
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            check=False,
        )
    if done.returncode != 0:
        lines = done.stdout.splitlines()
        first_error = next((i for i, line in enumerate(lines) if "error" in line.lower()), 0)
        shown = [line[:400] for line in lines[max(first_error - 5, 0) :][:_MOST_LINES_SHOWN]]
        raise BuildError(
            f"paddle_ops failed at '{step}', with status {done.returncode}:\n\n"
            + "\n".join(shown)
            + "\n\nIt needs g++ 9 or later, and for the GPU a CUDA toolkit from 11.8 to 13 that "
            "knows the card. `python -m paddle_ops info` shows what was found."
        )


def _say(message: str) -> None:
    sys.stderr.write(f"paddle_ops: {message}\n")
    sys.stderr.flush()
