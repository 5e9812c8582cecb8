"""Follows a reply's Markdown far enough to tell a call that is quoted from one that is meant."""

import re
from typing import Literal

# A doubtful call is meant only if the model stops after it, or after more calls.
Standing = Literal["meant", "doubtful", "quoted"]

_FENCE = re.compile(r"([ \t]*+(?:(?:[-*+]|\d+[.)])[ \t]++)?)(`{3,}+(?!.*`)|~{3,}+)(.*)")
_BACKTICKS = re.compile("`+")
_HTML_START = re.compile(r"\s*<(?:(pre|code|blockquote)[\s>]|!--)")
_SENTENCE_ENDS = tuple(
    ".!?…\N{IDEOGRAPHIC FULL STOP}\N{FULLWIDTH EXCLAMATION MARK}\N{FULLWIDTH QUESTION MARK}"
)
_OPENING_QUOTE = re.compile(r'(^|\s)["“«]+$')
_COLONS = (":", "\N{FULLWIDTH COLON}")


class Quoting:
    """Text is only gathered until a question comes, and is then read once."""

    def __init__(self) -> None:
        self._unread: list[str] = []
        self._fence, self._fence_indent = "", 0  # of the open block of code
        self._span = ""  # the backticks that opened inline code
        self._html_end = ""  # the tag that will end the open block of HTML
        # Models nest blocks, and put fences within lines. A bare fence may then open a block or end one.
        self._is_unsure = False
        self._line = ""  # the first part of the current line
        self.last = ""  # the last part that was not blank, stripped at its end

    def add(self, text: str) -> None:
        self._unread.append(text)

    def standing(self) -> Standing:
        """Of a call that would begin here."""
        *lines, rest = "".join(self._unread).split("\n")
        self._unread = []
        for line in lines:
            self._read(line, ends_line=True)
        self._read(rest, ends_line=False)
        is_indented = self._line.startswith(("    ", "\t"))
        is_block = (
            self._fence or self._line.lstrip().startswith(">") or (is_indented and self._line.isspace())
        )
        if is_block or (self._span and rest.endswith(self._span)):
            return "quoted"
        # Some models begin a call on the line of their last sentence, but not in the middle of one.
        in_sentence = rest.strip() and not (rest.rstrip().endswith(_SENTENCE_ENDS) or rest.endswith(_COLONS))
        is_set_off = self._span or self._html_end or is_indented or _OPENING_QUOTE.search(self.last[-8:])
        return "doubtful" if is_set_off or in_sentence or self._is_unsure else "meant"

    def _read(self, part: str, ends_line: bool) -> None:
        fence = None if self._line else _FENCE.match(part)
        if self._fence:
            if fence and fence[2].startswith(self._fence):
                self._is_unsure |= bool(fence[3].strip())
                if not (fence[1] + fence[3]).strip() and len(fence[1]) < self._fence_indent + 4:
                    self._fence = ""
            elif not fence and part.rstrip().endswith(self._fence):
                self._fence, self._is_unsure = "", True
        elif fence and ends_line:
            self._is_unsure |= fence[2] == self._span
            if fence[3].strip() or not self._is_unsure:
                self._fence, self._fence_indent = fence[2], len(fence[1])
            self._span = ""
        elif ends_line and not (self._line or part.strip()) and len(self._span) < 3:
            self._span = ""
        else:
            for run in _BACKTICKS.findall(part):
                self._span = "" if run == self._span else self._span or run
        if not (self._fence or self._line or self._html_end) and (html := _HTML_START.match(part)):
            self._html_end = f"</{html[1]}>" if html[1] else "-->"
        if self._html_end in part:
            self._html_end = ""
        self._line = "" if ends_line else self._line or part[:80]
        self.last = part.rstrip() or self.last
