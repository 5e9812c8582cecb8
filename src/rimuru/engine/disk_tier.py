"""Puts a disk behind the host store: the checkpoint as it lies, or a repacked copy of its experts."""

import logging
import math
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from rimuru.checkpoint.source import Weights
from rimuru.config import EngineConfig
from rimuru.distributed.group import Ranks
from rimuru.engine.runner.loading import MAX_READERS, read_all, read_page
from rimuru.engine.sizing.budget import check_disk
from rimuru.engine.sizing.plan import MemoryPlan
from rimuru.errors import EngineError, StartupError
from rimuru.experts.disk.repack import Repack
from rimuru.experts.disk.store import DiskStore
from rimuru.experts.layout import ExpertLayout
from rimuru.kernels.native.disk import StoredFile
from rimuru.models.spec import ModelSpec
from rimuru.quant.pieces import StoredPiece, destinations
from rimuru.scheduler.policy.forecast import Forecast
from rimuru.utils.direct_io import read_rate
from rimuru.utils.units import MIB, format_size

logger = logging.getLogger(__name__)

_LEAST_CONVERTERS = 4  # threads, which wait for the disk too
_TRIAL_BYTES, _TRIALS = 128 * MIB, 2
_WORTH_REPACKING = 0.7  # of the disk's rate, below which the log advises it


def attach_disk(
    store: DiskStore,
    weights: Weights,
    model: str,
    spec: ModelSpec,
    asked: EngineConfig,
    device: torch.device,
    ranks: Ranks,
    resources: ExitStack,
) -> None:
    """Every rank calls this at once, before any weight is read. `weights` must stay open while it serves.

    `asked` is the user's settings, without what the memory plan has chosen.
    """
    if not weights.files.read_directly():
        logger.warning(
            "The checkpoint's file system has no direct I/O, so experts pass through the page cache, which "
            "is slower: move it to a local SSD, or give --repack-dir"
        )
    read = partial(read_page, weights, spec, store.layout, ranks)
    store.start(device, resources)
    repack = None
    if asked.repack_dir is not None:
        stamps = {str(path.resolve()): stamp for path, stamp in sorted(weights.files.stamps.items())}
        place = list(stamps) or model, ranks.shard
        repack = Repack(Path(asked.repack_dir).expanduser(), store.layout, model, place, [*stamps.values()])
    timed = max(weights.files.stamps, key=weights.files.stamps.__getitem__, default=None)
    if (file := _repacked(repack, read, ranks, resources)) and repack:
        remedy = "check its disk, delete it, and restart to have it made again"
        store.read_pieces(repack.pieces(), {repack.path: file}, remedy)
        timed = repack.path
    elif pieces := _pieces(weights, spec, store.layout, ranks):
        remedy = "check its disk, and restart with an intact copy of the model"
        store.read_pieces(pieces, weights.files.described(), remedy)
    else:
        threads = min(max(ranks.cores, _LEAST_CONVERTERS), MAX_READERS)
        store.convert_with(read, threads, lambda: weights.files.bytes_read)
    _measure(store, timed, asked, ranks)


def report_cost(plan: MemoryPlan, forecast: Forecast, slots: int, on_gpu: bool) -> None:
    """The cost model's constants are a GPU's, so without one the log gives no speed."""
    needs, ranks, cost = plan.needs, plan.config.tensor_parallel_size, ""
    if on_gpu:
        costs, traffic = forecast.costs, forecast.popularity.traffic(1, 0, slots)
        unhindered = replace(costs, rates=replace(costs.rates, disk=math.inf))
        share = unhindered.decode_seconds(1, 0, traffic) / costs.decode_seconds(1, 0, traffic)
        cost = f", which leaves one request an estimated {share:.0%} of its speed"
    logger.info(
        "RAM holds %d of %d experts (%s), and the disk the others%s. With %s more RAM it would hold all; "
        "`rimuru plan` lists smaller formats",
        sum(needs.store_pages),
        needs.experts.offloadable,
        format_size(ranks * needs.store_bytes),
        cost,
        format_size(ranks * max(needs.shares.offloadable_bytes - needs.store_bytes, 0)),
    )


def _pieces(
    weights: Weights, spec: ModelSpec, layout: ExpertLayout, ranks: Ranks
) -> list[list[StoredPiece]] | None:
    """Of every expert, if each has some."""
    experts, shared = [], cache(lambda conversion: conversion)
    for layer, page in zip(spec.expert_layers, layout.pages, strict=True):
        # The ranks' outputs are added up, so only one may add the last bias.
        end = destinations(page)[-1].start if page.biased and not ranks.leads else page.nbytes
        for expert in range(layout.per_layer):
            if (own := weights.expert_pieces(layer, expert, page)) is None:
                return None
            experts.append(
                [StoredPiece(path, at, shared(how)) for path, at, how in own if how.target.start < end]
            )
    return experts


def _repacked(
    repack: Repack | None, read: Callable[[int, Tensor], None], ranks: Ranks, resources: ExitStack
) -> StoredFile | None:
    """Each machine has its own --repack-dir or none, so a rank without one calls this too."""

    def read_many(pages: dict[int, Tensor]) -> None:
        read_all(None, list(pages), lambda expert: read(expert, pages[expert]), ranks.cores)

    file = repack.open(read_many, resources) if repack else None
    missing = None if file else repack
    needed = ranks.machine_total(missing.nbytes if missing else 0)
    if missing:
        missing.make_room(needed)
    ranks.links.gather(None)  # all have looked at the free space before any takes of it
    if missing:
        missing.write(read_many)
        if (file := missing.open(read_many, resources)) is None:
            raise StartupError(f"{missing.path} does not hold what was just written: check its disk")
    return file


def _measure(store: DiskStore, path: Path | None, asked: EngineConfig, ranks: Ranks) -> None:
    """All ranks read at once, as they will. A stand-in's experts are generated, and have no `path`."""
    was_asked_for = any(ranks.links.gather(asked.expert_host_memory))
    disk = ranks.machine_total(round(read_rate(path)) if path else 0)
    if path and not was_asked_for:
        check_disk(disk, f"the disk under {path}")
    try:
        store.rate = ranks.least(round(_page_rate(store)))
    except EngineError as error:
        raise StartupError(str(error)) from None
    if path and ranks.leads:
        served = store.rate * len(ranks.neighbours)
        converts = asked.repack_dir is None and served < _WORTH_REPACKING * disk
        logger.info(
            "The disk reads %.1f GB/s, and experts arrive at %.1f GB/s%s",
            disk / 1e9,
            served / 1e9,
            ", since each is converted: --repack-dir does that once" * converts,
        )


def _page_rate(store: DiskStore) -> float:
    """Bytes a second at which experts reach RAM. Each trial is some of one layer's."""
    layout, rates = store.layout, []
    layers = np.array(store.experts) // layout.per_layer
    for layer in np.unique(layers)[-_TRIALS:]:
        experts = np.array(store.experts)[layers == layer]
        size = layout.page_bytes(experts[0])
        experts, began = experts[: max(_TRIAL_BYTES // size, 1)], time.perf_counter()
        store.ask(experts)
        store.wait()
        rates.append(len(experts) * size / (time.perf_counter() - began))
    return max(rates)
