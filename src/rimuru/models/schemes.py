"""The ways in which published checkpoints are quantised, as their config.json describes them."""

import reprlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from rimuru.errors import StartupError
from rimuru.models.config_values import MAX_WIDTH, ConfigValues
from rimuru.quant.codecs.integer import Int4, Int8, Integer
from rimuru.quant.codecs.minifloat import Fp4, Fp8
from rimuru.quant.codecs.planes import GROUP_MULTIPLE, Planes

_KEYS = ("quantization_config", "compression_config", "quantization")
_WHOLE_ROW = (-1, None)  # as a group size
_TITLES = {
    "bitsandbytes": "bitsandbytes",
    "gguf": "GGUF",
    "ggml": "GGUF",
    "modelopt": "NVIDIA ModelOpt",
    "exl2": "EXL2",
    "exl3": "EXL3",
}

Packing = Literal["fp8", "mxfp4", "gptq", "awq", "pack-quantized"]


@dataclass(frozen=True)
class Scheme:
    """How a matrix is stored if it is quantised. Only the tensors can say which are."""

    method: str  # as the config names it
    packing: Packing
    format: Planes  # that it is converted to, with the same codes, scales and zeros
    block_rows: int = 1  # that share a scale
    zeros_less_one: bool = False

    @property
    def bits(self) -> int:
        return self.format.bits

    @property
    def zeros(self) -> bool:
        return isinstance(self.format, Integer) and self.format.zeros


def unsupported(what: str) -> StartupError:
    return StartupError(
        f"{what}, which is not supported: use the model's FP8, GPTQ, AWQ or compressed-tensors (W4A16, "
        "W8A16, FP8) release, gpt-oss's own MXFP4, or the unquantised release with --quantization int8, fp8 "
        "or int4"
    )


def read_scheme(config: ConfigValues) -> Scheme | None:
    """None for an unquantised checkpoint."""
    key = next((key for key in _KEYS if config.mapping(key)), None)
    if key is None:
        return None
    settings = ConfigValues(config.mapping(key))
    method = _word(settings, "quant_method")
    if method not in _READERS:
        raise _refusal(scheme_title(config.mapping(key)), key)
    scheme = _READERS[method](settings)
    if scheme is not None and (scheme.packing == "mxfp4") != (config.get("model_type") == "gpt_oss"):
        raise _refusal(f"{method} in a {config.get('model_type')} model", key)
    return scheme


def scheme_title(settings: dict[str, Any]) -> str:
    """What people call a scheme that is refused."""
    values = ConfigValues(settings)
    method = _word(values, "quant_method")
    if "fp4" in _word(values, "quant_algo") or method in ("nvfp4", "modelopt_fp4"):
        return "NVFP4"
    if "load_in_4bit" in settings or "load_in_8bit" in settings:
        return "bitsandbytes"
    if "quant_algo" in settings:
        return f"{_TITLES['modelopt']} ({reprlib.repr(settings['quant_algo'])})"
    if not method:
        return "MLX" if {"bits", "group_size"} <= settings.keys() else "an unnamed method"
    return _TITLES.get(method, reprlib.repr(method))


def _refusal(what: str, key: str = _KEYS[0]) -> StartupError:
    return unsupported(f"the checkpoint is quantised with {what} ({key} in config.json)")


def _word(settings: ConfigValues, key: str, default: str = "") -> str:
    return str(settings.get(key)).lower() if settings.is_set(key) else default


def _group(size: Any, title: str) -> int:
    if size in _WHOLE_ROW:
        return 0
    if type(size) not in (int, float) or not 0 < size <= MAX_WIDTH or size % GROUP_MULTIPLE:
        raise _refusal(f"{title} in groups of {reprlib.repr(size)}, not a multiple of {GROUP_MULTIPLE}")
    return int(size)


def _integers(title: str, bits: Any, group_size: Any, zeros: bool, ordered: bool = False) -> Integer:
    if bits not in (4, 8):
        raise _refusal(f"{reprlib.repr(bits)}-bit {title}")
    group = _group(group_size, title)
    return (Int4 if bits == 4 else Int8)(group, zeros, ordered and group > 0)


def _fp8_blocks(method: str, settings: ConfigValues, key: str) -> Scheme:
    match settings.get(key):
        case [int(rows), int(columns)] if 0 < rows <= MAX_WIDTH and columns > 0:
            return Scheme(method, "fp8", Fp8(_group(columns, "FP8")), rows)
    raise settings.invalid(key, "a block's rows and columns")


