"""Engines whose RAM holds a third of the experts, and a disk that is as awkward as one may be."""

import copy
import ctypes
import random
import time
from contextlib import contextmanager
from unittest import mock

import torch

from rimuru.checkpoint.opening import open_model
from rimuru.checkpoint.quantise import with_quantization
from rimuru.config import EngineConfig
from rimuru.engine.sizing.budget import assess
from rimuru.kernels.native import disk
from tests.support.gguf_files import convert


def a_third(model, quantization=None):
    """Of the experts' bytes."""
    spec = with_quantization(open_model(str(model)), quantization).spec()
    return assess(spec, EngineConfig(), on_gpu=False).store_bytes // 3


@contextmanager
def before_each_read(hook):
    """Of the native threads that start meanwhile. The read fails with any errno that `hook` returns."""
    arguments = ctypes.c_ssize_t, ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int64
    signature = ctypes.CFUNCTYPE(*arguments, use_errno=True)
    plain = ctypes.cast(disk.PREAD, signature)

    def read(*own):
        if error := hook():
            ctypes.set_errno(error)
            return -1
        return plain(*own)

    with mock.patch.object(disk, "PREAD", signature(read)):
        yield


def erratic_reads(seconds=0.002):
    """Each takes a random time, so they also end out of order."""
    draw = random.Random(0)
    return before_each_read(lambda: time.sleep(seconds * draw.random() ** 3))


def save_mixed_gguf(folder, model, path):
    """Every other layer's down is in Q8_0, and the other experts' matrices in Q4_0. Gives name and oracle."""
    draft, oracle = convert(folder, model), copy.deepcopy(model)
    draft.quantise(r"exps", "Q4_0")
    draft.quantise(r"[02468]\.ffn_down_exps", "Q8_0")
    for number, layer in enumerate(oracle.model.layers):
        gate, up, down = (
            torch.from_numpy(draft.tensors[f"blk.{number}.ffn_{name}_exps.weight"])
            for name in ("gate", "up", "down")
        )
        layer.mlp.experts.gate_up_proj.copy_(torch.cat((gate, up), dim=1))
        layer.mlp.experts.down_proj.copy_(down)
    return draft.write(path), oracle
