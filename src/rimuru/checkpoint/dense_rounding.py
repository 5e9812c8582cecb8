"""`--dense-quantization`: which dense matrices are rounded as they load, and to what. No tensors."""

from dataclasses import replace

from rimuru.models.spec import ModelSpec
from rimuru.quant.codecs import ROUNDINGS
from rimuru.quant.formats import PLAIN, Format


def dense_targets(spec: ModelSpec, name: str | None) -> dict[str, Format]:
    """By a weight's name, the format that its plain rows take. Routers and the like stay exact."""
    if name is None:
        return {}
    head = "embedding" if spec.tied_head else "head"
    return {
        key: ROUNDINGS[name]((weight.shape[1],))
        for key, weight in spec.weights.items()
        if weight.role == "projection" or key == head
    }


def with_rounded_dense(spec: ModelSpec, name: str | None) -> ModelSpec:
    """Sizes that the config only bounds from below stay so."""
    pieces, embedding = dict(spec.piece_formats), spec.embedding_format
    for key, target in dense_targets(spec, name).items():
        if key == "embedding" and not embedding.quantised:
            embedding = target
        weight = spec.weights[key]
        if (
            key in pieces
            or key == "head"
            or (weight.role == "projection" and not spec.dense_format.quantised)
        ):
            stored = pieces.get(key, (PLAIN,) * len(weight.pieces))
            pieces[key] = tuple(own if own.quantised else target for own in stored)
    return replace(spec, piece_formats=pieces, embedding_format=embedding)
