"""Times llama.cpp's CPU kernels on the work of cpu_experts.py, at one token an expert.

python benchmarks/ggml_experts.py FOLDER/libggml-cpu-haswell.so [--threads N] [--type Q4_K Q6_K ...]
"""

import argparse
import ctypes
import statistics
import time
from ctypes import POINTER, c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

import numpy as np

from rimuru.quant.ggml import GGML_TYPES
from rimuru.utils.host_cpus import usable_cpus
from rimuru.utils.units import GIB

HIDDEN, WIDTH, ROUNDS = 2048, 768, 5
F32, I32 = 0, 26
TYPES = {kind.name: number for number, kind in GGML_TYPES.items()}


class ContextSettings(ctypes.Structure):
    _fields_ = (("bytes", c_size_t), ("memory", c_void_p), ("without_data", c_bool))


class Ggml:
    """Calls the library's functions by name. Python's integers go as 64 bits, as sizes and pointers must."""

    def __init__(self, path):
        ctypes.CDLL(path.with_name("libggml-base.so"), ctypes.RTLD_GLOBAL)
        self._library = ctypes.CDLL(path)

    def __getattr__(self, name):
        function = getattr(self._library, f"ggml_{name}")
        function.restype = c_void_p
        return lambda *values: function(*(c_int64(each) if type(each) is int else each for each in values))


def repacking_buffers(ggml, backend):
    device = ggml.backend_get_device(backend)
    name = c_char_p(b"ggml_backend_dev_get_extra_bufts")
    address = ggml.backend_reg_get_proc_address(ggml.backend_dev_backend_reg(device), name)
    return ctypes.CFUNCTYPE(POINTER(c_void_p), c_void_p)(address)(device)[0]


def rate(ggml, backend, buffers, kind, experts, layers):
    """Bytes a second through some layers whose experts are all used. None if the buffers lack the type."""
    weights, values = (ggml.init(ContextSettings(1 << 24, None, True)) for _ in range(2))
    x, ids = ggml.new_tensor_3d(values, F32, HIDDEN, 1, 1), ggml.new_tensor_2d(values, I32, experts, 1)
    graph, matrices = ggml.new_graph(values), []
    for _ in range(layers):
        shapes = (HIDDEN, WIDTH), (HIDDEN, WIDTH), (WIDTH, HIDDEN)
        gate, up, down = own = [ggml.new_tensor_3d(weights, kind, *shape, experts) for shape in shapes]
        inner = ggml.swiglu_split(values, *(ggml.mul_mat_id(values, each, x, ids) for each in (gate, up)))
        ggml.build_forward_expand(graph, result := ggml.mul_mat_id(values, down, inner, ids))
        matrices += own
    held = (
        ggml.backend_alloc_ctx_tensors_from_buft(weights, buffers),
        ggml.backend_alloc_ctx_tensors(values, backend),
    )
    try:
        if not (ggml.backend_supports_op(backend, result) or 0) & 0xFF:
            return None
        random, size = np.random.default_rng(0).standard_normal(HIDDEN * 8, np.float32), ggml.nbytes(gate)
        blocks, small = np.empty(ggml.row_size(kind, len(random)), np.uint8), random / 50
        ggml.quantize_chunk(kind, small.ctypes.data, blocks.ctypes.data, 0, 8, HIDDEN, 0)
        blocks, order = np.resize(blocks, size), np.arange(experts, dtype=np.int32)
        for tensor, data in ((x, random[:HIDDEN]), (ids, order), *((each, blocks) for each in matrices)):
            ggml.backend_tensor_set(tensor, data.ctypes.data, 0, data.nbytes)
        times = []
        for _ in range(ROUNDS):
            start = time.perf_counter()
            ggml.backend_graph_compute(backend, graph)
            times.append(time.perf_counter() - start)
        return size * len(matrices) / statistics.median(times)
    finally:
        for buffer in held:
            ggml.backend_buffer_free(buffer)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", type=Path, help="a CPU backend of ggml, with libggml-base.so beside it")
    parser.add_argument("--threads", type=int, default=max(1, usable_cpus() - 2))
    parser.add_argument("--type", nargs="+", choices=TYPES, default=["Q4_K", "Q5_K", "Q6_K"])
    parser.add_argument("--experts", type=int, default=30)
    args = parser.parse_args()
    ggml = Ggml(args.library.absolute())
    backend = ggml.backend_cpu_init()
    ggml.backend_cpu_set_n_threads(backend, c_int(args.threads))
    kinds = {"as stored": ggml.backend_cpu_buffer_type(), "repacked": repacking_buffers(ggml, backend)}
    for name in args.type:
        layers = -(-GIB // (3 * args.experts * ggml.row_size(TYPES[name], HIDDEN * WIDTH)))
        for title, buffers in kinds.items():
            if found := rate(ggml, backend, buffers, TYPES[name], args.experts, layers):
                print(f"{args.threads} threads, {name} {title}: {found / 1e9:.1f} GB/s", flush=True)


if __name__ == "__main__":
    main()
