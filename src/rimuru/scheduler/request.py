"""A request as the scheduler holds it, and the check that its prompt can be served."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from rimuru.errors import RequestError
from rimuru.images import PromptImage, overlapping
from rimuru.records import FinishReason, Limits
from rimuru.sampling import SamplingParams
from rimuru.scheduler.plan import Span
from rimuru.scheduler.prefix.entries import Entry
from rimuru.scheduler.prefix.holders import Holder
from rimuru.utils.token_ids import lowest_and_highest


@dataclass(slots=True, weakref_slot=True, eq=False, kw_only=True)
class Request:
    """`num_computed_tokens <= num_tokens <= limit`. A step narrows the first gap; closing it samples."""

    request_id: str
    arrival: int  # the lower, the older
    params: SamplingParams
    seed: int
    end_tokens: frozenset[int]
    limit: int  # of prompt and reply together
    # The prompt, and the reply as far as it is committed. The garbage collector would walk a list.
    tokens: "array[int]"
    prompt_length: int
    images: tuple[PromptImage, ...] = ()  # in its prompt
    num_tokens: int  # those tokens, and the ones still being sampled
    num_computed_tokens: int = 0  # tokens whose KV is in `pages` once the planned steps have run
    # Empty unless it is running. Replaced and never changed in place, since spans share it.
    pages: "array[int]" = field(default_factory=lambda: array("i"))
    state: "array[int] | None" = None  # a running hybrid's, as in `Span`, and likewise never changed
    root: Entry  # of the cached prefixes that it may use
    holder: Holder[Entry]  # of those that it leaves
    # The entries for its first pages. While it runs it pins them. While it waits, they may be evicted.
    path: list[Entry] = field(default_factory=list)
    written: list[Entry] = field(default_factory=list)  # the entries whose pages it computed
    suspects: Sequence[Entry] = ()  # what it shared before it was restarted; at fault if it now succeeds
    left: Sequence[Entry] = ()  # what it left in the cache when it was preempted, until it runs again
    cached_tokens: int | None = None  # of its prompt, when it was first admitted
    skippable: int = 1 << 62  # the most tokens that a cache may supply: none whose logits it still needs
    snapshot_wishes: list[int] = field(default_factory=list)  # positions, ascending
    last_snapshot: int = 0  # the position of the latest that it used or left
    remainder: int = 0  # tokens that it would compute if admitted, as last estimated
    sample_index: int = 0  # among the sampling spans of the last step that sampled for it
    overtaken: int = 0  # tokens of other requests that were admitted while it led the queue

    @property
    def num_uncomputed(self) -> int:
        return self.num_tokens - self.num_computed_tokens

    @property
    def decodes(self) -> bool:
        """Its next token is its last known one."""
        return self.num_uncomputed == 1

    @property
    def is_waiting(self) -> bool:
        """It has tokens to run, and no pages."""
        return not self.pages and self.num_tokens < self.limit

    def key(self, start: int, stop: int) -> bytes:
        """All that these tokens stand for. Every image has the same placeholders, so its digest is added."""
        tokens = self.tokens[start:stop].tobytes()
        if not self.images:
            return tokens
        shown = overlapping(self.images, start, stop) if tokens else ()
        return tokens + b"".join(image.start.to_bytes(5) + image.digest for image in shown)

    def page_keys(self, pages: range, page_tokens: int) -> list[bytes]:
        """The `key` of each of these full pages."""
        if self.images:
            return [self.key(page * page_tokens, (page + 1) * page_tokens) for page in pages]
        keys = self.key(pages.start * page_tokens, pages.stop * page_tokens)
        size = page_tokens * self.tokens.itemsize
        return [keys[start : start + size] for start in range(0, len(keys), size)]

    def step_size(self, wanted: int, most: int) -> int:
        """About `wanted` tokens, which never end inside an image whose tokens see each other. May be 0."""
        start = self.num_computed_tokens
        for image in overlapping(self.images, start + wanted, start + wanted):
            if image.two_way and image.start > start:
                return image.start - start
            if image.two_way:
                return image.stop - start if image.stop - start <= most else 0
        return wanted

    def advance(self, count: int, sample_index: int) -> Span:
        """Plans the next `count` tokens. If the span samples, it is the step's `sample_index`th to do so."""
        start = self.num_computed_tokens
        self.num_computed_tokens = stop = start + count
        tokens = self.tokens[start:stop].tolist()
        if len(tokens) < count:
            tokens.append(~self.sample_index)
        unread = self.num_tokens - stop
        if not unread:
            self.num_tokens += 1
            self.sample_index = sample_index
        return Span(
            self.request_id,
            start,
            tokens,
            unread,
            self.pages,
            self.params,
            self.seed,
            self.state,
            images=self.images,
            following=self.tokens[stop] if stop < len(self.tokens) else 0,
        )

    def add_drafts(self, span: Span, drafts: list[int]) -> None:
        """They count as right until the step is committed, so that no state is cached at a wrong position."""
        span.tokens += drafts
        span.drafts = len(drafts)
        self.num_tokens += len(drafts)
        self.num_computed_tokens += len(drafts)

    def drop_drafts(self, count: int) -> None:
        self.num_tokens -= count
        self.num_computed_tokens -= count

    def restarted(self) -> "Request":
        """Takes the place of one that has left, with its committed tokens and a tree of its own."""
        return replace(
            self,
            num_tokens=len(self.tokens),
            root=Entry(),
            path=[],
            written=[],
            suspects=self.path[:1],
            cached_tokens=self.cached_tokens if len(self.tokens) > self.prompt_length else 0,
        )

    def accept(self, token: int) -> FinishReason | None:
        self.tokens.append(token)
        if token in self.end_tokens:
            return "stop"
        return "length" if len(self.tokens) == self.limit else None


def check_prompt(prompt: Sequence[int], limits: Limits) -> None:
    """Refuses a prompt that could never be served."""
    check_length(len(prompt), limits.max_model_len, limits.pool_tokens)
    for token in lowest_and_highest(prompt):
        if not 0 <= token < limits.vocab_size:
            raise RequestError(
                f"The prompt holds token id {token}: this model's ids run from 0 to {limits.vocab_size - 1}",
                param="prompt",
            )


def check_length(length: int, max_model_len: int, pool_tokens: int) -> None:
    """Refuses an empty prompt, and one that leaves no room for a token of reply."""
    if length == 0:
        raise RequestError("The prompt is empty: send at least one token", param="prompt")
    if length < min(max_model_len, pool_tokens):
        return
    if pool_tokens < max_model_len:
        limit = f"the memory pool holds at most {pool_tokens} tokens"
        remedy = "give the server more memory"
    else:
        limit = f"the maximum context length is {max_model_len} tokens"
        remedy = "raise --max-model-len if the model allows it"
    raise RequestError(
        f"The prompt has {length} tokens, but {limit} for a prompt and its reply together: "
        f"shorten the prompt, or {remedy}",
        param="prompt",
        code="context_length_exceeded",
    )
