"""Where images stand in a prompt.

A template gets each as a mark within its message's text. So every template and dialect can show images, in
any role, and the marks that it writes say which it has shown and where.
"""

import copy
import re
import secrets
from collections.abc import Iterable, Sequence
from dataclasses import replace

from rimuru.errors import RequestError
from rimuru.images import ImageTokens, PromptImage
from rimuru.text.chat import Chat, Media, Turn

# Nobody can send it by chance, and a template's filters leave it alone.
_SECRET = f"{secrets.randbits(64):020}"
_MARK = re.compile(rf"{_SECRET}([0-9]{{6}})")


def refuse_unread(chat: Chat, sees: bool) -> None:
    for part in chat.unanswered:
        if not sees or part.kind != "image":
            raise RequestError(
                f"This model reads only text{' and images' * sees}: take the {part.kind} out of the newest "
                "messages",
                param="messages",
            )
    if sees and chat.has_system_image:
        raise RequestError("A system message cannot hold an image: move it to a user's", param="messages")


def with_marks(chat: Chat, trims: bool, numbers: bool) -> tuple[Chat, list[object]]:
    """Also gives each image's source. Templates put nothing between an image and the text beside it.

    With `trims` that text loses its white space, and with `numbers` images are labelled as Qwen's are.
    """
    sources: list[object] = []

    def marked(turn: Turn) -> Turn:
        if not any(isinstance(part, Media) for part in turn.parts):
            return turn
        runs: list[list[str]] = [[]]  # texts, and between them each image alone
        for part in turn.parts:
            if isinstance(part, str):
                runs[-1].append(part)
            elif part.kind == "image":
                label = f"Picture {len(sources) + 1}: " * numbers
                runs += [f"{label}{_SECRET}{len(sources):06}"], []
                sources.append(part.source)
            else:
                runs[-1].append(f"[{part.kind} omitted: this model reads only text and images]")
        texts = map("\n".join, runs)
        return replace(turn, parts=["".join(map(str.strip, texts) if trims else texts)])

    shown = copy.copy(chat)  # its turns are in order already
    shown.turns = list(map(marked, chat.turns))
    return shown, sources


def split_at_marks(text: str) -> tuple[list[str], list[int]]:
    """The texts around the marks, and the number of each mark's image."""
    pieces = _MARK.split(text)
    return pieces[::2], list(map(int, pieces[1::2]))


def split_at_placeholders(tokens: list[int], ids: ImageTokens, images: int) -> list[list[int]]:
    """For a prompt that its author has written out, with one placeholder for each image."""
    runs: list[list[int]] = [[]]
    for previous, token in zip([-1, *tokens], tokens, strict=False):
        if token == ids.placeholder:
            del runs[-1][len(runs[-1]) - (previous == ids.opener) :]
            runs.append([])
        elif (previous, token) != (ids.placeholder, ids.closer):
            runs[-1].append(token)
    if len(runs) - 1 != images:
        raise RequestError(
            f"The prompt has {len(runs) - 1} image placeholders (token {ids.placeholder}) for {images} "
            "images: write one for each",
            param="prompt",
        )
    return runs


def interleaved(
    runs: Sequence[list[int]], images: Iterable[PromptImage], ids: ImageTokens, keep: int | None
) -> tuple[list[int], tuple[PromptImage, ...]]:
    """An image between each two runs. With `keep`, so many last tokens, but no part of an image."""
    tokens, placed = list(runs[0]), []
    for image, run in zip(images, runs[1:], strict=True):
        placed.append(replace(image, start=len(tokens) + 1))
        tokens += [ids.opener, *[ids.placeholder] * image.tokens, ids.closer, *run]
    cut = max(len(tokens) - keep, 0) if keep else 0
    cut = next((image.stop + 1 for image in placed if image.start <= cut <= image.stop), cut)
    return tokens[cut:], tuple(
        replace(image, start=image.start - cut) for image in placed if image.start > cut
    )
