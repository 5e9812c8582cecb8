import numpy as np
import psutil
import pytest
import torch

from rimuru.errors import StartupError
from rimuru.kernels import pinned
from rimuru.kernels.pinned import HostBuffer
from rimuru.kernels.streams import SideStream, upload_pages
from rimuru.utils.units import GIB, MIB


def test_a_buffer_takes_its_own_size_and_no_more():
    size, process = GIB + 128 * MIB, psutil.Process()
    if torch.cuda.is_available():
        torch.ones(1, device="cuda")
    before = process.memory_info().rss
    buffer = HostBuffer(size)
    buffer.bytes.fill_(7)
    if torch.cuda.is_available():
        buffer.pin()
        assert buffer.bytes.is_pinned()
    assert process.memory_info().rss - before == pytest.approx(size, rel=0.02)
    buffer.close()


def test_a_refusal_to_pin_names_the_cause_and_the_remedy(monkeypatch):
    monkeypatch.setattr(pinned, "_register", lambda address, size: "out of memory" if size > GIB else None)
    with pytest.raises(StartupError, match=r"pin 2\.00 GiB of host memory \(out of memory\).*ulimit -l"):
        HostBuffer(2 * GIB).pin()


@pytest.mark.gpu
def test_a_real_refusal_leaves_cuda_usable():
    buffer = HostBuffer(MIB)
    buffer.pin()
    with pytest.raises(StartupError, match="already"):
        buffer.pin()
    assert torch.ones(3, device="cuda").sum() == 3


def test_pages_arrive_where_they_are_sent_and_nowhere_else():
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    buffer, side, far = HostBuffer(MIB), SideStream(device), 5 * GIB  # beyond 32 bits
    buffer.bytes.random_(1, 256)
    if device.type == "cuda":
        buffer.pin()
    target = torch.empty(far + 3000, dtype=torch.uint8, device=device)
    target[far:] = 0
    with side.fork():
        upload_pages(target, far + np.array([2000, 0]), buffer.bytes, np.array([512, MIB - 1000]), 1000)
    side.join()
    expected = torch.cat([buffer.bytes[-1000:], torch.zeros(1000, dtype=torch.uint8), buffer.bytes[512:1512]])
    assert torch.equal(target[far:].cpu(), expected)
    buffer.close()


@pytest.mark.parametrize(("start", "home"), [(-1, 0), (91, 0), (0, -1), (0, 41)])
def test_a_page_outside_either_buffer_is_not_copied(start, home):
    target, source = torch.zeros(100, dtype=torch.uint8), torch.ones(50, dtype=torch.uint8)
    with pytest.raises(IndexError, match="outside"):
        upload_pages(target, np.array([0, start]), source, np.array([0, home]), 10)
    assert not target.any()
