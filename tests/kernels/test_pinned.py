import psutil
import pytest
import torch

from rimuru.errors import StartupError
from rimuru.kernels import pinned
from rimuru.kernels.pinned import HostBuffer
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
