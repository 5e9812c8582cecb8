"""Which matrices of a checkpoint are quantised, and in which scheme if it mixes several."""

import re
import reprlib
from collections.abc import Collection

import regex

from rimuru.blocks.ngrams import TABLE_MODULE
from rimuru.errors import StartupError
from rimuru.models.schemes import Scheme

# The ending of a tensor that only a quantised matrix has, the ending of the matrix's plain name, and the
# packings that have it. A matrix goes by the first of its marks.
_MARKS = (
    ("_scale_2", "", ("nvfp4-modelopt",)),
    ("_global_scale", "", ("nvfp4-packed",)),
    ("_packed", "", ("pack-quantized", "mxfp4-packed")),
    (".qweight", ".weight", ("gptq", "awq")),
    ("_blocks", "", ("mxfp4",)),
    ("_scale_inv", "", ("fp8",)),
    ("_scale", "", ("fp8", "mxfp4-quark")),
    (".scale", ".weight", ("fp8", "mxfp4-deepseek")),
)
_SPARE = re.compile(r"(\.weight_shape|(\.input|\.input_global|\.output|activation|\.q|\.k|\.v|\.kv)_scale)\Z")
# Gemma's routers and the mixers of streams have scales that only end as a mark does.
_NO_MARK = re.compile(r"(\.per_expert_|\brouter\.|\bhc_(attn_|ffn_|head_)?|_hc\.)scale\Z")
_OUTER = re.compile(r"(model\.|language_model\.|backbone\.)*")  # configs and files differ in these
_PATTERN_SECONDS = 1.0


def is_spare(name: str) -> bool:
    """In a quantised checkpoint: a record of a shape, or a scale for activations, which are not quantised."""
    return _SPARE.search(name) is not None


def quantised_matrices(scheme: Scheme | None, stored: Collection[str]) -> dict[str, Scheme]:
    """By their plain names. Their tensors' names decide, and the config where those fit several schemes."""
    if scheme is None:
        return {}
    found: dict[str, Scheme] = {}
    left = {name for name in stored if not (is_spare(name) or _NO_MARK.search(name) or TABLE_MODULE in name)}
    for mark, plain, packings in _MARKS:
        rules = [(name, own) for name, own in scheme.by_module if own.packing in packings]
        if rules or scheme.packing in packings:
            choice = _Rules(rules, scheme if scheme.packing in packings else rules[0][1])
            marked = {name for name in left if name.endswith(mark)}
            left -= marked
            for name in {name.removesuffix(mark) + plain for name in marked} - found.keys():
                found[name] = choice.of(name.removesuffix(".weight"))
    return found


class _Rules:
    """A module's own name goes before that of one which holds it, and that before the first pattern."""

    def __init__(self, rules: list[tuple[str, Scheme]], usual: Scheme) -> None:
        self._usual, rules = usual, rules if any(own != usual for _, own in rules) else []
        self._named = {_OUTER.sub("", name, 1): own for name, own in rules if not name.startswith("re:")}
        self._patterns = [(name[3:], own) for name, own in rules if name.startswith("re:")]

    def of(self, module: str) -> Scheme:
        holder = _OUTER.sub("", module, 1) if self._named else ""
        while holder and holder not in self._named:
            holder = holder.rpartition(".")[0]
        if holder:
            return self._named[holder]
        return next((own for pattern, own in self._patterns if _matches(pattern, module)), self._usual)


def _matches(pattern: str, module: str) -> bool:
    try:
        return regex.match(pattern, module, timeout=_PATTERN_SECONDS) is not None
    except (regex.error, TimeoutError, RecursionError) as error:
        raise StartupError(
            f"quantization_config in config.json has the pattern {reprlib.repr(pattern)}, which cannot be "
            f"matched ({error}): correct the file or --hf-overrides"
        ) from None
