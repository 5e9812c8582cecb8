"""Checks a strict reply against its schemas, so that no flaw in a grammar passes unnoticed."""

import pickle
from collections import deque

from rimuru.errors import RequestError
from rimuru.records import FAILED_GRAMMAR
from rimuru.sampling import StructuredOutputsParams, WrittenGrammar
from rimuru.text.segments import TextSegment, settled, text_of
from rimuru.text.structured import verifier_worker
from rimuru.text.workers import OutOfTime, Workers

MAX_CHECK_SECONDS = 5  # of CPU time

_workers = Workers(verifier_worker.__file__)


class Verifier:
    """One reply's."""

    def __init__(self, form: StructuredOutputsParams) -> None:
        self._form = form
        self._segments: list[TextSegment] = []
        self._checked_calls = 0
        self._awaited = deque(form.after_tokens or ())
        self._recent: deque[int] = deque(maxlen=len(self._awaited))

    @staticmethod
    def is_needed(form: StructuredOutputsParams) -> bool:
        return form.strict_schema is not None or (isinstance(form, WrittenGrammar) and bool(form.arguments))

    def add(self, token: int, segments: list[TextSegment]) -> None:
        if not self._awaited:
            self._segments += segments
            return
        self._recent.append(token)
        if self._recent == self._awaited:
            self._awaited.clear()

    def verify(self, has_stopped: bool = True) -> None:
        """The calls that are complete, and the rest of a reply that has stopped. Raises `RequestError`.

        It waits for another process, so keep it off the event loop.
        """
        if fault := self._fault(has_stopped):
            raise RequestError(
                f"The reply is not what its strict schema asks for ({fault}): send the request again, "
                "without any stop that may cut it short, or simplify the schema",
                "structured_outputs",
                FAILED_GRAMMAR,
            )

    def _fault(self, has_stopped: bool) -> str:
        form, segments = self._form, list(settled(self._segments))
        calls, pairs = [each for each in segments if each.kind == "call"], []
        if isinstance(form, WrittenGrammar):
            if has_stopped and form.needs_call and not calls:
                return "it makes no call"
            new, self._checked_calls = calls[self._checked_calls :], len(calls)
            pairs = [(form.arguments[call.name], call.text) for call in new if call.name in form.arguments]
        if has_stopped and form.strict_schema is not None and not calls:
            pairs = [(form.strict_schema, (form.written or "") + text_of(segments, "content"))]
        try:
            return _workers.ask(pickle.dumps((MAX_CHECK_SECONDS, pairs))).decode() if pairs else ""
        except OutOfTime:
            return f"it takes over {MAX_CHECK_SECONDS} seconds to check"
