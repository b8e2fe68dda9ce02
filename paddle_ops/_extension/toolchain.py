"""Finds the compilers and the GPU architectures, and says how each source is compiled."""

from __future__ import annotations

import os
import platform
import re
import shlex
import shutil
import subprocess
import sysconfig
from collections.abc import Sequence
from pathlib import Path

import paddle

from .versions import PADDLE_MAJOR, TESTED_WITH_GRAD_NODE

OLDEST_ARCH = 80
BINDING = "common/binding"
# What the sources and a compound CXX are called in the folder where the compilers run.
_SOURCES_LINK = "custom_ops"
_HOST_SCRIPT = "./host-c++"
CXX_FLAGS = (
    "-std=c++17",
    "-O3",
    "-fPIC",
    "-fopenmp-simd",
    "-fvisibility=hidden",  # every family's library has its own copy of common/
    "-fno-math-errno",
    "-fno-trapping-math",
)
# GCC's `flatten` misses the clones that this pass makes, which leaves them out of the AVX2 code.
GCC_FLAGS = ("-fno-ipa-sra",)
NVCC_FLAGS = (
    "-std=c++17",
    "-O3",
    "--expt-relaxed-constexpr",
    "-Xcompiler=-fPIC,-fvisibility=hidden",
    "-Xfatbin=-compress-all",
)


class BuildError(RuntimeError):
    """The operators could not be compiled. The message says why, and what to do."""


def extra_cxx_flags() -> list[str]:
    """Return the user's flags for the host compiler and the linker, such as a sanitizer's."""
    return shlex.split(os.environ.get("PADDLE_OPS_CXXFLAGS", ""))


def cards() -> list[tuple[str, int]]:
    """Return the name and the architecture, such as 90, of each card that Paddle sees."""
    if not paddle.is_compiled_with_cuda():
        return []
    found = map(paddle.device.cuda.get_device_properties, range(paddle.device.cuda.device_count()))
    return [(card.name, card.major * 10 + card.minor) for card in found]


def cuda_archs() -> tuple[str, ...]:
    """Return the architectures to compile for; none for a build with CPU kernels alone."""
    if not paddle.is_compiled_with_cuda():
        return ()
    setting = os.environ.get("PADDLE_OPS_CUDA_ARCHS", "")
    names = re.findall(r"[^;,\s]+", setting) or [str(arch) for _, arch in cards()]
    archs = set()
    for name in names:
        match = re.fullmatch(r"(?:sm_)?(\d{1,2})\.?(\d)(a?)", name)
        if not match:
            raise BuildError(f"PADDLE_OPS_CUDA_ARCHS must look like '80;90a', but is {setting!r}")
        number = match[1] + match[2]
        if int(number) < OLDEST_ARCH:
            raise BuildError(
                f"paddle_ops needs sm_{OLDEST_ARCH} or later, but was asked for sm_{number}. Hide "
                "older cards with CUDA_VISIBLE_DEVICES, or set PADDLE_OPS_CUDA_ARCHS."
            )
        archs.add("90a" if number == "90" else number + match[3])
    return tuple(sorted(archs))


def find_cxx() -> list[str] | None:
    """Return the host compiler's command."""
    command = shlex.split(os.environ.get("CXX", "")) or ["g++"]
    program = shutil.which(command[0])
    return [os.path.abspath(program), *command[1:]] if program else None


def find_cuda_home() -> Path | None:
    """Return the toolkit's folder: CUDA_HOME if that is set, else where nvcc says that it lives."""
    if setting := os.environ.get("CUDA_HOME"):
        home = Path(setting).absolute()
        if home.match("targets/*-linux"):  # by conda's link in there, nvcc finds no headers
            home = home.parents[1]
        return home if (home / "bin/nvcc").exists() else None
    nvcc = shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")
    if not nvcc:
        return None
    # The nvcc on PATH may be a wrapper script, so its own path says nothing.
    steps = _output_of([nvcc, "--dryrun", "-E", "-x", "cu", os.devnull])
    here = re.search(r"_HERE_=(.+)", steps)
    return Path(here[1] if here else Path(nvcc).parent).resolve().parent


def _runtime_folder(cuda_home: Path) -> Path:
    """Return the folder with CUDA's `include` and `lib`.

    The top of a conda environment has other packages' headers, and a libstdc++ of its own.
    """
    machine = platform.machine()
    names = ("sbsa", machine) if machine == "aarch64" else (machine,)
    targets = (cuda_home / "targets" / f"{name}-linux" for name in names)
    return next((path for path in targets if (path / "include/cuda_runtime.h").exists()), cuda_home)


def version_of(command: Sequence[str]) -> str:
    """Return a compiler's version, such as "12.2.0"."""
    match = re.search(r"\d+\.\d+\.\d+", _output_of([*command, "--version"]))
    return match[0] if match else "unknown"


