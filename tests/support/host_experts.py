"""Random experts in host memory, and the plain PyTorch answer for them."""

import ctypes
import mmap

import torch

from rimuru.kernels.matrices import Expert
from rimuru.kernels.reference.codecs import dequantised
from rimuru.quant.codecs.blocks import Superblocks
from rimuru.quant.formats import GATE_SLOPE
from tests.support.ggml_blocks import write_random_blocks
from tests.support.matrices import page_layout, write_random_codes

UNTOUCHED = 123.0


def nan_bytes(count):
    """All ones is NaN in every float format."""
    return torch.full((count,), 0xFF, dtype=torch.uint8)


def before_a_forbidden_page(tensor):
    size = -(-tensor.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = torch.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), dtype=torch.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.data_ptr() + size), mmap.PAGESIZE, 0) == 0
    return memory[size - tensor.nbytes : size].view(tensor.dtype).view(tensor.shape).copy_(tensor)


def all_to_expert_zero(tokens):
    return torch.zeros(tokens, 1, dtype=torch.int32)


def fill_randomly(matrix, generator):
    """With weights of about the size that keeps products of order one."""
    layout, code = matrix.layout, matrix.layout.format.code
    largest = 3 / layout.columns**0.5
    if code == "plain":
        matrix.values.uniform_(-1, 1, generator=generator).mul_(largest)
        return
    if isinstance(layout.format, Superblocks):
        write_random_blocks(matrix, largest / 4, generator)
        return
    step = largest / {"int4": 8, "int8": 128, "fp8": 200, "fp4": 6}[code]
    if "zeros" in layout.parts:
        step /= 2  # a code less its zero spans twice the range
    scales = torch.empty(matrix.part("scales").shape)
    write_random_codes(matrix, lambda: scales.uniform_(0.2, 0.8, generator=generator) * step, generator)


class HostExperts:
    """Pages lie in shuffled order with NaN before, between and after them."""

    def __init__(self, hidden, width, dtype, num_experts=6, top_k=2, max_tokens=64, **page):
        self.generator = torch.Generator().manual_seed(hidden * 1000 + width)
        self.hidden, self.width, self.dtype, self.top_k = hidden, width, dtype, top_k
        self.mailbox_shape = {
            "hidden": hidden,
            "num_experts": num_experts,
            "top_k": top_k,
            "max_tokens": max_tokens,
            "dtype": dtype,
        }
        self.page = page_layout(hidden, width, dtype, **page)
        self.shape = {
            "pages": [self.page],
            "num_experts": num_experts,
            "top_k": top_k,
            "max_tokens": max_tokens,
        }
        self.page_bytes = self.page.nbytes
        stride = self.page_bytes // 256 + 2
        self.base = nan_bytes(256 * (1 + num_experts * stride))
        self.addresses = 1 + stride * torch.randperm(num_experts, generator=self.generator)
        for expert in range(num_experts):
            gate_up, down, *biases = self.expert(expert)
            for matrix in (gate_up, down):
                fill_randomly(matrix, self.generator)
            for bias in biases if self.page.biased else ():
                bias.uniform_(-1, 1, generator=self.generator)

    def expert(self, expert):
        return Expert.at(self.base[256 * int(self.addresses[expert]) :], self.page)

    def matrices(self, expert):
        """Gate, up and down of a plain page."""
        gate_up, down, *_ = self.expert(expert)
        return *gate_up.values.chunk(2), down.values

    def inputs(self, tokens):
        return torch.randn(tokens, self.hidden, generator=self.generator).to(self.dtype)

    def routing(self, tokens):
        """Includes padding, and the same expert twice for one token."""
        size = (tokens, self.top_k)
        return torch.randint(-1, len(self.addresses), size, generator=self.generator, dtype=torch.int32)

    def multiply(self, workers, x, ids, addresses=None):
        y = self._blank(ids)
        workers.multiply(self.base, self.addresses if addresses is None else addresses, x, ids, y)
        return y

    def expected(self, x, ids, addresses=None):
        y = self._blank(ids)
        for expert, address in enumerate(self.addresses if addresses is None else addresses):
            (rows,) = torch.where(ids.flatten() == expert)
            if address >= 0 and len(rows):
                y[rows] = self._apply(self.expert(expert), x[rows // self.top_k])
        return y

    def check(self, workers, x, ids, addresses=None):
        y = self.multiply(workers, x, ids, addresses)
        assert_within_rounding(y, self.expected(x, ids, addresses), self.page)

    def _apply(self, expert, x):
        def project(inputs, matrix, bias):
            return inputs.float() @ dequantised(matrix).float().T + (0 if bias is None else bias)

        kind, limit = self.page.activation
        projected = project(x, expert.gate_up, expert.gate_up_bias)
        gate, up = projected[:, : self.width], projected[:, -self.width :]
        if kind == "relu2":
            gated = up.clamp(min=0) ** 2
        elif kind == "clamped_silu":
            gated = torch.nn.functional.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit)
        elif kind == "gpt_oss":
            gate = gate.clamp(max=limit)
            gated = gate * torch.sigmoid(GATE_SLOPE * gate) * (up.clamp(-limit, limit) + 1)
        elif kind == "gelu":
            gated = gate / 2 * (1 + torch.tanh((2 / torch.pi) ** 0.5 * (gate + 0.044715 * gate**3))) * up
        else:
            gated = torch.nn.functional.silu(gate) * up
        return project(gated.to(self.dtype), expert.down, expert.down_bias).to(self.dtype)

    def _blank(self, ids):
        return torch.full((ids.numel(), self.hidden), UNTOUCHED, dtype=self.dtype)


def assert_within_rounding(actual, expected, page=None):
    """Outputs are of order one. Another order of summation may flip the rounding of a few values.

    The reference also rounds each weight of a quantised `page`, where the kernel need not.
    """
    step = max(torch.finfo(actual.dtype).eps, 1e-5)
    steps = 8 if page and page.formats.quantised else 2
    torch.testing.assert_close(actual, expected, rtol=step, atol=steps * step, equal_nan=True)
