"""What a step needs for its requests' images: embeddings, M-RoPE's positions, and who sees whom."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from rimuru.blocks.attention import AttentionBlock
from rimuru.engine.runner.encoder import ImageEncoder
from rimuru.engine.runner.inputs import Shape
from rimuru.images import PromptImage, overlapping
from rimuru.kernels.operands import Mrope, Tokens
from rimuru.kernels.streams import staged
from rimuru.layers.batch import ImageRows
from rimuru.models.spec import ModelSpec
from rimuru.scheduler.plan import Span


def rope_offsets(images: Sequence[PromptImage], start: int, stop: int) -> np.ndarray:
    """[token, 3]: what M-RoPE adds to the positions from `start` to `stop`, in time, height and width.

    An image's tokens all have the time of its first, and count rows and columns from there. The text after it
    goes on from the end of its longer side.
    """
    offsets, shift = np.empty((stop - start, 3), np.int32), 0
    done = 0  # rows of `offsets`
    for image in images:
        if image.start >= stop:
            break
        if image.stop > start:
            within = np.arange(max(start - image.start, 0), min(stop, image.stop) - image.start)
            offsets[done : (first := max(image.start - start, 0))] = shift
            places = np.column_stack((0 * within, *np.divmod(within, image.columns)))
            offsets[first : (done := first + len(within))] = shift + places - within[:, None]
        shift += max(image.rows, image.columns) - image.tokens
    offsets[done:] = shift
    return offsets


class StepImages:
    """Graphs read one buffer, which is zero for text. A step without images writes nothing to it."""

    def __init__(self, spec: ModelSpec, max_rows: int, device: torch.device) -> None:
        self.encoder: ImageEncoder | None = None  # only rank 0 has one
        self.rows: list[ImageRows] = []  # of the step being launched
        self._sees = spec.vision is not None
        self._axis_pairs = spec.vision and spec.vision.axis_pairs
        self._two_way = spec.vision is not None and spec.vision.format.two_way
        indexers = (block.indexer for _, block in spec.blocks() if isinstance(block, AttentionBlock))
        self._entry_tokens = max((each.entry_tokens for each in indexers if each), default=1)
        shape = (2, 3) if self._axis_pairs else () if self._two_way else (0,)
        self._buffer = torch.zeros(max_rows, *shape, dtype=torch.int32, device=device)
        self._written = 0  # rows that may not be zero

    def prepare(self, spans: list[Span]) -> None:
        """Encodes those that the spans show, which waits for the device."""
        self.rows = []
        if not (self._written or any(span.images for span in spans)):
            return
        rows = sum(len(span.tokens) for span in spans)
        values = np.zeros((max(rows, self._written), *self._buffer.shape[1:]), np.int32)
        self._written = row = 0
        for span in spans:
            own = values[row : row + len(span.tokens)]
            if span.images:
                self._describe(span, own)
                self.rows += self._embeddings(span, row)
                self._written = rows
            row += len(span.tokens)
        self._buffer[: len(values)].copy_(staged(values, self._buffer.device), non_blocking=True)

    def prepare_dummy_run(self, shape: Shape) -> None:
        self.rows = [ImageRows(slice(0, 1), None)] if self._sees and not shape.is_decode else []

    def add_to(self, tokens: Tokens) -> Tokens:
        """A GPU's kernels always get the buffer, so that images need no others."""
        if not (self._written or self._buffer.is_cuda):
            return tokens
        own = self._buffer[: len(tokens.positions)]
        if self._axis_pairs:
            return tokens._replace(mrope=Mrope(own, *self._axis_pairs))
        return tokens._replace(ahead=own) if self._two_way else tokens

    def _describe(self, span: Span, out: np.ndarray) -> None:
        start, stop = span.start, span.start + len(out)
        if self._axis_pairs:
            offsets = rope_offsets(span.images, start - self._entry_tokens + 1, stop)
            out[:, 0], out[:, 1] = offsets[-len(out) :], offsets[: len(out)]
        for image in overlapping(span.images, start, stop) if self._two_way else ():
            assert image.stop <= stop, "a span ends inside an image"
            shown = out[max(image.start - start, 0) : image.stop - start]
            shown[:] = np.arange(len(shown))[::-1]

    def _embeddings(self, span: Span, row: int) -> Iterator[ImageRows]:
        start, stop = span.start, span.start + len(span.tokens)
        for image in overlapping(span.images, start, stop):
            first, end = max(image.start, start), min(image.stop, stop)
            whole = None if self.encoder is None else self.encoder.embeddings(image)
            own = None if whole is None else whole[first - image.start : end - image.start]
            yield ImageRows(slice(row + first - start, row + end - start), own)
