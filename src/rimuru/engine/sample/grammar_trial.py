"""A program that compiles the grammar on its standard input, and exits with 0 if it comes through.

Some grammars overflow llguidance's stack, or keep it busy for minutes, and a thread survives neither.
Run by its path, so that it imports nothing of Rimuru's and starts in milliseconds.
"""

import contextlib
import resource
import signal
import sys
import threading

CPU_SECONDS = 5
_MEMORY_BYTES = 2 << 30
_STACK_BYTES = 1 << 20  # the engine's threads have at least twice as much


def main() -> None:
    from llguidance import LLMatcher

    for kind, most in (
        (resource.RLIMIT_CPU, CPU_SECONDS),
        (resource.RLIMIT_DATA, _MEMORY_BYTES),
        (resource.RLIMIT_CORE, 0),
    ):
        with contextlib.suppress(ValueError):  # the limit is lower already
            resource.setrlimit(kind, (most, resource.getrlimit(kind)[1]))
    signal.signal(signal.SIGXCPU, signal.SIG_DFL)
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=LLMatcher.validate_grammar, args=(sys.stdin.buffer.read().decode(),)).start()


if __name__ == "__main__":
    main()
