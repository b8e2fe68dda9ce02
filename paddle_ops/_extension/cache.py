"""Where built libraries live, how they are named, and how one process at a time makes them."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import os
import re
import shutil
import sysconfig
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import paddle

from . import toolchain
from .versions import TESTED_WITH_GRAD_NODE

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel has the sources inside the package; a checkout has them beside it.
SOURCES = (
    _PACKAGE / "custom_ops"
    if (_PACKAGE / "custom_ops").is_dir()
    else _PACKAGE.parent / "custom_ops"
)
COMMON = "common"
FAMILIES = tuple(sorted(op.parent.name for op in SOURCES.glob("*/op.cc")))
_INCLUDE = re.compile(rb'^[ \t]*#[ \t]*include[ \t]*["<]([^">\n]+)', re.MULTILINE)
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def cache_folder() -> Path:
    """Return the folder that holds the built libraries."""
    if setting := os.environ.get("PADDLE_OPS_CACHE"):
        return Path(setting).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "paddle_ops"


def _sources_of(folder: str) -> dict[str, bytes]:
    """Read the common files, the folder's, and those of each folder that any of them includes."""
    roots, contents = [COMMON, folder], {}
    for root in roots:
        for path in (SOURCES / root).rglob("*"):
            if path.suffix not in (".h", ".cc", ".cuh", ".cu"):
                continue
            text = contents[os.path.relpath(path, SOURCES)] = path.read_bytes()
            included = {os.fsdecode(name).split("/")[0] for name in _INCLUDE.findall(text)}
            roots += sorted(name for name in included - set(roots) if (SOURCES / name).is_dir())
    return contents


def folders_of(family: str) -> list[str]:
    """Return the folders whose kernels a family's library holds, its own among them."""
    return sorted({name.split("/")[0] for name in _sources_of(family)})


def entry_name(folder: str, archs: Sequence[str], compilers: Sequence[str] = ()) -> str:
    """Name a build by all that goes into it. No absolute path does, so a cache can be moved."""
    settings = (
        archs,
        compilers,
        toolchain.extra_cxx_flags(),
        paddle.__version__,
        paddle.version.commit,
        TESTED_WITH_GRAD_NODE,
        paddle.is_compiled_with_cuda(),
        sysconfig.get_config_var("SOABI"),
    )
    digest = hashlib.sha256(repr(settings).encode())
    digest.update(Path(toolchain.__file__).read_bytes())  # the flags
    for name, content in sorted(_sources_of(folder).items()):
        digest.update(os.fsencode(name) + b"\0" + content)
    return f"{folder}-{'_'.join(archs) or 'cpu'}-{digest.hexdigest()[:16]}"


def library_path(family: str, archs: Sequence[str]) -> Path:
    """Return where a family's library is, or would be once built."""
    return cache_folder() / f"{entry_name(family, archs)}.so"


def _checksum(entry: Path, content: bytes) -> bytes:
    return hashlib.sha256(os.fsencode(entry.name) + content).digest()


def is_intact(entry: Path) -> bool:
    """Tell whether the entry is there, with the bytes that `make_once` left under this name."""
    try:
        content = entry.read_bytes()
    except OSError:
        return False
    return content[-_CHECKSUM_BYTES:] == _checksum(entry, content[:-_CHECKSUM_BYTES])


def make_once(target: Path, make: Callable[[Path], Path]) -> Path:
    """Have `make` produce the target in a scratch folder, unless it is in the cache and intact.

    The result appears by one rename, so a build that is killed leaves nothing to load. Its checksum
    is appended, where dlopen and zipfile ignore it, so that a copy of the one file stays valid.
    """
    if is_intact(target):
        return target
    with contextlib.ExitStack() as stack:
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            fcntl.flock(stack.enter_context(target.with_suffix(".lock").open("w")), fcntl.LOCK_EX)
            if is_intact(target):
                return target
            prefix = f"{target.stem}.building-"
            for abandoned in target.parent.glob(f"{prefix}*"):
                shutil.rmtree(abandoned, ignore_errors=True)
            scratch = tempfile.TemporaryDirectory(prefix=prefix, dir=target.parent)
        except OSError as error:
            cause = f"{target.name} is damaged, and " if os.path.exists(target) else ""
            raise toolchain.BuildError(
                f"{cause}paddle_ops cannot write to its cache: {error}. "
                "Set PADDLE_OPS_CACHE to move it."
            ) from None
        made = make(Path(stack.enter_context(scratch)))
        checksum = _checksum(target, made.read_bytes())
        with made.open("ab") as file:
            file.write(checksum)
        made.replace(target)
    return target
