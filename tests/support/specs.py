"""Picks blocks out of a spec."""

from rimuru.blocks.attention import AttentionBlock


def first(spec, kind=AttentionBlock):
    return next(block for _, block in spec.blocks() if isinstance(block, kind))


def layers_with(spec, kind):
    return tuple(number for number, block in spec.blocks() if isinstance(block, kind))
