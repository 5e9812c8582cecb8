"""Where a hybrid's state is worth keeping. A snapshot is as large as the KV of thousands of tokens."""

MIN_TOKENS = 512  # a shorter prefix is computed again
_GENERATION_PROMPT_TOKENS = 16  # a template's ending for the last turn, which the next turn may not repeat


def history_end(prompt_length: int, page_tokens: int) -> int:
    """The last position in a prompt that the conversation's next turn is sure to share."""
    return (prompt_length - _GENERATION_PROMPT_TOKENS) // page_tokens * page_tokens


def is_worthwhile(position: int, previous: int, crowded: bool) -> bool:
    """`previous` is the snapshot that would serve in its place. If `crowded`, it would displace others."""
    if crowded:
        return position - previous >= 4 * MIN_TOKENS
    least_gain = min(max(position // 16, MIN_TOKENS // 4), MIN_TOKENS)
    return position >= MIN_TOKENS and position - previous >= least_gain
