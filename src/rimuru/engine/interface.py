"""The engine as its drivers see it. Importing this does not import torch."""

from collections.abc import Callable, Sequence
from typing import Protocol

from rimuru.images import PromptImage
from rimuru.records import EngineStats, Limits, Refused, TokenEvent
from rimuru.sampling import SamplingParams

Emit = Callable[[list[TokenEvent] | Refused], None]


class SteppingEngine(Protocol):
    """All calls come from one thread."""

    @property
    def limits(self) -> Limits: ...

    def add(
        self,
        request_id: str,
        prompt: Sequence[int],
        params: SamplingParams,
        images: tuple[PromptImage, ...] = (),
    ) -> None: ...

    def abort(self, request_id: str) -> None:
        """The request may have finished already."""

    def pause(self, request_id: str, paused: bool) -> None:
        """While paused, a request gives up its pages and counts as neither running nor waiting."""

    def step(self, emit: Emit, on_admission: Callable[[], None] | None = None) -> bool:
        """False once nothing is left to do. `emit` must not call the engine. Any exception is fatal.

        `on_admission` may call `stats`. It comes when requests have left the queue, before their step runs.
        """

    def peek(self) -> None:
        """Asks that `stats` soon show, once, which experts are resident."""

    def sleep(self, level: int, emit: Emit, owns_process: bool = False) -> None:
        """Gives the device's memory back. Requests wait, with all that they have, until `wake_up`.

        At level 2 no weights are copied to RAM. After a `SleepError` from either, the engine is as it was.
        With `owns_process`, nothing else in the process uses the GPU, so CUDA's context can shrink too.
        """

    def wake_up(self) -> None: ...

    def stats(self) -> EngineStats: ...

    def close(self) -> None: ...