def _fp8(settings: ConfigValues) -> Scheme:
    if _word(settings, "fmt", "e4m3") != "e4m3":
        raise _refusal(f"FP8 of the type {reprlib.repr(settings.get('fmt'))}")
    if settings.is_set("weight_block_size"):
        return _fp8_blocks("fp8", settings, "weight_block_size")
    return Scheme("fp8", "fp8", Fp8())


def _gptq(settings: ConfigValues) -> Scheme:
    values = settings.over({"group_size": 128, "sym": True, "desc_act": False})
    stored = _word(values, "checkpoint_format") or _word(values, "format", "gptq")
    if values.get("is_marlin_format"):
        stored = "marlin"
    if stored not in ("gptq", "gptq_v2"):
        raise _refusal(f"GPTQ in the {reprlib.repr(stored)} format")
    for pattern, own in values.mapping("dynamic").items():
        if pattern.startswith("-:") or not isinstance(own, dict):
            continue  # these modules are left unquantised
        for key in ("bits", "group_size", "sym", "desc_act"):
            if own.get(key, values.get(key)) != values.get(key):
                raise _refusal(f"GPTQ whose {key} differs for {reprlib.repr(pattern)}")
    zeros, ordered = not values.switch("sym"), values.switch("desc_act")
    format = _integers("GPTQ", values.get("bits"), values.get("group_size"), zeros, ordered)
    return Scheme("gptq", "gptq", format, zeros_less_one=stored == "gptq")


def _awq(settings: ConfigValues) -> Scheme:
    values = settings.over({"bits": 4, "group_size": 128})
    stored = _word(values, "version") or _word(values, "format", "gemm")
    if stored != "gemm":
        raise _refusal(f"AWQ in the {reprlib.repr(stored)} format")
    if values.get("bits") != 4:
        raise _refusal(f"{reprlib.repr(values.get('bits'))}-bit AWQ")
    return Scheme("awq", "awq", _integers("AWQ", 4, values.get("group_size"), zeros=True))


def _compressed_tensors(settings: ConfigValues) -> Scheme | None:
    if settings.mapping("transform_config"):
        raise _refusal("compressed-tensors' rotations")
    if _word(ConfigValues(settings.mapping("sparsity_config")), "format", "dense") != "dense":
        raise _refusal("compressed-tensors' sparse storage")
    groups, schemes = ConfigValues(settings.mapping("config_groups")), set()
    for name in settings.mapping("config_groups"):
        group = ConfigValues(groups.mapping(name))
        if group.mapping("weights"):
            stored = _word(group, "format") or _word(settings, "format")
            schemes.add(_compressed_weights(stored, ConfigValues(group.mapping("weights"))))
    if not schemes and settings.mapping("kv_cache_scheme"):
        return None  # plain weights, with scales for an FP8 KV cache
    if len(schemes) != 1:
        raise _refusal(f"{len(schemes)} compressed-tensors schemes for its weights, instead of one")
    return schemes.pop()


def _compressed_weights(stored: str, weights: ConfigValues) -> Scheme:
    method, values = "compressed-tensors", weights.over({"symmetric": True, "num_bits": 8})
    kind, strategy = (_word(values, "type", "int"), values.get("num_bits")), _word(values, "strategy")
    group_size = None if strategy in ("channel", "tensor") else values.get("group_size")
    if stored.startswith("nvfp4"):
        raise _refusal("NVFP4")
    if stored == "pack-quantized" and kind[0] == "int" and strategy in ("", "group", "channel"):
        ordered = _word(values, "actorder") in ("group", "dynamic", "true")
        format = _integers(method, kind[1], group_size, not values.switch("symmetric"), ordered)
        return Scheme(method, "pack-quantized", format)
    if stored in ("float-quantized", "naive-quantized") and kind == ("float", 8):
        if not values.switch("symmetric"):
            raise _refusal("asymmetric FP8")
        if strategy == "block":
            return _fp8_blocks(method, values, "block_structure")
        return Scheme(method, "fp8", Fp8(_group(group_size, "FP8")))
    raise _refusal(f"{method} in the {reprlib.repr(stored)} format, by {reprlib.repr(strategy or 'group')}")


_READERS: dict[str, Callable[[ConfigValues], Scheme | None]] = {
    "fp8": _fp8,
    "mxfp4": lambda settings: Scheme("mxfp4", "mxfp4", Fp4(32)),
    "gptq": _gptq,
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
}
