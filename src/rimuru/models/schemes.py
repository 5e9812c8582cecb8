"""The ways in which published checkpoints are quantised, as their config.json describes them."""

import re
import reprlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from rimuru.errors import StartupError
from rimuru.models.config_values import MAX_WIDTH, ConfigValues
from rimuru.quant.codecs.blocks import Nvfp4
from rimuru.quant.codecs.integer import Int4, Int8, Integer
from rimuru.quant.codecs.minifloat import Fp4, Fp8
from rimuru.quant.codecs.planes import GROUP_MULTIPLE, Planes

_KEYS = ("quantization_config", "compression_config", "quantization")
_WHOLE_ROW = (-1, None)  # as a group size
_TITLES = {
    "bitsandbytes": "bitsandbytes",
    "gguf": "GGUF",
    "ggml": "GGUF",
    "exl2": "EXL2",
    "exl3": "EXL3",
}

_LAYER = re.compile(r"\blayers\.([0-9]{1,9})\.")
_PATTERN_SIGNS = frozenset("*+?^$()[]{}|\\")

# "mxfp4" is gpt-oss's. The FP4 packings with "packed" are those of compressed-tensors.
Fp4Packing = Literal["nvfp4-modelopt", "nvfp4-packed", "mxfp4-packed", "mxfp4-quark", "mxfp4-deepseek"]
Packing = Literal["fp8", "mxfp4", "gptq", "awq", "pack-quantized"] | Fp4Packing


@dataclass(frozen=True)
class Scheme:
    """How a matrix is stored if it is quantised. Only the tensors can say which are."""

    method: str  # as the config names it
    packing: Packing
    format: Planes | Nvfp4  # that it is converted to, with the same codes, scales and zeros
    block_rows: int = 1  # that share a scale
    zeros_less_one: bool = False
    # If the release mixes schemes: each with a module's name, or "re:" and a pattern for the start of names.
    # This scheme itself then serves the modules that none of them names.
    by_module: tuple[tuple[str, "Scheme"], ...] = field(default=(), compare=False)
    routed: Planes | Nvfp4 | None = None  # the routed experts' format, if the config gives them their own

    @property
    def bits(self) -> int:
        return self.format.bits

    @property
    def zeros(self) -> bool:
        return isinstance(self.format, Integer) and self.format.zeros


def read_scheme(config: ConfigValues) -> Scheme | None:
    """None for an unquantised checkpoint."""
    key = next((key for key in _KEYS if config.mapping(key)), None)
    if key is None:
        return None
    settings = ConfigValues(config.mapping(key))
    method = _word(settings, "quant_method", "modelopt" if settings.is_set("quant_algo") else "")
    if method not in _READERS:
        raise _refusal(scheme_title(config.mapping(key)), key)
    scheme = _READERS[method](settings.under({"num_hidden_layers": config.get("num_hidden_layers")}))
    if scheme is not None and (scheme.packing == "mxfp4") != (config.get("model_type") == "gpt_oss"):
        raise _refusal(f"{method} in a {config.get('model_type')} model", key)
    if scheme is not None and method == "fp8" and config.get("model_type") == "deepseek_v4":
        return _with_fp4_experts(scheme, config.under(config.mapping(key)))
    return scheme


def scheme_title(settings: dict[str, Any]) -> str:
    """What people call a scheme that is refused."""
    values = ConfigValues(settings)
    method = _word(values, "quant_method")
    if "load_in_4bit" in settings or "load_in_8bit" in settings:
        return "bitsandbytes"
    if not method:
        return "MLX" if {"bits", "group_size"} <= settings.keys() else "an unnamed method"
    return _TITLES.get(method, reprlib.repr(method))


def _refusal(what: str, key: str = _KEYS[0]) -> StartupError:
    return StartupError(
        f"the checkpoint is quantised with {what} ({key} in config.json), which is not supported: use the "
        "model's FP8, NVFP4, MXFP4, AutoRound, GPTQ, AWQ or compressed-tensors (W4A16, W8A16, FP8) release, "
        "a GGUF file, or the unquantised release with --quantization int8, fp8 or int4"
    )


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


def _mixed(by_module: Iterable[tuple[str, Scheme]], usual: Scheme | None = None) -> Scheme:
    """Unless the config has a `usual` scheme, that of the experts stands for the release."""
    rules = tuple(by_module)
    usual = usual or next((scheme for name, scheme in rules if "experts" in name), rules[0][1])
    return replace(usual, by_module=rules) if any(scheme != usual for _, scheme in rules) else usual