def _output_of(command: Sequence[str]) -> str:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    return done.stdout + done.stderr


class Toolchain:
    """The commands for one build. Making one checks that everything needed is installed."""

    def __init__(self, archs: Sequence[str], sources: Path) -> None:
        cxx = find_cxx()
        if cxx is None:
            raise BuildError(
                f"paddle_ops needs a C++17 compiler, but {os.environ.get('CXX') or 'g++'} was not "
                "found. Install g++ 9 or later, or set CXX."
            )
        if not (Path(sysconfig.get_paths()["include"]) / "Python.h").exists():
            raise BuildError(
                f"paddle_ops needs Python.h, which is not in {sysconfig.get_paths()['include']}. "
                "Install Python's development package, such as python3-dev."
            )
        self.cxx = cxx
        self._is_gcc = "Free Software Foundation" in _output_of([*cxx, "--version"])
        self.versions = [version_of(cxx)]
        self._sources = sources
        self.cuda_home = find_cuda_home() if archs else None
        self.defines = ["-DPADDLE_OPS_WITH_CUDA"] if archs else []
        self.archs = list(archs)
        self._cache = ["ccache"] if shutil.which("ccache") and len(cxx) == 1 else []
        if self.cuda_home:
            self._nvcc = str(self.cuda_home / "bin/nvcc")
            cuda_version = version_of([self._nvcc])
            self.versions.append(cuda_version)
            # sm_90a came with CUDA 12.0, and the clusters' st.async with 12.1.
            if cuda_version.startswith(("11.", "12.0.")):
                self.archs = [arch.rstrip("a") for arch in archs]
            if "90a" in self.archs:
                self.defines.append("-DPADDLE_OPS_WITH_SM90A")

    def prepare(self, folder: Path) -> None:
        """Make an empty folder fit to run `compile_command` in.

        nvcc hands its arguments to a shell, so they hold only relative paths of our own choosing.
        """
        (folder / _SOURCES_LINK).symlink_to(self._sources)
        if self.cuda_home and _HOST_SCRIPT in self._host_compiler_flags():
            script = folder / _HOST_SCRIPT
            script.write_text(f'#!/bin/sh\nexec {shlex.join(self.cxx)} "$@"\n')
            script.chmod(0o700)

    def _host_compiler_flags(self) -> list[str]:
        """nvcc takes one program, so a CXX with arguments or odd characters goes by a script."""
        if not os.environ.get("CXX"):
            return []
        is_plain = shlex.join(self.cxx) == self.cxx[0]
        return ["-ccbin", self.cxx[0] if is_plain else _HOST_SCRIPT]

    def compile_command(self, source: Path, output: Path) -> list[str]:
        """Return the command for a source that is free of Paddle. `output` is a relative path."""
        if source.suffix == ".cu":
            targets = [f"-gencode=arch=compute_{arch},code=sm_{arch}" for arch in self.archs]
            compiler = [self._nvcc, *self._host_compiler_flags(), *NVCC_FLAGS, *targets]
        else:
            own_flags = GCC_FLAGS if self._is_gcc else ()
            compiler = [*self.cxx, *CXX_FLAGS, *own_flags, *extra_cxx_flags()]
        linked = _SOURCES_LINK / source.relative_to(self._sources)
        files = [f"-I{_SOURCES_LINK}", "-c", str(linked), "-o", str(output)]
        return [*self._cache, *compiler, *self.defines, *files]

    def extension_options(self) -> dict[str, list[str]]:
        """Return the keywords for Paddle's CppExtension, which builds the binding and links."""
        includes = [self._sources]
        link = ["-pthread", "-Wl,--exclude-libs,ALL", *extra_cxx_flags()]
        library_dirs = []
        if self.cuda_home:
            runtime = _runtime_folder(self.cuda_home)
            includes += [runtime / "include", runtime / "include/cccl"]
            library_dirs = [runtime / "lib64", runtime / "lib"]
            # Static, so that the library loads whatever CUDA runtime Paddle came with.
            link += ["-lcudart_static", "-ldl", "-lrt"]
        flags = ["-std=c++17", "-O2", "-g0", "-fvisibility=hidden", *extra_cxx_flags()]
        flags.append(f"-DPADDLE_OPS_PADDLE_MAJOR={PADDLE_MAJOR}")
        if TESTED_WITH_GRAD_NODE:
            flags.append("-DPADDLE_OPS_WITH_GRAD_NODE")
        return {
            "sources": [str(self._sources / BINDING / "binding.cc")],
            "include_dirs": [str(folder) for folder in includes],
            "library_dirs": [str(folder) for folder in library_dirs],
            "extra_compile_args": [*flags, *self.defines],
            "extra_link_args": link,
        }
