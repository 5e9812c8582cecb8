"""Processes that end when their parent says so or is gone, and at no other signal."""

import multiprocessing
import os
import signal
import threading
from multiprocessing import resource_tracker
from multiprocessing.process import BaseProcess

# Ctrl-C and a service manager signal every process. The parent may still have requests to finish.
_SHELTERED = (signal.SIGINT, signal.SIGTERM)


def start_sheltered(process: BaseProcess) -> None:
    """The process must call `depend_on_parent`. Until then the mask that it inherits shelters it."""
    resource_tracker.ensure_running()  # whose start would unblock them
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, _SHELTERED)
    try:
        process.start()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)


def depend_on_parent() -> None:
    for number in _SHELTERED:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _SHELTERED)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """A loop would notice only between steps, and loading may take minutes."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