def _fp4(method: str, packing: Fp4Packing, group_size: Any) -> Scheme:
    format = Nvfp4() if packing.startswith("nvfp4") else Fp4(32)
    if group_size not in (None, format.group):
        raise _refusal(f"{packing[:5].upper()} in groups of {reprlib.repr(group_size)}")
    return Scheme(method, packing, format)


def _fp8_blocks(method: str, settings: ConfigValues, key: str) -> Scheme:
    match settings.get(key):
        case [int(rows), int(columns)] if 0 < rows <= MAX_WIDTH and columns > 0:
            return Scheme(method, "fp8", Fp8(_group(columns, "FP8")), rows)
    raise settings.invalid(key, "a block's rows and columns")


def _fp8(settings: ConfigValues) -> Scheme:
    if _word(settings, "fmt", "e4m3") not in ("e4m3", "float8_e4m3fn"):
        raise _refusal(f"FP8 of the type {reprlib.repr(settings.get('fmt'))}")
    if settings.is_set("weight_block_size"):
        return _fp8_blocks("fp8", settings, "weight_block_size")
    return Scheme("fp8", "fp8", Fp8())


def _with_fp4_experts(dense: Scheme, settings: ConfigValues) -> Scheme:
    """DeepSeek-V4's configs name the scheme of the dense matrices. Its first has no word of the experts."""
    key = "expert_dtype" if settings.is_set("expert_dtype") else "store_dtype"
    if (kind := _word(settings, key, "fp4")) not in ("fp4", "mxfp4", "fp8"):
        raise settings.invalid(key, "'fp4' or 'fp8'")
    if _word(settings, "moe_quant_algo") == "nvfp4":
        experts = _fp4("fp8", "nvfp4-modelopt", settings.get("group_size"))
    elif settings.is_set("moe_quant_algo"):
        raise settings.invalid("moe_quant_algo", "'NVFP4' or absent")
    elif kind == "fp8":
        return dense
    else:
        experts = _fp4("fp8", "mxfp4-deepseek", None)
    return replace(dense, by_module=((r"re:.*\.experts\.", experts),), routed=experts.format)


def _gptq(settings: ConfigValues) -> Scheme:
    values = settings.over({"group_size": 128, "sym": True, "desc_act": False})
    stored = _word(values, "checkpoint_format") or _word(values, "format", "gptq")
    if values.get("is_marlin_format"):
        stored = "marlin"
    if stored not in ("gptq", "gptq_v2"):
        raise _refusal(f"GPTQ in the {reprlib.repr(stored)} format")

    def scheme(own: ConfigValues) -> Scheme:
        zeros, ordered = not own.switch("sym"), own.switch("desc_act")
        format = _integers("GPTQ", own.get("bits"), own.get("group_size"), zeros, ordered)
        return Scheme("gptq", "gptq", format, zeros_less_one=stored == "gptq")

    dynamic = (
        ("re:" + pattern.removeprefix("+:"), scheme(values.under(own)))
        for pattern, own in values.mapping("dynamic").items()
        if isinstance(own, dict) and not pattern.startswith("-:")  # the others are left unquantised
    )
    return _mixed(dynamic, scheme(values))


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
    groups, by_module, usual = ConfigValues(settings.mapping("config_groups")), [], None
    for name in settings.mapping("config_groups"):
        group = ConfigValues(groups.mapping(name))
        if group.mapping("weights"):
            stored = _word(group, "format") or _word(settings, "format")
            scheme = _compressed_weights(stored, ConfigValues(group.mapping("weights")))
            targets = group.get("targets")
            if not isinstance(targets, list) or not targets:
                targets = ["Linear"]
            by_module += [(str(target), scheme) for target in targets]
            usual = usual or (scheme if "Linear" in targets else None)
    if by_module:
        return _mixed(by_module, usual)
    if settings.mapping("kv_cache_scheme"):
        return None  # plain weights, with scales for an FP8 KV cache
    raise _refusal("compressed-tensors, but with no scheme for its weights")


def _compressed_weights(stored: str, weights: ConfigValues) -> Scheme:
    method, values = "compressed-tensors", weights.over({"symmetric": True, "num_bits": 8})
    kind, strategy = (_word(values, "type", "int"), values.get("num_bits")), _word(values, "strategy")
    group_size = None if strategy in ("channel", "tensor") else values.get("group_size")
    if stored in ("nvfp4-pack-quantized", "mxfp4-pack-quantized") and kind == ("float", 4):
        return _fp4(method, "nvfp4-packed" if stored[0] == "n" else "mxfp4-packed", group_size)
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


