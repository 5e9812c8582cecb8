"""A model as a list of blocks, and what follows from them. No tensors."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self, TypeVar

from rimuru.blocks.attention import AttentionBlock, RotaryBlock
from rimuru.blocks.block import Block, BlockCost
from rimuru.blocks.caches import CacheLayout, PagedCache
from rimuru.blocks.compressed_attention import CompressedAttentionBlock
from rimuru.blocks.draft_head import DraftHead
from rimuru.blocks.moe import MoEBlock
from rimuru.blocks.ngrams import NgramBlock
from rimuru.blocks.residual import PreNormResidual, ResidualScheme
from rimuru.blocks.tower import Tower, Vision
from rimuru.blocks.weights import Axis, WeightSpec, stored, weight
from rimuru.config import DTYPE_BYTES
from rimuru.quant.formats import PLAIN, ExpertFormats, Format, MatrixLayout, PageLayout

HEAD_TENSOR, EMBEDDING_TENSOR = "lm_head.weight", "embed_tokens.weight"

_Kind = TypeVar("_Kind", bound=Block)


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """A decoder: an embedding, blocks that each add to the residual, a final norm and a head.

    A layer has at most one `MoEBlock`, and all of those have the same number and width of experts.
    """

    family: str
    dtype: str  # the checkpoint's own: a key of `DTYPE_BYTES`
    vocab_size: int
    max_positions: int
    tied_head: bool
    hidden_size: int
    layers: tuple[tuple[Block, ...], ...]
    draft_layers: int = 0  # for multi-token prediction, which may be stored after the model's own
    draft_head: DraftHead | None = None  # that the family's checkpoints may have
    drafts: bool = False  # whether that head is loaded. Its layer is then the last of `layers`
    # How a stored name starts in the blocks, and how the family's own safetensors spell that.
    respellings: tuple[tuple[str, str], ...] = ()

    vision: Vision | None = None  # if it reads images
    tower: Tower | None = None  # which encodes them. Only rank 0's slice has it

    norm_eps: float
    norms_add_one: bool = False  # a gain is 1 + the stored weight
    embedding_scale: float = 1.0
    residual: ResidualScheme = field(default_factory=PreNormResidual)
    logit_cap: float | None = None  # logits become `cap * tanh(logits / cap)`, before any scale
    logit_scale: float = 1.0

    # The config lets projections be stored thus. Only the tensors can say which are, so this bounds their
    # size from below.
    dense_format: Format = PLAIN
    # Or, where the files have said: by a matrix's name, the format of each of its pieces.
    piece_formats: Mapping[str, tuple[Format, ...]] = field(default_factory=dict, hash=False)
    embedding_format: Format = PLAIN
    quant_method: str | None = None  # the checkpoint's own scheme, as its config names it
    some_experts_plain: bool = False  # beside quantised ones of the same layer, so they load only if rounded

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    @property
    def own_layers(self) -> int:
        """Without a draft head's."""
        return len(self.layers) - self.drafts

    def with_draft_head(self) -> Self:
        assert self.draft_head is not None and not self.drafts
        return replace(self, layers=(*self.layers, self.draft_head.layer), drafts=True)

    def without_draft_head(self) -> Self:
        return replace(self, layers=self.layers[: self.own_layers], drafts=False)

    def blocks(self) -> Iterator[tuple[int, Block]]:
        """Each with its layer's number."""
        return ((number, block) for number, layer in enumerate(self.layers) for block in layer)

    def with_blocks(self, kind: type[_Kind], change: Callable[[int, _Kind], Block]) -> Self:
        """`change` is given each block of that kind, after its layer's number."""
        layers = (
            tuple(change(number, block) if isinstance(block, kind) else block for block in layer)
            for number, layer in enumerate(self.layers)
        )
        return replace(self, layers=tuple(layers))

    @cached_property
    def weights(self) -> dict[str, WeightSpec]:
        """All but the routed experts."""
        table = Axis(self.vocab_size), Axis(self.hidden_size)
        own = {"embedding": weight("matrix", stored(EMBEDDING_TENSOR, *table))}
        own |= self.residual.final(self.hidden_size)
        if not self.tied_head:
            own["head"] = weight("matrix", stored(HEAD_TENSOR, *table))
        for number, block in self.blocks():
            own |= {f"layers.{number}.{name}": each for name, each in self.weights_of(number, block).items()}
        return own

    def weights_of(self, number: int, block: Block) -> dict[str, WeightSpec]:
        """A block's own and the residual scheme's around it, by their names within layer `number`."""
        head = self.draft_head if number == self.own_layers else None
        around = (head or self).residual.around(block, block is self.layers[number][-1], self.hidden_size)
        if head is not None and block is self.layers[number][0]:
            around |= head.weights(self.hidden_size)
        return around | block.weights(self.hidden_size)

    def spellings(self, name: str) -> list[str]:
        """Those that a block's stored name may have, the family's own first."""
        own = (new + name.removeprefix(old) for old, new in self.respellings if name.startswith(old))
        return [*own, name]

    def dense_shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: each.shape for name, each in self.weights.items()}

    def dense_bytes(self, dtype: str) -> dict[str, int]:
        """If all that may be quantised is."""
        return {name: self._stored_bytes(name, each, dtype) for name, each in self.weights.items()}

    def _stored_bytes(self, name: str, each: WeightSpec, dtype: str) -> int:
        if name in self.piece_formats:
            pieces, columns = zip(self.piece_formats[name], each.pieces, strict=True), each.shape[1]
            held = (
                (own if own.cut_obstacle(columns, 1) else own.sliced(columns), piece.rows.length)
                for own, piece in pieces
            )
            return sum(MatrixLayout(own, rows, columns, dtype).nbytes for own, rows in held)
        if name == "embedding" or each.role == "projection":
            format = self.embedding_format if name == "embedding" else self.dense_format
            return MatrixLayout(format, each.shape[0], each.shape[1], dtype).nbytes
        return each.size * DTYPE_BYTES[each.dtype(dtype)]

    def caches(self, dtype: str, kv_cache_dtype: str = "auto") -> CacheLayout:
        return CacheLayout.of((block.caches() for _, block in self.blocks()), dtype, kv_cache_dtype)

    def cost(self, dtype: str) -> BlockCost:
        costs = (block.cost(DTYPE_BYTES[dtype]) for _, block in self.blocks())
        return BlockCost(*map(sum, zip(*costs, strict=True)))

    @property
    def rolls_back(self) -> bool:
        return all(block.rolls_back for _, block in self.blocks())

    @property
    def attention_layers(self) -> tuple[int, ...]:
        """Those with a cache that grows."""
        return tuple(n for n, block in self.blocks() if PagedCache in map(type, block.caches()))

    @property
    def window(self) -> int | None:
        """The tokens that sliding layers see, if there are any."""
        sliding = AttentionBlock | CompressedAttentionBlock
        windows = (block.window for _, block in self.blocks() if isinstance(block, sliding))
        return next(filter(None, windows), None)

    @property
    def rotary_values(self) -> int:
        """For each position, in the tables of RoPE's angles."""
        ropes = {block.rope for _, block in self.blocks() if isinstance(block, RotaryBlock)}
        return sum(rope.rotated for rope in ropes if rope.tabled)

    @property
    def ngram_blocks(self) -> dict[int, NgramBlock]:
        """By layer. Each has a table on disk."""
        return {number: block for number, block in self.blocks() if isinstance(block, NgramBlock)}

    @property
    def table_bytes(self) -> int:
        """In the checkpoint's type. A quantised release may store them in less."""
        values = sum(block.table_rows * block.row_values for block in self.ngram_blocks.values())
        return values * DTYPE_BYTES[self.dtype]

    @cached_property
    def moe_blocks(self) -> dict[int, MoEBlock]:
        """By layer. A dense model has none, and then the counts below are 0."""
        return {number: block for number, block in self.blocks() if isinstance(block, MoEBlock)}

    @property
    def expert_layers(self) -> tuple[int, ...]:
        return tuple(self.moe_blocks)

    @property
    def num_experts(self) -> int:
        """In each expert layer."""
        return next((block.experts for block in self.moe_blocks.values()), 0)

    @property
    def top_k(self) -> int:
        return next((block.top_k for block in self.moe_blocks.values()), 0)

    @property
    def expert_width(self) -> int:
        return next((block.width for block in self.moe_blocks.values()), 0)

    @property
    def expert_hidden(self) -> int:
        """The width of a routed expert's input and output."""
        return next((block.expert_hidden(self.hidden_size) for block in self.moe_blocks.values()), 0)

    @property
    def total_experts(self) -> int:
        return len(self.moe_blocks) * self.num_experts

    @property
    def weights_per_expert(self) -> int:
        matrices = next((block.activation.inputs + 1 for block in self.moe_blocks.values()), 0)
        return matrices * self.expert_hidden * self.expert_width

    @property
    def expert_formats(self) -> tuple[ExpertFormats, ...]:
        return tuple(block.formats for block in self.moe_blocks.values())

    def page_layouts(self, dtype: str) -> tuple[PageLayout, ...]:
        return tuple(block.page_layout(self.hidden_size, dtype) for block in self.moe_blocks.values())

    def with_expert_formats(self, formats: Sequence[ExpertFormats]) -> Self:
        """One for each expert layer."""
        by_layer = dict(zip(self.moe_blocks, formats, strict=True))
        return self.with_blocks(MoEBlock, lambda number, block: block.with_formats(by_layer[number]))

    def with_expert_format(self, format: Format) -> Self:
        """For every matrix."""
        return self.with_expert_formats([ExpertFormats(format, format)] * len(self.moe_blocks))
