"""Gives a runner its vision tower, and finds the largest image that it can then take."""

import logging
from bisect import bisect_right

from torch import Tensor

from rimuru.blocks.tower import SLICE_PATCHES
from rimuru.checkpoint.source import ModelSource
from rimuru.engine.runner.encoder import ImageEncoder
from rimuru.engine.runner.runner import Runner
from rimuru.engine.sizing.plan import MemoryPlan
from rimuru.images import ImageLimits, PromptImage
from rimuru.kernels.backend import Kernels
from rimuru.kernels.scratch import Scratch
from rimuru.layers.tower import TOWER_RUNNERS
from rimuru.models.spec import ModelSpec
from rimuru.utils.progress import Stage, announce
from rimuru.utils.units import format_size

logger = logging.getLogger(__name__)


def attach_tower(
    source: ModelSource,
    spec: ModelSpec,
    plan: MemoryPlan,
    weights: Tensor,
    kernels: Kernels,
    scratch: Scratch,
    runner: Runner,
) -> ImageLimits | None:
    """`weights` is the RAM that is kept for the tower."""
    if spec.tower is None or spec.vision is None:
        return None
    announce(Stage("Loading the vision tower"))
    tower, format, dtype = spec.tower, spec.vision.format, plan.needs.dtype
    pool = runner.cache.pool
    loaded = TOWER_RUNNERS[type(tower)](tower, weights, dtype, kernels, pool.device)
    loaded.load(source.read_tower)
    runner.images.encoder = encoder = ImageEncoder(loaded, scratch, pool.bytes)
    counts = range(1, plan.needs.max_model_len + 1)
    most = bisect_right(counts, encoder.room, key=lambda tokens: tower.working_bytes(tokens, dtype))
    limits = ImageLimits(
        format, most, "raise --max-model-len" if most == len(counts) else "give it more memory"
    )
    if format.two_way and plan.pass_tokens < most:  # such an image is read in one step
        limits = ImageLimits(format, plan.pass_tokens, "raise --max-num-batched-tokens")
    if pool.device.type == "cuda" and (tokens := min(SLICE_PATCHES // tower.merge**2 + 1, most)):
        encoder.encode(PromptImage(0, 1, tokens, False, b"", bytes(3 * tokens * format.token_side**2)))
    logger.info(
        "Vision tower: %s in RAM, for images of up to %d tokens",
        format_size(len(weights)),
        min(limits.most_tokens, format.budget or format.max_pixels // format.token_side**2),
    )
    if plan.shortage or plan.needs.uses_disk:
        logger.warning("RAM is short, and --language-model-only would give the tower's part of it to experts")
    return limits
