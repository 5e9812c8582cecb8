"""Experts multiplied on the host's cores, where they lie, by a C++ library that is built at install."""

from rimuru.kernels.native.library import instruction_sets, unavailable_reason
from rimuru.kernels.native.mailbox import Mailbox
from rimuru.kernels.native.workers import ExpertWorkers

__all__ = ["ExpertWorkers", "Mailbox", "instruction_sets", "unavailable_reason"]
