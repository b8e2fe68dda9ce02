"""Compiles a family into one shared library.

The sources that are free of Paddle are compiled here, in parallel. `paddle.utils.cpp_extension`
compiles the binding against the installed Paddle, once for all families, and links each library.
"""

from __future__ import annotations

import itertools
import json
import os
import shlex
import subprocess
import sys
import threading
import time
import zipfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from . import cache
from .toolchain import BINDING, BuildError, Toolchain, cuda_archs, find_cuda_home

BINDING_MODULE = "paddle_ops_binding"
_MOST_LINES_SHOWN = 60
_cores = threading.Semaphore(len(os.sched_getaffinity(0)))


def lacks_nvcc(library: Path, archs: Sequence[str]) -> bool:
    """Tell whether a library has GPU kernels, and is neither built nor buildable."""
    return bool(archs) and not cache.is_intact(library) and find_cuda_home() is None


def library_for(family: str) -> Path:
    """Return the family's library, building it if the cache lacks it or has it damaged."""
    if family not in cache.FAMILIES:
        raise ValueError(f"family must be one of {', '.join(cache.FAMILIES)}, but is {family!r}")
    return _library_for(family, cuda_archs())


def _library_for(family: str, archs: Sequence[str]) -> Path:
    target = cache.library_path(family, archs)
    if cache.is_intact(target):
        return target
    if os.path.exists(target):
        _say(f"{target} is damaged, and is not used")
    if lacks_nvcc(target, archs):
        # CPU tensors still work; the library refuses the first GPU tensor.
        return _library_for(family, ())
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
    # The family's own folder comes first, since another build may be at work on the others.
    folders = sorted(cache.folders_of(family), key=lambda folder: folder != family)
    with ThreadPoolExecutor(1) as beside:
        binding = beside.submit(_binding_object, tools)
        objects = [path for name in folders for path in _objects_of(name, archs, tools, scratch)]
    objects = [path for path in objects if path.name != "op.cc.o" or path.parent.name == family]
    library = _link(family, tools, [binding.result(), *objects], scratch)
    _say(f"built {family} in {time.monotonic() - started:.0f} s")
    return library


def _objects_of(folder: str, archs: Sequence[str], tools: Toolchain, scratch: Path) -> list[Path]:
    """Unpack a folder's objects, which are compiled once for all the families that use them."""

    def compile_archive(own_scratch: Path) -> Path:
        path = own_scratch / "objects.zip"
        with zipfile.ZipFile(path, "w", strict_timestamps=False) as archive:
            for member in _compile_folder(folder, tools, own_scratch):
                archive.write(own_scratch / member, member)
        return path

    # A finished library serves any machine, but objects link only with the same compilers' work.
    name = cache.entry_name(folder, archs, tools.versions)
    with zipfile.ZipFile(
        cache.make_once(cache.cache_folder() / f"{name}.zip", compile_archive)
    ) as archive:
        archive.extractall(scratch)
        return [scratch / member for member in archive.namelist()]


def object_for(source: Path, scratch: Path) -> Path:
    """Make room for a source's object file, and return its path within the scratch folder."""
    output = Path("objects", f"{source.relative_to(cache.SOURCES)}.o")
    (scratch / output.parent).mkdir(parents=True, exist_ok=True)
    return output


def _compile_folder(folder: str, tools: Toolchain, scratch: Path) -> list[Path]:
    suffixes = (".cu", ".cc") if tools.cuda_home else (".cc",)
    sources = [
        source
        for suffix in suffixes
        for source in sorted((cache.SOURCES / folder).rglob(f"*{suffix}"))
        if not source.is_relative_to(cache.SOURCES / BINDING)
    ]
    tools.prepare(scratch)

    def compile_one(number: int, source: Path) -> Path:
        output = object_for(source, scratch)
        name = source.relative_to(cache.SOURCES / folder)
        step = f"{folder} [{number}/{len(sources)}] compiling {name}"
        _run(step, tools.compile_command(source, output), scratch)
        return output

    with ThreadPoolExecutor(max(len(sources), 1)) as pool:
        return list(pool.map(compile_one, itertools.count(1), sources))


def _link(family: str, tools: Toolchain, objects: Sequence[Path], scratch: Path) -> Path:
    (scratch / "empty.cc").touch()  # an extension needs a source
    paths = [str(path) for path in objects]
    _run_setup(f"{family} linking", tools, scratch, sources=["empty.cc"], extra_objects=paths)
    return next(scratch.rglob(f"{BINDING_MODULE}*.so"))


def _binding_object(tools: Toolchain) -> Path:
    """Return the binding, which takes half a minute to compile and is the same in every family."""

    def compile_binding(scratch: Path) -> Path:
        _run_setup("compiling the binding to Paddle", tools, scratch)
        return scratch / "binding.o"

    name = cache.entry_name(cache.COMMON, tools.archs, tools.versions)
    return cache.make_once(cache.cache_folder() / f"binding-{name}.o", compile_binding)


def _run_setup(step: str, tools: Toolchain, scratch: Path, **keywords: list[str]) -> None:
    options = {**tools.extension_options(), **keywords}
    script = Path(__file__).with_name("paddle_setup.py").read_text()
    compiler = shlex.join(tools.cxx)
    environment = {**os.environ, "CC": compiler, "CXX": compiler, "CUDA_VISIBLE_DEVICES": ""}
    environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
    if tools.cuda_home:
        environment["CUDA_HOME"] = str(tools.cuda_home)
    command = [sys.executable, "-c", script, BINDING_MODULE, json.dumps(options)]
    _run(step, command, scratch, environment)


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
            + "\n\nIt needs g++ 9 or later, and for the GPU a CUDA toolkit that knows the card and "
            "accepts that g++ (set CXX to choose another). CUDA 12.1, 12.6 and 13.0 are known to "
            "compile it. `python -m paddle_ops info` shows what was found."
        )


def _say(message: str) -> None:
    sys.stderr.write(f"paddle_ops: {message}\n")
    sys.stderr.flush()
