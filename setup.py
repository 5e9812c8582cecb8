"""Builds the C++ expert kernel. Everything else is in pyproject.toml."""

import os
from concurrent.futures import ThreadPoolExecutor
from glob import glob

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCES = "src/rimuru/kernels/native/csrc"


class ParallelBuild(build_ext):
    """Setuptools compiles one extension's sources in turn."""

    def build_extension(self, extension):
        compile_in_turn = self.compiler.compile

        def compile_at_once(sources, **options):
            with ThreadPoolExecutor(min(os.cpu_count() or 1, 4)) as compilers:
                return list(compilers.map(lambda source: compile_in_turn([source], **options)[0], sources))

        self.compiler.compile = compile_at_once
        super().build_extension(extension)


setup(
    cmdclass={"build_ext": ParallelBuild},
    ext_modules=[
        # A plain C library for ctypes, not a Python module: one build serves every Python and every torch.
        Extension(
            "rimuru.kernels.native.libexperts",
            sources=sorted(glob(f"{SOURCES}/*.cpp")),
            depends=sorted(glob(f"{SOURCES}/**/*.h", recursive=True)),
            language="c++",
            extra_compile_args=[
                "-std=c++17",
                "-O3",
                "-g0",
                "-pthread",
                "-fvisibility=hidden",
                "-fno-trapping-math",  # lets loops that select between floats vectorise
                "-Wno-uninitialized",  # GCC 12 warns about its own AVX-512 headers
            ],
            extra_link_args=["-pthread"],
            py_limited_api=True,
            optional=True,
        )
    ],
)
