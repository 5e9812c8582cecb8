"""An expert of a GGUF file as pieces. They give the bytes that `GgufWeights.read_expert` does."""

from rimuru.checkpoint.gguf.layout import PLAIN_TYPES, GgufLayout, Selection
from rimuru.quant.formats import PageLayout
from rimuru.quant.ggml import GGML_NUMBERS
from rimuru.quant.pieces import Change, Conversion, Destination, StoredPiece, copying, destinations

_FLOAT_BYTES = 4


def expert_pieces(layout: GgufLayout, layer: int, expert: int, page: PageLayout) -> list[StoredPiece] | None:
    pieces: list[StoredPiece] = []
    for selections, place in zip(layout.expert(layer, expert), destinations(page), strict=True):
        for selection in selections:
            convert = _blocks if place.layout.format.quantised else _values
            if (own := convert(layout, selection, place)) is None:
                return None
            pieces += own
            place = place._replace(top=place.top + len(selection.rows))
    return pieces


def _values(layout: GgufLayout, selection: Selection, place: Destination) -> list[StoredPiece] | None:
    tensor = layout.tensors[selection.tensor]
    size, change = tensor.type.nbytes, copying(PLAIN_TYPES.get(tensor.type.name, ""), place.layout.dtype)
    if change is None:
        return None
    sizes = len(selection.rows), size(selection.row_length), size(len(selection.columns))
    first = int(selection.rows[0]) * selection.row_length + int(selection.columns[0])
    conversion = Conversion(change, place.target("values"), *sizes, muted=size(selection.muted))
    return [StoredPiece(tensor.path, tensor.start + size(first), conversion)]


def _blocks(layout: GgufLayout, selection: Selection, place: Destination) -> list[StoredPiece] | None:
    tensor, matrix, rows = layout.tensors[selection.tensor], place.layout, len(selection.rows)
    if layout.format(selection).code != matrix.format.code:
        return None
    stride, left, pieces = tensor.type.nbytes(selection.row_length), int(selection.columns[0]), []
    targets = [place.target(name) for name, part in matrix.parts.items() if not part.shared]
    if tensor.type.name == "NVFP4" and (scale := layout.tensors.get(selection.scale)):
        spread = Conversion(Change.COPY, targets.pop(), rows, 0, _FLOAT_BYTES)
        pieces.append(StoredPiece(scale.path, scale.start + _FLOAT_BYTES * selection.expert, spread))
    conversion = Conversion(
        Change.GGML,
        targets[0],
        rows,
        stride,
        stride,
        muted=selection.muted and tensor.type.nbytes(left + selection.muted),
        type=GGML_NUMBERS[tensor.type.name],
        first_column=left,
        columns=matrix.columns,
        superblock=matrix.format.column_unit,
        **dict(zip(("second", "third"), targets[1:], strict=False)),  # type: ignore[arg-type]
    )
    return [*pieces, StoredPiece(tensor.path, tensor.start + stride * int(selection.rows[0]), conversion)]
