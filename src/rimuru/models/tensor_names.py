"""The ways in which checkpoints name a layer's tensors, by what follows `model.layers.N.`."""

from typing import NamedTuple


class MlpNames(NamedTuple):
    gate_up: tuple[str, ...]  # two tensors, or one with its gate rows first
    down: str


class ExpertNames(NamedTuple):
    """Names with `{}` for the expert's index are one matrix an expert, and `gate_up` has two of them.

    Names without are 3-D tensors that stack all the layer's experts, and `gate_up` has one, gate rows first.
    """

    router: str
    gate_up: tuple[str, ...]
    down: str
    # gpt-oss's way to stack: gate's and up's rows alternate, and unquantised matrices are [in, out]
    interleaved: bool = False


def _mlp(block: str, gate: str = "gate_proj", up: str = "up_proj", down: str = "down_proj") -> MlpNames:
    return MlpNames((f"{block}.{gate}.weight", f"{block}.{up}.weight"), f"{block}.{down}.weight")


def _fused(block: str, router: str) -> ExpertNames:
    return ExpertNames(
        f"{block}.{router}.weight", (f"{block}.experts.gate_up_proj",), f"{block}.experts.down_proj"
    )


def _granite_mlp(block: str) -> MlpNames:
    return MlpNames((f"{block}.input_linear.weight",), f"{block}.output_linear.weight")


PLAIN_MLP = _mlp("mlp")
QWEN_SHARED = _mlp("mlp.shared_expert")
GRANITE_SHARED = _granite_mlp("shared_mlp")

QWEN_EXPERTS = (ExpertNames("mlp.gate.weight", *_mlp("mlp.experts.{}")), _fused("mlp", "gate"))
MIXTRAL_EXPERTS = (
    ExpertNames("block_sparse_moe.gate.weight", *_mlp("block_sparse_moe.experts.{}", "w1", "w3", "w2")),
    _fused("mlp", "gate"),
)
GRANITE_EXPERTS = (
    ExpertNames("block_sparse_moe.router.layer.weight", *_granite_mlp("block_sparse_moe")),
    _fused("block_sparse_moe", "router"),
)
GPT_OSS_EXPERTS = (_fused("mlp", "router")._replace(interleaved=True),)
