import torch

from rimuru.kernels.device_memory import DeviceMemory
from rimuru.kernels.scratch import Scratch


def test_what_another_stream_holds_is_not_given_out_until_its_scope_ends():
    scratch = Scratch(torch.device("cpu"))

    def layer():
        with scratch.scope():
            with scratch.held(), scratch.scope():
                beside = scratch.take(torch.uint8, 1024)
            return beside.data_ptr(), scratch.take(torch.uint8, 512).data_ptr()

    layer()
    scratch.reserve_peak(DeviceMemory(torch.device("cpu")))
    beside, own = layer()
    assert (own - beside, scratch.nbytes) == (1024, 1536)
    assert layer() == (beside, own)
