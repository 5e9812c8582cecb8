"""How a step's token budget is divided among the requests that run in it."""

from dataclasses import dataclass, field

from rimuru.images import overlapping
from rimuru.scheduler.request import Request


@dataclass(slots=True)
class ScheduledBatch:
    """The tokens of a step that is being put together."""

    tokens_left: int
    singles: list[Request] = field(default_factory=list)  # each runs one token
    chunks: list[tuple[Request, int]] = field(default_factory=list)  # each runs that many
    prefilling: list[Request] = field(default_factory=list)  # running, and yet to be given tokens
    deferred: list[Request] = field(default_factory=list)  # out of the queue while it computes their prefix
    snapshot_pages: int = 0  # state pages for which room is kept
    drafts: dict[Request, list[int]] = field(default_factory=dict)  # of singles
    withheld: int = 0  # tokens of the step's room that only an image which cannot be cut may take

    def limit(self, tokens: int) -> None:
        self.withheld += self.tokens_left - tokens
        self.tokens_left = tokens

    def run_prefilling(self) -> None:
        """They get equal parts, and what a short one leaves goes to the longer ones."""
        # One that needs a whole image goes first, while there is room, or the others could starve it.
        self.prefilling.sort(key=lambda request: (not request.step_size(1, 1), -request.num_uncomputed))
        while self.prefilling:
            parts = len(self.prefilling)
            self.run(self.prefilling.pop(), parts)

    def run(self, request: Request, parts: int = 1) -> None:
        tokens = min(request.num_uncomputed, self.tokens_left // parts)
        start = request.num_computed_tokens
        if request.images:  # it leaves a token for each prompt that is yet to be given any
            tokens = request.step_size(tokens, self.tokens_left + self.withheld - len(self.prefilling))
            if not 0 < tokens <= self.tokens_left - len(self.prefilling):
                self.limit(tokens + len(self.prefilling))
        self.tokens_left -= tokens
        if tokens == 1 and not any(overlapping(request.images, start, start + 1)):
            self.singles.append(request)
        elif tokens:
            self.chunks.append((request, tokens))
