"""Random experts in host memory, and the plain PyTorch answer for them."""

import torch

from rimuru.formats import PageLayout

UNTOUCHED = 123.0


def nan_bytes(count):
    """All ones is NaN in every float format."""
    return torch.full((count,), 0xFF, dtype=torch.uint8)


class HostExperts:
    """Pages lie in shuffled order with NaN before, between and after them."""

    def __init__(self, hidden, width, dtype, num_experts=6, top_k=2, max_tokens=64):
        self.generator = torch.Generator().manual_seed(hidden * 1000 + width)
        self.hidden, self.width, self.dtype, self.top_k = hidden, width, dtype, top_k
        self.mailbox_shape = {
            "hidden": hidden,
            "num_experts": num_experts,
            "top_k": top_k,
            "max_tokens": max_tokens,
            "dtype": dtype,
        }
        self.page = PageLayout(hidden, width, str(dtype).removeprefix("torch."))
        self.shape = {"page": self.page, "num_experts": num_experts, "top_k": top_k, "max_tokens": max_tokens}
        self.page_bytes = 3 * hidden * width * dtype.itemsize
        stride = self.page_bytes // 256 + 2
        self.base = nan_bytes(256 * (1 + num_experts * stride))
        self.addresses = (1 + stride * torch.randperm(num_experts, generator=self.generator)).int()
        for expert in range(num_experts):
            for matrix in self.matrices(expert):
                matrix.uniform_(-1, 1, generator=self.generator).mul_(3 / matrix.shape[1] ** 0.5)

    def matrices(self, expert):
        start = 256 * int(self.addresses[expert])
        gate, up, down = self.base[start : start + self.page_bytes].view(self.dtype).view(3, self.width, -1)
        return gate, up, down.view(self.hidden, self.width)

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
                gate, up, down = (matrix.float() for matrix in self.matrices(expert))
                inputs = x[rows // self.top_k].float()
                gated = torch.nn.functional.silu(inputs @ gate.T) * (inputs @ up.T)
                y[rows] = (gated.to(self.dtype).float() @ down.T).to(self.dtype)
        return y

    def check(self, workers, x, ids, addresses=None):
        assert_within_rounding(self.multiply(workers, x, ids, addresses), self.expected(x, ids, addresses))

    def _blank(self, ids):
        return torch.full((ids.numel(), self.hidden), UNTOUCHED, dtype=self.dtype)


def assert_within_rounding(actual, expected):
    """Outputs are of order one. Another order of summation may flip the rounding of a few values."""
    step = max(torch.finfo(actual.dtype).eps, 1e-5)
    torch.testing.assert_close(actual, expected, rtol=step, atol=2 * step, equal_nan=True)
