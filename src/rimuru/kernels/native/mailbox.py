"""The memory through which a GPU asks the workers for experts, with no Python in between."""

import math

import torch

from rimuru.kernels.native.tensors import check_bytes

_ALIGNMENT = 128

_Field = tuple[torch.dtype, tuple[int, ...]]


class Mailbox:
    """Views of `buffer`, each 128-byte aligned. `request` and `done` start at zero.

    The sender writes `addresses`, `ids`, `x`, the token count `request[1]` and the page class `request[2]`,
    and then, with release order, the next sequence number to `request[0]`. Sequence numbers wrap and are
    never reset. The workers write `y`, and then the same number to `done`. One request is outstanding at a
    time, and one that is out of bounds is never answered.
    """

    def __init__(
        self,
        buffer: torch.Tensor,
        *,
        hidden: int,
        num_experts: int,
        top_k: int,
        max_tokens: int,
        dtype: torch.dtype,
    ) -> None:
        fields = _fields(hidden, num_experts, top_k, max_tokens, dtype)
        check_bytes("the mailbox's buffer", buffer)
        if buffer.numel() < _total_bytes(fields):
            raise ValueError(f"the mailbox needs {_total_bytes(fields)} bytes, not {buffer.numel()}")
        views = []
        offset = -buffer.data_ptr() % _ALIGNMENT
        for field in fields:
            kind, shape = field
            views.append(
                buffer[offset : offset + _padded_bytes(field)].view(kind)[: math.prod(shape)].view(shape)
            )
            offset += _padded_bytes(field)
        self.request, self.done, self.addresses, self.ids, self.x, self.y = views
        self.request.zero_()
        self.done.zero_()

    @staticmethod
    def nbytes(*, hidden: int, num_experts: int, top_k: int, max_tokens: int, dtype: torch.dtype) -> int:
        return _total_bytes(_fields(hidden, num_experts, top_k, max_tokens, dtype))


def _fields(hidden: int, num_experts: int, top_k: int, max_tokens: int, dtype: torch.dtype) -> list[_Field]:
    return [
        (torch.int32, (3,)),  # request
        (torch.int32, (1,)),  # done
        (torch.int64, (num_experts,)),  # addresses
        (torch.int32, (max_tokens, top_k)),  # ids
        (dtype, (max_tokens, hidden)),  # x
        (dtype, (max_tokens * top_k, hidden)),  # y
    ]


def _padded_bytes(field: _Field) -> int:
    dtype, shape = field
    return math.ceil(math.prod(shape) * dtype.itemsize / _ALIGNMENT) * _ALIGNMENT


def _total_bytes(fields: list[_Field]) -> int:
    """Includes room to align a buffer that is not aligned itself."""
    return _ALIGNMENT + sum(map(_padded_bytes, fields))
