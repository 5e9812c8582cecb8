"""Runs the few PTX instructions of which the codecs' recipes are made. Triton's interpreter runs none."""

import re

import torch


def _pairs(words, dtype):
    return words.to(torch.int32).view(dtype).double()


def _fused(dtype, a, b, c):
    return (_pairs(a, dtype) * _pairs(b, dtype) + _pairs(c, dtype)).to(dtype).view(torch.int32).long()


def _logic(a, b, c, table):
    terms = (
        (a if i & 4 else ~a) & (b if i & 2 else ~b) & (c if i & 1 else ~c)
        for i in range(8)
        if table[0] >> i & 1
    )
    return sum(terms)


def _permuted(a, b, selectors):
    assert not (selectors & 0x8888).any()  # which would spread a byte's sign
    return sum(((a | b << 32) >> 8 * (selectors >> 4 * i & 7) & 0xFF) << 8 * i for i in range(4))


_INSTRUCTIONS = {
    "mov.b32": lambda a, high=0: a | high << 16,
    "shl.b32": torch.bitwise_left_shift,
    "shr.b32": torch.bitwise_right_shift,
    "and.b32": torch.bitwise_and,
    "add.u32": torch.add,
    "mad.lo.u32": lambda a, b, c: a * b + c,
    "mul.lo.u32": torch.mul,
    "lop3.b32": _logic,
    "prmt.b32": _permuted,
    "fma.rn.f16x2": lambda *operands: _fused(torch.float16, *operands),
    "fma.rn.bf16x2": lambda *operands: _fused(torch.bfloat16, *operands),
}


def run_ptx(ptx, outputs, *inputs):
    """Inputs are vectors of integers, one for each thread, and follow `outputs` operands. Gives those."""
    registers = {f"${outputs + i}": value.long() & 0xFFFF_FFFF for i, value in enumerate(inputs)}
    for line in ptx.split(";")[1:-1]:
        name, target, *sources = re.findall(r"[\w.$]+", line)
        halves = [target, sources.pop(0)] if line.split()[1].startswith("{") else []
        values = [torch.full(inputs[0].shape, int(s, 0)) if s[0].isdigit() else registers[s] for s in sources]
        result = registers[target] = _INSTRUCTIONS[name](*values) & 0xFFFF_FFFF
        registers.update(zip(halves, (result & 0xFFFF, result >> 16), strict=False))
    return [registers[f"${i}"] for i in range(outputs)]
