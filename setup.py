"""Builds the C++ expert kernel. Everything else is in pyproject.toml."""

from glob import glob

from setuptools import Extension, setup

SOURCES = "src/rimuru/kernels/native/csrc"

setup(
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
    ]
)
