"""Seeded combinations of a model, its format and the engine's features, and those that may be refused."""

import random
from typing import NamedTuple

from rimuru.models.registry import FAMILIES
from tests.support import seeing
from tests.support.checkpoints import DENSE
from tests.support.drafts import RIGHT_SHARES
from tests.support.drawn_models import GGUF_MIXES, HEADED, LAYOUTS, RELEASES, ROUNDED

_REFUSED_EVERY = 12  # left to chance, most draws would be
# Families take turns, each with the formats to draw from. Those with a tower, a head or a format of their own
# have more than one turn.
_FORMATS = [*["f32", *["bf16"] * 5, *ROUNDED] * 2, *[*LAYOUTS] * 2, *[*GGUF_MIXES] * 3]
_TURNS = [
    *((family, _FORMATS) for family in (*FAMILIES, *seeing.FAMILIES * 2, *HEADED)),
    *(("deepseek_v4", [format]) for format in RELEASES),
    ("gpt_oss", ["mxfp4"]),
]


class Draw(NamedTuple):
    number: int
    family: str
    format: str
    lane: str
    disk: str | None = None
    drafts: str | None = None
    sleep: str | None = None  # its level, or that RAM has no room for a copy
    ranks: int = 1
    bfloat16: bool = False  # whether it runs in that type, and not in float32
    packed: bool = False
    images: bool = False
    permanent: bool = False  # whether some experts never leave the device
    tight: bool = False  # whether requests and experts must compete for the pool
    tier: bool = False
    scored: bool = False  # whether prompts get log-probabilities too
    padded: bool = False  # whether a CPU runs its steps as graphs would

    def __str__(self):
        valued = [f"{name}_{value}" for name in ("disk", "drafts", "sleep") if (value := getattr(self, name))]
        switches = [name for name, value in self._asdict().items() if value is True]
        words = [self.family, self.format, self.lane, *valued, *["ranks"] * (self.ranks > 1), *switches]
        return "-".join([f"draw{self.number:03}", *words])

    @property
    def refusals(self):
        """The rows of `REFUSALS` that apply."""
        return [row for row, (applies, _) in REFUSALS.items() if applies(self)]


# By the first two cells of a row of the manual's table: when it applies, and what the error must name.
REFUSALS = {
    ("`--enable-sleep-mode`", "`--tensor-parallel-size` above 1"): (
        lambda draw: draw.sleep and draw.ranks > 1,
        "--enable-sleep-mode.*--tensor-parallel-size",
    ),
    ("`--tensor-parallel-size` above 1", "Activation order (`desc_act`)"): (
        lambda draw: draw.ranks > 1 and draw.format == "gptq_ordered",
        "--tensor-parallel-size.*desc_act",
    ),
    ("`--expert-packing on`", "Experts on the disk"): (
        lambda draw: draw.packed and draw.disk,
        "--expert-packing.*on the disk",
    ),
    ("`--expert-packing on`", "A model without BF16 experts"): (
        lambda draw: draw.packed and ("bf16" not in draw.format or draw.family in DENSE),
        "--expert-packing.*(quantised|only bfloat16|no routed experts)",
    ),
    ("`--quantization`", "A model without routed experts"): (
        lambda draw: draw.format in ROUNDED and draw.family in DENSE,
        "--quantization.*rounds only routed experts",
    ),
    ("The drafter `mtp`", "A model without a head that Rimuru runs"): (
        lambda draw: draw.drafts == "head" and draw.family not in HEADED,
        r"--speculative-config.*\(mtp\)",
    ),
    ("gpt-oss in safetensors", "A `quant_method` other than `mxfp4`"): (
        lambda draw: draw.family == "gpt_oss" and draw.format in LAYOUTS.keys() - {"mxfp4"},
        "in a gpt_oss model",
    ),
    ("The `quant_method` `mxfp4`", "Any other family"): (
        lambda draw: draw.family != "gpt_oss" and draw.format == "mxfp4",
        "mxfp4 in a .* model",
    ),
}


def drawn(number):
    """The rows of `REFUSALS` take turns too. All draws between theirs must be served."""
    draws = random.Random(number)
    lap, place = divmod(number, _REFUSED_EVERY)
    rows = [list(REFUSALS)[lap % len(REFUSALS)]] if place == _REFUSED_EVERY - 1 else []
    while True:
        family, formats = draws.choice(_TURNS) if rows else _TURNS[(number - lap) % len(_TURNS)]
        if (draw := _any(number, family, draws.choice(formats), draws)).refusals == rows:
            return draw


def _any(number, family, format, draws):
    """A feature is left out only where it would have nothing to act on, as a lane has in a dense model."""

    def chance(share):
        return draws.random() < share

    drafts = [None, *RIGHT_SHARES, "lookup", *["head"] * (4 if family in HEADED else 1)]
    lane = "resident" if family in DENSE or chance(0.1) else draws.choice(["fetch", "cpu", "stream"])
    offloads, tight, images = lane != "resident", chance(0.5), family in seeing.FAMILIES and chance(0.8)
    # Pages go to the host tier only from a full pool, and Gemma's tower needs one that they never fill.
    fills_pool = tight and not (images and family == "gemma4")
    return Draw(
        number,
        family,
        format,
        lane,
        disk=draws.choice(["in_place", "repacked"]) if offloads and chance(0.55) else None,
        drafts=draws.choice(drafts),
        sleep=draws.choice(["1", "2", "no_ram"]) if chance(0.55) else None,
        ranks=1 + chance(0.5),
        bfloat16="bf16" in format or ("f32" not in format and chance(0.25)),
        packed=chance(0.7 if "bf16" in format else 0.1),
        images=images,
        permanent=offloads and chance(0.4),
        tight=tight,
        tier=fills_pool and chance(0.7),
        scored=chance(0.3),
        padded=chance(0.5),
    )
