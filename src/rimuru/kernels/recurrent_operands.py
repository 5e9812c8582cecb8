"""What the kernels of recurrent layers take. See `operands` for the conventions.

A segment is a run of one request's tokens, and a round is a set of segments of different requests that are
computed together. A step's rounds follow one another, each starting from the states that the last one left.
Shapes: R tokens and S segments in a round, L recurrent layers.
"""

from enum import IntEnum
from typing import NamedTuple

from torch import Tensor

from rimuru.kernels.operands import Norm

CHUNK_TOKENS = 64
L2_EPS = 1e-6


class Segment(IntEnum):
    """Columns of a round's table."""

    ROW = 0  # of its first token, in the batch
    START = 1  # of its first token, in the round
    COUNT = 2  # of tokens; 0 on padding, which touches no page
    POSITION = 3  # of its first token. At 0 the state begins at zero, and its pages are not read
    TENTATIVE = 4  # 1 if it ends in drafts: its state is read but not written. See `Batch.on_accept`
    PAGES = 5  # L SSM pages, then L conv pages. A state that grows has an SSM and a conv page in turn


class Packing(NamedTuple):
    """How a round of prompts lies end to end, each segment cut into chunks of up to `CHUNK_TOKENS`."""

    rows: Tensor  # [R]: each token's row in the batch
    starts: Tensor  # [S + 1]
    first_chunks: Tensor  # [S]
    chunks: Tensor  # [chunks, 2]: a segment, and which of its chunks this is


class Round(NamedTuple):
    """A decode round has no packing. Its tokens are the batch's first rows, and its segments are short.

    Its kernels learn the counts from `segments` alone, and write a state once, after a segment's last token.
    """

    segments: Tensor  # [S, Segment.PAGES + 2 * L]
    tokens: int
    packing: Packing | None = None
    snapshots: Tensor | None = None  # [`StateLayer`'s index, copy list]: to copy once the round is done


class StateLayer(NamedTuple):
    """An SSM page is float32 [value head, value size, key size].

    A conv page is [taps - 1, channel] in the model's type: the conv's latest inputs, oldest first.
    """

    pool: Tensor  # bytes, from which a page's address leads to the block's part of that page
    ssm_index: int  # among a request's state pages
    conv_index: int
    ssm_bytes: int
    conv_bytes: int


class Recurrence(NamedTuple):
    """One layer's shapes and small weights.

    A row of its projection is queries, keys, values, the output gate, each value head's step and, under the
    delta rule, each value head's write strength. In KDA the strengths come before the gate, and there is a
    step and a `step_bias` for each of a head's key values.
    """

    delta: bool  # Gated DeltaNet or KDA, as opposed to Mamba2
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    conv: Tensor  # [tap, channel]
    conv_bias: Tensor | None
    decay_log: Tensor  # float32 [value head], as are the next two
    step_bias: Tensor
    skip: Tensor | None  # Mamba2's
    norm: Norm
    sigmoid_gate: bool = False  # on the output, in place of SiLU
    norm_groups: int = 1  # equal parts of the norm's gain, each of which is a norm of its own
    # KDA's. The logarithm of a decay is this times sigmoid(exp(`decay_log`) * (step + `step_bias`)).
    decay_floor: float | None = None

    @property
    def gate_column(self) -> int:
        return self.conv.shape[1] + (0 if self.decay_floor is None else self.value_heads)

    @property
    def strength_column(self) -> int:
        return self.step_column + self.value_heads if self.decay_floor is None else self.conv.shape[1]

    @property
    def step_column(self) -> int:
        return self.gate_column + self.value_heads * self.value_size

    @property
    def query_scale(self) -> float:
        return self.key_size**-0.5 if self.delta else 1.0


class Heads(NamedTuple):
    """The conv's output. Each is [R, heads, size]."""

    query: Tensor
    key: Tensor
    value: Tensor
