"""Fill-in-the-middle: the prompt that asks a code model for the text between a prefix and a suffix."""

from collections.abc import Callable, Container, Sequence
from typing import NamedTuple


class Gap(NamedTuple):
    prefix: str
    suffix: str
    begun: str = ""  # the start of the middle, which the reply continues
    files: Sequence[tuple[str, str]] = ()  # the names and texts of others, for context


class InfillTokens(NamedTuple):
    prefix: str
    suffix: str
    middle: str
    repository: str = ""
    file: str = ""
    others: tuple[str, ...] = ()  # that may follow a middle

    def known(self, vocabulary: Container[str]) -> list[str]:
        """Any of these ends a reply."""
        names = (self.prefix, self.suffix, self.middle, self.repository, self.file, *self.others)
        return [name for name in names if name in vocabulary]

    def prompt(self, gap: Gap, vocabulary: Container[str], escape: Callable[[str], str]) -> str:
        """Other files come first, where the prefix cache keeps them from one keystroke to the next."""
        if gap.files and self.repository in vocabulary and self.file in vocabulary:
            files = "".join(self.file + escape(f"{name}\n{text}") for name, text in gap.files)
            context = f"{self.repository}project\n{files}{self.file}current\n"
        else:
            context = escape("".join(f"{text}\n\n" for _, text in gap.files))
        prefix, suffix, begun = map(escape, (gap.prefix, gap.suffix, gap.begun))
        return f"{context}{self.prefix}{prefix}{self.suffix}{suffix}{self.middle}{begun}"


# Qwen's, then StarCoder's and Granite's, then GLM's.
INFILL_TOKENS = (
    InfillTokens(
        "<|fim_prefix|>",
        "<|fim_suffix|>",
        "<|fim_middle|>",
        "<|repo_name|>",
        "<|file_sep|>",
        ("<|fim_pad|>", "<|endoftext|>"),
    ),
    InfillTokens("<fim_prefix>", "<fim_suffix>", "<fim_middle>", "<reponame>", "<filename>", ("<fim_pad>",)),
    InfillTokens("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),
)


def find_infill_tokens(vocabulary: Container[str]) -> InfillTokens | None:
    """`vocabulary` holds the added tokens."""
    return next((each for each in INFILL_TOKENS if all(name in vocabulary for name in each[:3])), None)
