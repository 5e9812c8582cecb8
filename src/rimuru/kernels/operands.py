"""The tensors that kernels take, grouped by what they describe.

Shapes: T tokens, S sequences, E experts in a layer, K experts for each token, N experts in the model.
Index tensors are int32. A page is named by its address: its offset from a base, in `PAGE_UNIT`s.
"""

from enum import IntEnum
from typing import NamedTuple, TypeVar

import numpy as np
from torch import Tensor

from rimuru.quant.formats import PageLayout

PageNumbers = TypeVar("PageNumbers", int, np.ndarray, Tensor)

# The longest that a kernel spins for the host's threads, since a display's watchdog ends one after about two
# seconds. A paused process never answers in time, and its step is then done again.
TIMEOUT_SECONDS = 1.0


class Lane(IntEnum):
    """Who serves an expert in this step. The order is that of `records.LANES`."""

    RESIDENT = 0
    FETCH = 1
    CPU = 2
    STREAM = 3


class Counters(IntEnum):
    """Entries of the int64 counters that kernels keep on the device. The first four are uses by `Lane`."""

    EXPERT_NS = 4
    BUS_NS = 5
    COPIES_PENDING = 6
    CPU_SENT = 7  # the last sequence number posted to the CPU lane
    CPU_ANSWERED = 8
    CPU_WRITERS = 9  # programs that have written their part of the request being posted
    CPU_STALLED = 10  # a wait for the host has run out, for the CPU lane or for the disk; sticky
    COPIES_DONE = 11
    CPU_PLANNED = 12  # the work given to the CPU lane, by its `CpuCosts`; fixed point
    CPU_SLOWDOWN = 13  # set by the host: the CPU takes 1 + this times its costs; fixed point
    SIZE = 14


FIXED_ONE = 1024


class Norm(NamedTuple):
    weight: Tensor
    eps: float


class Residual(NamedTuple):
    """The residual stream, and its normalised form that the next block reads. Both are [T, hidden]."""

    hidden: Tensor
    normed: Tensor
    scale: float  # of whatever is added to it

    def rows(self, rows: slice) -> "Residual":
        return Residual(self.hidden[rows], self.normed[rows], self.scale)


class Sandwich(NamedTuple):
    """What a block's output goes through on its way into the residual."""

    norm: Norm
    branch_gains: tuple[Tensor, Tensor] | None  # of an output in two parts: each is normalised, then summed
    scale: Tensor | None  # float32 [1]: multiplies the residual afterwards


class Mrope(NamedTuple):
    """Each rotated pair follows one of three axes, on which a token's position has an offset of its own.

    The pairs take time, height and width in turn, and time where either of the others has had its count.
    """

    # [T, 2, axis], never positive: a token's own, then those that begin an index entry which it ends.
    offsets: Tensor
    height_pairs: int
    width_pairs: int


class Tokens(NamedTuple):
    """One entry for each row of the batch. Padding rows write no KV and use no expert."""

    ids: Tensor  # negative: `~id` indexes the tokens that the step before sampled
    positions: Tensor
    kv_pages: Tensor  # where the token's key and value go; negative on padding
    use_weights: Tensor  # float32: what the token adds to its experts' scores; negative on padding
    mrope: Mrope | None = None
    ahead: Tensor | None = None  # the later rows that a token sees in sliding layers: the rest of its image


class Sequences(NamedTuple):
    """The first `decoding` sequences have one row each. A padding sequence has length 0.

    A request that decodes several tokens has a sequence for each: they share its pages, and differ in length.
    """

    row_starts: Tensor  # [S + 1]
    lengths: Tensor  # [S], this step's tokens included
    page_starts: Tensor  # [S], into `pages`
    pages: Tensor
    decoding: int


class PromptRows(NamedTuple):
    """What the host knows of a sequence that does not decode."""

    sequence: int
    rows: range
    length: int  # this step's tokens included


class KVLayer(NamedTuple):
    """From a page's address on, `values` holds [key or value, KV head, token, head size]. Bytes are FP8."""

    values: Tensor
    page_tokens: int
    num_kv_heads: int
    head_size: int


class Window(NamedTuple):
    tokens: int  # that a token sees, itself included
    scale: float
    sinks: Tensor | None  # float32 [head]: a logit that joins the softmax and brings no value
    page_tokens: int = 0  # slots in a page, if the rings grow. Otherwise each is one page
    ahead: Tensor | None = None  # see `Tokens`. Only rounds of prompts heed it