def _modelopt(settings: ConfigValues) -> Scheme | None:
    def scheme(own: ConfigValues) -> Scheme:
        algorithm = _word(own, "quant_algo")
        if algorithm in ("nvfp4", "w4a16_nvfp4"):
            return _fp4("modelopt", "nvfp4-modelopt", own.get("group_size"))
        if algorithm == "fp8":
            return Scheme("modelopt", "fp8", Fp8())
        raise _refusal(f"NVIDIA ModelOpt's {reprlib.repr(own.get('quant_algo'))}")

    if not settings.is_set("quant_algo") and settings.is_set("kv_cache_quant_algo"):
        return None  # plain weights, with scales for an FP8 KV cache
    layers = ConfigValues(settings.mapping("quantized_layers"))
    modules = {name: ConfigValues(layers.mapping(name)) for name in settings.mapping("quantized_layers")}
    head = {name: own for name, own in modules.items() if _drafts(name, settings.get("num_hidden_layers"))}
    if _word(settings, "quant_algo") != "mixed_precision" or len(head) == len(modules):
        return scheme(settings)
    mixed = _mixed((name, scheme(own)) for name, own in modules.items() if name not in head)
    rules = list(mixed.by_module)
    for name, own in head.items():
        in_blocks = own.get("quant_algo") in ("FP8_PB_WO", "FP8_BLOCK_SCALES")
        with suppress(StartupError):  # a draft head's scheme is no reason to refuse the model
            rules.append((name, Scheme("modelopt", "fp8", Fp8(128), 128) if in_blocks else scheme(own)))
    return replace(mixed, by_module=tuple(rules))


def _drafts(module: str, layers: Any) -> bool:
    """Qwen and Nemotron keep a draft head under `mtp`, and GLM and DeepSeek after the model's last layer."""
    layer = _LAYER.search(module)
    return "mtp." in module or (layer is not None and type(layers) is int and int(layer[1]) >= layers)


def _auto_round(settings: ConfigValues) -> Scheme:
    if any(map(settings.get, ("rotation_config", "spinquant_config"))):
        raise _refusal("AutoRound's rotations")
    values = settings.over({"sym": True, "data_type": "int"})
    stored = _word(values, "packing_format", "auto_round:auto_gptq").removeprefix("auto_round").lstrip(":")

    def scheme(own: ConfigValues) -> Scheme:
        kind, bits, group_size = _word(own, "data_type"), own.get("bits"), own.get("group_size")
        if stored == "llm_compressor" and kind[:5] in ("nv_fp", "mx_fp") and bits == 4:
            return _fp4("auto-round", "nvfp4-packed" if kind[0] == "n" else "mxfp4-packed", group_size)
        if kind == "int" and stored == "auto_awq" and bits == 4:
            return Scheme("auto-round", "awq", _integers("AutoRound", bits, group_size, zeros=True))
        if kind == "int" and stored in ("auto_gptq", "gptqmodel", ""):
            format = _integers("AutoRound", bits, group_size, not own.switch("sym"))
            return Scheme("auto-round", "gptq", format, zeros_less_one=stored == "auto_gptq")
        raise _refusal(
            f"AutoRound's {reprlib.repr(bits)}-bit {reprlib.repr(kind)} in the {reprlib.repr(stored)} format"
        )

    extras = (
        ("re:.*?(?:" + name + ")" if _PATTERN_SIGNS.intersection(name) else name, scheme(values.under(own)))
        for name, own in values.mapping("extra_config").items()
        if isinstance(own, dict) and own.get("bits") not in (16, 32)  # the others are left unquantised
    )
    return _mixed(extras, scheme(values))


def _quark(settings: ConfigValues) -> Scheme:
    weights = ConfigValues(ConfigValues(settings.mapping("global_quant_config")).mapping("weight"))
    if (_word(weights, "dtype"), _word(weights, "scale_format")) != ("fp4", "e8m0"):
        raise _refusal(f"Quark's {reprlib.repr(weights.get('dtype'))}")
    if settings.mapping("layer_quant_config") or settings.mapping("layer_type_quant_config"):
        raise _refusal("Quark's schemes for single layers")
    return _fp4("quark", "mxfp4-quark", weights.get("group_size"))


_READERS: dict[str, Callable[[ConfigValues], Scheme | None]] = {
    "fp8": _fp8,
    "mxfp4": lambda settings: Scheme("mxfp4", "mxfp4", Fp4(32)),
    "gptq": _gptq,
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    **dict.fromkeys(("modelopt", "modelopt_fp4"), _modelopt),
    "auto-round": _auto_round,
    "quark": _quark,
}
