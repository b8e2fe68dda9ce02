"""The cache, the build's errors, and the command line."""

import contextlib
import io
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path
from unittest import mock

import paddle
from hypothesis import given, settings
from hypothesis import strategies as st

import paddle_ops
from paddle_ops.__main__ import main
from paddle_ops._extension import build, cache, toolchain

PROJECT = Path(__file__).resolve().parents[1]
forking = multiprocessing.get_context("fork")


class InScratch(unittest.TestCase):
    def setUp(self):
        # Nothing on the way may read this as shell syntax.
        self.scratch = Path(tempfile.mkdtemp(prefix="a b;$(c)'"))
        self.addCleanup(shutil.rmtree, self.scratch)

    def use(self, patcher):
        self.addCleanup(patcher.stop)
        return patcher.start()

    def use_own_sources_and_cache(self):
        sources = self.scratch / "sources"
        shutil.copytree(cache.SOURCES, sources)
        self.use(mock.patch.object(cache, "SOURCES", sources))
        self.use(mock.patch.dict(os.environ, PADDLE_OPS_CACHE=str(self.scratch / "cache")))
        return sources

    def write(self, name, text="", mode=0o644):
        path = self.scratch / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        path.chmod(mode)
        return path

    def use_sources(self, files):
        for name, text in files.items():
            self.write(f"sources/{name}", text)
        self.use(mock.patch.object(cache, "SOURCES", self.scratch / "sources"))
        self.use(mock.patch.dict(os.environ, PADDLE_OPS_CACHE=str(self.scratch / "cache")))


class Keys(InScratch):
    def test_cover_contents_and_settings_but_no_path(self):
        original = cache.entry_name("row_norm", ())
        sources = self.use_own_sources_and_cache()
        self.assertEqual(cache.entry_name("row_norm", ()), original)

        names = [original, cache.entry_name("row_norm", ("80",))]
        with mock.patch.object(paddle, "__version__", "9.9.9"):
            names.append(cache.entry_name("row_norm", ()))
        with mock.patch.dict(os.environ, PADDLE_OPS_CXXFLAGS="-O1"):
            names.append(cache.entry_name("row_norm", ()))
        for files in ("row_norm/**/*.h", "common/cuda/**/*.cuh", "common/binding/*.h"):
            with min(sources.glob(files)).open("a") as file:
                file.write("\n")
            names.append(cache.entry_name("row_norm", ()))
        self.assertEqual(len(set(names)), len(names))

    def test_cover_the_folders_that_a_family_includes_and_no_more(self):
        files = {
            "own/op.cc": '#include <vector>\n#if 0\n#  include "other/cuda/a.cuh"\n#endif\n',
            "other/cuda/a.cuh": '#include "own/b.h"\n',
            "other/kernel.cc": "#include <third/table.h>\n",
            "third/table.h": "",
            "unrelated/op.cc": '#include "own/b.h"\n',
        }
        self.use_sources(files)
        covered = []
        for name, text in files.items():
            before = cache.entry_name("own", ())
            self.write(f"sources/{name}", text + "\n")
            if cache.entry_name("own", ()) != before:
                covered.append(name)
        self.assertEqual(covered, list(files)[:4])

    def test_architectures(self):
        self.use(mock.patch.object(paddle, "is_compiled_with_cuda", lambda: True))
        for setting, archs in [("80;90a", ("80", "90a")), ("9.0, sm_120", ("120", "90a"))]:
            with mock.patch.dict(os.environ, PADDLE_OPS_CUDA_ARCHS=setting):
                self.assertEqual(toolchain.cuda_archs(), archs)
        for setting, words in [("hopper", "must look like"), ("75", "sm_80 or later")]:
            patched = mock.patch.dict(os.environ, PADDLE_OPS_CUDA_ARCHS=setting)
            with patched, self.assertRaisesRegex(paddle_ops.BuildError, words):
                toolchain.cuda_archs()