class Rotary(NamedTuple):
    # float32 [position, rotated values]: cosines, then sines. Or [rotated pairs]: their frequencies alone.
    table: Tensor
    q_norm: Norm | None
    k_norm: Norm | None
    factors: Tensor | None = None  # float32 [query, key and value heads]: multiply each head at the end
    v_norm: bool = False  # values are normalised as keys are, but without a gain
    spread: bool = False  # a pair's values lie half a head apart, and not half of the rotated values apart


class ExpertPages(NamedTuple):
    bytes: Tensor  # that addresses count from
    layout: PageLayout


class SigmoidRule(NamedTuple):
    """Experts lie in equal groups, and only the `kept_groups` whose best two rank highest are chosen from."""

    bias: Tensor | None  # float32 [E]: added to the scores to rank them, and left out of the weights
    groups: int
    kept_groups: int
    renormalise: bool
    scale: float  # of the weights
    scoring: str = "sigmoid"  # or "sqrtsoftplus", or "none" where the logits are scores already


class ExpertUses(NamedTuple):
    """Where a router's kernel notes its choices for the expert cache, which saves a launch a layer."""

    weights: Tensor  # see `Tokens.use_weights`
    scores: Tensor  # float32 [E]
    counters: Tensor


class Routing(NamedTuple):
    """An assignment is one of a token's K choices, numbered `token * K + choice`."""

    ids: Tensor  # [T, K]; negative on padding
    weights: Tensor  # float32 [T, K]
    counts: Tensor  # [E]; zero before routing, and again after `combine`
    members: Tensor  # [E, at least T]: each expert's assignments, in no set order


class Placement(NamedTuple):
    """Where one layer's experts are. Only the entries of the experts that the layer needs mean anything."""

    pages: Tensor  # [E]
    lanes: Tensor  # [E]


class Mixture(NamedTuple):
    """What `combine` adds up."""

    outputs: Tensor  # [T * K, hidden], by assignment
    cpu_outputs: Tensor | None  # the same, in host memory, for the experts on the CPU lane
    shared: Tensor | None  # [T, hidden]


class CacheTables(NamedTuple):
    """Which expert is in which page of one page class. All classes share the first three tensors.

    Two pseudo-experts follow the N real ones, so that ranking pages needs no special cases: N occupies
    empty slots and scores below all, and N + 1 occupies pages that are not slots and scores above all.
    """

    table: Tensor  # [N + 2]: an expert's page, or -1
    scores: Tensor  # float32 [N + 2]
    homes: Tensor  # int64 [N]: an expert's address in the host store, or -1
    occupants: Tensor  # [expert pages]
    victims: Tensor  # int64 [expert pages]: page numbers, coldest first, as of the step's start
    victim_scores: Tensor  # float32 [expert pages]
    cursor: Tensor  # [2]: victims used up in this step; slots
    page_units: int
    per_huge: int  # pages in a huge page
    tail_units: int  # that they leave of it
    floor: int  # the most experts that one layer can miss; there are never fewer slots

    def address(self, page: PageNumbers) -> PageNumbers:
        start = page * self.page_units
        return start + page // self.per_huge * self.tail_units if self.tail_units else start


class CpuCosts(NamedTuple):
    """The CPU lane's times, in units of the time that the bus takes for one expert."""

    latency: float
    per_expert: float  # reading the weights
    per_token: float  # an expert costs the larger of `per_expert` and this times its tokens


class CpuWork(NamedTuple):
    """What the CPU lane needs of a layer, besides where its experts lie."""

    x: Tensor  # [T, hidden]
    ids: Tensor  # see `Routing`
    page_class: int


class MissPlan(NamedTuple):
    """A copy list is a count, then that many (source, target) addresses: int64 for experts, else int32."""

    placement: Placement
    fetches: Tensor  # copy list that this layer waits for
    refills: Tensor  # copy list of experts on the CPU lane that are worth keeping; nothing waits for it


class DiskMailbox(NamedTuple):
    """How the device asks for experts that may be on the disk. All but `sent` lie in host memory.

    It writes `wanted`, and then, with release order, the next sequence number to `request`. The host writes
    `homes`, and the same number to `done` once the experts are there.
    """

    request: Tensor  # [1]
    done: Tensor  # [1]
    wanted: Tensor  # [E]: an expert's number in the model, or -1
    homes: Tensor  # int64 [E]
    sent: Tensor  # [1]: the device's own copy of `request`
