"""Finds the compilers and the GPU architectures, and says how each source is compiled."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import subprocess
import sysconfig
from collections.abc import Sequence
from pathlib import Path

import paddle

OLDEST_ARCH = 80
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
    return command if shutil.which(command[0]) else None


def find_cuda_home() -> Path | None:
    """Return the toolkit's folder: CUDA_HOME if that is set, else where nvcc says that it lives."""
    if setting := os.environ.get("CUDA_HOME"):
        return Path(setting) if (Path(setting) / "bin/nvcc").exists() else None
    nvcc = shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")
    if not nvcc:
        return None
    # The nvcc on PATH may be a wrapper script, so its own path says nothing.
    steps = _output_of([nvcc, "--dryrun", "-E", "-x", "cu", os.devnull])
    here = re.search(r"_HERE_=(.+)", steps)
    return Path(here[1] if here else Path(nvcc).parent).resolve().parent


def version_of(command: Sequence[str]) -> str:
    """Return a compiler's version, such as "12.2.0"."""
    match = re.search(r"\d+\.\d+\.\d+", _output_of([*command, "--version"]))
    return match[0] if match else "unknown"


def _output_of(command: Sequence[str]) -> str:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    return done.stdout + done.stderr


class Toolchain:
    """The commands for one build. Making one checks that everything needed is installed."""

    def __init__(self, archs: Sequence[str], include: Path) -> None:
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
        self.include = include
        self.cuda_home = find_cuda_home() if archs else None
        self.defines = ["-DPADDLE_OPS_WITH_CUDA"] if archs else []
        self._archs = list(archs)
        self._cache = ["ccache"] if shutil.which("ccache") and len(cxx) == 1 else []
        if self.cuda_home:
            self._nvcc = str(self.cuda_home / "bin/nvcc")
            # sm_90a came with CUDA 12.0, and the clusters' st.async with 12.1.
            if version_of([self._nvcc]).startswith(("11.", "12.0.")):
                self._archs = [arch.rstrip("a") for arch in archs]
            if "90a" in self._archs:
                self.defines.append("-DPADDLE_OPS_WITH_SM90A")

    def compile_command(self, source: Path, output: Path) -> list[str]:
        """Return the command for one of the sources that are free of Paddle."""
        if source.suffix == ".cu":
            targets = [f"-gencode=arch=compute_{arch},code=sm_{arch}" for arch in self._archs]
            compiler = [self._nvcc, *NVCC_FLAGS, *targets]
        else:
            own_flags = GCC_FLAGS if self._is_gcc else ()
            compiler = [*self.cxx, *CXX_FLAGS, *own_flags, *extra_cxx_flags()]
        files = [f"-I{self.include}", "-c", str(source), "-o", str(output)]
        return [*self._cache, *compiler, *self.defines, *files]

    def extension_options(self, paddle_major: int) -> dict[str, list[str]]:
        """Return the keywords for Paddle's CppExtension, which builds the binding and links."""
        includes = [self.include]
        link = ["-pthread", "-Wl,--exclude-libs,ALL", *extra_cxx_flags()]
        library_dirs = []
        if self.cuda_home:
            includes += [self.cuda_home / "include", self.cuda_home / "include/cccl"]
            library_dirs = [self.cuda_home / "lib64", self.cuda_home / "lib"]
            # Static, so that the library loads whatever CUDA runtime Paddle came with.
            link += ["-lcudart_static", "-ldl", "-lrt"]
        flags = ["-std=c++17", "-O2", "-g0", "-fvisibility=hidden", *extra_cxx_flags()]
        return {
            "include_dirs": [str(folder) for folder in includes],
            "library_dirs": [str(folder) for folder in library_dirs],
            "extra_compile_args": [
                *flags,
                *self.defines,
                f"-DPADDLE_OPS_PADDLE_MAJOR={paddle_major}",
            ],
            "extra_link_args": link,
        }