class MakingOnce(InScratch):
    def make(self, scratch):
        with (self.scratch / "builds").open("a") as log:
            log.write("x")
        (scratch / "result").write_text("whole")
        return scratch / "result"

    def assert_eight_ranks_build_once(self, target):
        together = forking.Barrier(8)
        self.write("builds")

        def rank():
            together.wait()
            os._exit(not cache.make_once(target, self.make).read_bytes().startswith(b"whole"))

        ranks = [forking.Process(target=rank) for _ in range(8)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join(60)
        self.assertEqual([process.exitcode for process in ranks], [0] * 8)
        self.assertEqual((self.scratch / "builds").read_text(), "x")

    def test_eight_ranks_build_once_and_repair_once(self):
        target = self.scratch / "cache/library.so"
        self.assert_eight_ranks_build_once(target)
        os.truncate(target, 3)
        self.assert_eight_ranks_build_once(target)

    def test_any_damage_is_repaired(self):
        target = cache.make_once(self.scratch / "cache/library.so", self.make)
        whole = target.read_bytes()

        @settings(derandomize=True, database=None, deadline=None, max_examples=50)
        @given(st.integers(0, len(whole)), st.integers(0, len(whole)), st.binary(max_size=4))
        def check(start, stop, inserted):
            target.write_bytes(whole[:start] + inserted + whole[stop:])
            self.assertEqual(cache.is_intact(target), target.read_bytes() == whole)
            self.assertEqual(cache.make_once(target, self.make).read_bytes(), whole)

        check()

    def test_an_entry_under_another_name_is_not_taken(self):
        target = cache.make_once(self.scratch / "cache/library.so", self.make)
        self.assertFalse(cache.is_intact(target.rename(target.with_name("other.so"))))

    def test_a_read_only_cache_serves_what_is_intact_and_names_what_is_not(self):
        target = cache.make_once(self.scratch / "cache/library.so", self.make)
        # Permissions would not stop root.
        for write in ("pathlib.Path.mkdir", "tempfile.mkdtemp"):
            cache.make_once(target, self.make)
            with mock.patch(write, side_effect=OSError("Read-only file system")):
                self.assertEqual(cache.make_once(target, None), target)
                os.truncate(target, 3)
                words = "library.so is damaged.*Read-only.*PADDLE_OPS_CACHE"
                with self.assertRaisesRegex(paddle_ops.BuildError, words):
                    cache.make_once(target, self.make)

    def test_a_killed_build_leaves_nothing_to_load(self):
        target = self.scratch / "cache/library.so"

        def die_halfway(scratch):
            (scratch / "result").write_text("half")
            os.kill(os.getpid(), signal.SIGKILL)

        process = forking.Process(target=cache.make_once, args=(target, die_halfway))
        process.start()
        process.join(60)
        self.assertFalse(target.exists())
        self.assertEqual(cache.make_once(target, self.make).read_bytes()[:5], b"whole")
        self.assertEqual(list(target.parent.glob("*building*")), [])

    def test_a_cache_that_cannot_be_written(self):
        (self.scratch / "file").touch()
        with self.assertRaisesRegex(paddle_ops.BuildError, "PADDLE_OPS_CACHE"):
            cache.make_once(self.scratch / "file/library.so", self.make)


class Building(InScratch):
    def assert_fails(self, words):
        quiet = contextlib.redirect_stderr(io.StringIO())
        with quiet, self.assertRaisesRegex(paddle_ops.BuildError, words):
            build.library_for("row_norm")
        left = [path for path in self.scratch.glob("cache/*") if path.suffix != ".lock"]
        self.assertEqual(left, [])

    def test_without_a_compiler(self):
        self.use_own_sources_and_cache()
        self.use(mock.patch.dict(os.environ, CXX="no-such-compiler"))
        self.assert_fails("no-such-compiler was not found. Install")

    def test_without_python_headers(self):
        self.use_own_sources_and_cache()
        self.use(mock.patch("sysconfig.get_paths", lambda: {"include": str(self.scratch)}))
        self.assert_fails("Python.h.*python3-dev")

    def test_a_failed_compile_has_the_compilers_words(self):
        self.use_sources({"row_norm/broken.cc": "int f() { return undeclared_name; }\n"})
        self.assert_fails("(?s)compiling broken.cc.*undeclared_name.*paddle_ops info")

    def linked_objects(self, family):
        """Build the family short of the binding, and return its objects' names and contents."""
        linked = {}

        def link(family, tools, objects, scratch):
            linked.update({str(o.relative_to(scratch)): o.read_bytes() for o in objects[1:]})
            return objects[0]

        patches = mock.patch.multiple(build, _link=link, _binding_object=mock.DEFAULT)
        with patches, tempfile.TemporaryDirectory() as scratch:
            build._build(family, (), Path(scratch))
        return linked

    def test_sources_of_one_name_in_several_folders_are_all_linked(self):
        names = ["common/a.cc", "common/cpu/a.cc", "own/a.cc", "own/cpu/a.cc"]
        files = {name: f"int symbol_{i};" for i, name in enumerate(names)}
        self.use_sources({**files, "common/binding/binding.cc": "#error needs Paddle"})
        linked = self.linked_objects("own")
        self.assertEqual(len(linked), len(names))
        for i, name in enumerate(names):
            self.assertIn(f"symbol_{i}".encode(), linked[f"objects/{name}.o"])

    def test_a_family_links_the_kernels_of_one_that_it_includes_but_not_its_operators(self):
        files = {"other/args.h": "", "other/kernel.cc": "int a;", "other/op.cc": "int b;"}
        self.use_sources({**files, "own/op.cc": '#include "other/args.h"'})
        self.assertEqual(
            set(self.linked_objects("own")), {"objects/own/op.cc.o", "objects/other/kernel.cc.o"}
        )

    def test_objects_are_reused_unless_damaged_or_of_another_compiler(self):
        self.use_sources({"common/a.cc": "int a;", "own/op.cc": "int b;"})
        compiling = self.use(
            mock.patch.object(build, "_compile_folder", wraps=build._compile_folder)
        )
        linked = self.linked_objects("own")
        self.assertEqual((self.linked_objects("own"), compiling.call_count), (linked, 2))
        os.truncate(next(self.scratch.glob("cache/common-*.zip")), 100)
        self.assertEqual((self.linked_objects("own"), compiling.call_count), (linked, 3))
        with mock.patch.object(toolchain, "version_of", lambda command: "99.0.0"):
            self.assertEqual((self.linked_objects("own"), compiling.call_count), (linked, 5))

    def run_python(self, *arguments, **environment):
        environment = {
            **os.environ,
            "PYTHONPATH": os.pathsep.join([str(PROJECT), *sys.path]),
            **environment,
        }
        command = [sys.executable, *arguments]
        return subprocess.run(
            command, cwd=self.scratch, env=environment, capture_output=True, text=True
        )

    def test_a_moved_cache_needs_no_compiler_and_loads_quietly(self):
        for library in build.build(cache.FAMILIES):
            shutil.copy(library, self.scratch)
        script = (
            "import paddle_ops as p, paddle; p.load(); "
            "print(p.functional.rms_norm(paddle.to_tensor([2.]), None, 0).item())"
        )
        done = self.run_python(
            "-c", script, PADDLE_OPS_CACHE=str(self.scratch), CXX="none", CUDA_HOME="/none"
        )
        self.assertEqual(done.stdout.strip(), "1.0", done.stderr)
        self.assertNotIn("registered", done.stderr)

    def test_a_cold_build_in_an_awkward_folder_without_nvcc_and_its_repair(self):
        script = (
            "import paddle_ops.functional as F, paddle\n"
            "x = paddle.to_tensor([2.], place=paddle.CPUPlace())\n"
            "print(F.rms_norm(x, None, 0).item())\n"
            "if 'gpu' in paddle.get_device(): F.rms_norm(x.cuda())"
        )
        environment = {
            "PADDLE_OPS_CACHE": str(self.scratch / "cache"),
            "CUDA_HOME": "/none",
            "PADDLE_CUDA_ARCH_LIST": "8.0;9.0+PTX",
        }
        done = self.run_python("-c", script, **environment)
        self.assertEqual(done.stdout.strip(), "1.0", done.stderr)
        self.assertIn("building row_norm for the CPU, once", done.stderr)
        self.assertEqual("nvcc was not found" in done.stderr, bool(toolchain.cards()))

        (library,) = self.scratch.glob("cache/*.so")
        os.truncate(library, 100_000)
        done = self.run_python("-c", script, **environment)
        self.assertEqual(done.stdout.strip(), "1.0", done.stderr)
        self.assertIn(f"{library.name} is damaged", done.stderr)
        self.assertNotIn("compiling", done.stderr)  # the objects and the binding are reused
        self.assertTrue(cache.is_intact(library))


class CommandLine(InScratch):
    def run_command(self, *arguments):
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            return main(arguments), printed.getvalue()

    def test_build_and_info(self):
        status, printed = self.run_command("build", "row_norm")
        self.assertEqual(status, 0)
        self.assertIn(f"built: {Path(printed.strip()).name}", self.run_command("info")[1])

    def test_info_names_a_damaged_library_and_leaves_it(self):
        self.use(mock.patch.dict(os.environ, PADDLE_OPS_CACHE=str(self.scratch)))
        library = self.write(cache.library_path("row_norm", toolchain.cuda_archs()).name, "cut")
        self.assertIn(f"damaged: {library.name}", self.run_command("info")[1])
        self.assertEqual(list(self.scratch.iterdir()), [library])

    def test_an_unknown_family(self):
        with contextlib.redirect_stderr(io.StringIO()) as printed, self.assertRaises(SystemExit):
            main(["build", "norms"])
        self.assertIn("row_norm", printed.getvalue())

    def test_check_passes_and_names_every_function(self):
        status, printed = self.run_command("check")
        self.assertEqual(status, 0, printed)
        listed = {line.split()[0].rstrip(",") for line in printed.splitlines() if line.strip()}
        self.assertEqual(set(paddle_ops.functional.__all__) - listed, set())

    def test_check_fails_on_a_mismatch(self):
        right = paddle_ops.functional.rms_norm

        def wrong(**arguments):
            return right(**{**arguments, "epsilon": 1e-4})

        with mock.patch.object(paddle_ops.functional, "rms_norm", wrong):
            status, printed = self.run_command("check", "row_norm")
        self.assertEqual(status, 1)
        self.assertIn("rms_norm (cpu, float32): gradient of x", printed)


class Discovery(unittest.TestCase):
    def test_unittest_discovers_what_pytest_does(self):
        def count(suite):
            self.assertNotIn("_FailedTest", repr(type(suite)))
            return sum(map(count, suite)) if isinstance(suite, unittest.TestSuite) else 1

        command = [sys.executable, "-m", "pytest", "--collect-only", "-q"]
        listing = subprocess.run(
            command, cwd=PROJECT, capture_output=True, text=True, check=True
        ).stdout
        collected = sum(
            "::" in line and line.startswith("unittests/") for line in listing.splitlines()
        )
        self.assertEqual(count(unittest.TestLoader().discover(str(PROJECT))), collected)
