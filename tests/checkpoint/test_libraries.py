"""The reader against each format's own library, which packs the matrices and says what they mean.

GPTQModel and AutoAWQ are too heavy to be dependencies, so their tests are skipped unless they are installed.
"""

import itertools
from dataclasses import dataclass

import pytest
import torch
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.support.quantised import EXPERTS, PROJECTIONS, Awq, Fp8, Gptq, Mxfp4, save_quantised
from tests.support.weights import oracle, read_all

SIZES = {"hidden_size": 256, "moe_intermediate_size": 128, "num_experts": 2, "num_hidden_layers": 1}


def check(folder, layout, family="qwen3_moe", quantised=PROJECTIONS, sizes=SIZES):
    expected = oracle(save_quantised(family, folder, layout, quantised, **sizes))
    torch.testing.assert_close(read_all(str(folder)), expected, rtol=1e-6, atol=1e-7)


def linear_of(weight):
    linear = torch.nn.Linear(*weight.shape[::-1], bias=False).requires_grad_(False)
    linear.weight.copy_(weight)
    return linear


@dataclass(frozen=True)
class TransformersFp8(Fp8):
    def pack(self, name, weight, seed):
        tensors, _ = super().pack(name, weight, seed)
        return tensors, Fp8Dequantize(None)._dequantize_one(*tensors.values(), torch.float32)


@pytest.mark.parametrize("scale_type", [torch.float32, torch.bfloat16, torch.float8_e8m0fnu])
def test_block_fp8_as_transformers_reads_it(tmp_path, scale_type):
    layout = TransformersFp8((128, 128), scale_type=scale_type)
    check(tmp_path, layout, sizes=SIZES | {"num_key_value_heads": 4})


class TransformersMxfp4(Mxfp4):
    def pack(self, name, weight, seed):
        """Any bytes will do, so nothing here comes from our packer."""
        shape, draws = (*weight.mT.shape[:2], weight.shape[1] // 32), torch.Generator().manual_seed(seed)
        blocks = torch.randint(256, (*shape, 16), dtype=torch.uint8, generator=draws)
        scales = torch.randint(110, 135, shape, dtype=torch.uint8, generator=draws)
        values = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
        return {name + "_blocks": blocks, name + "_scales": scales}, values


def test_mxfp4_as_transformers_reads_it(tmp_path):
    check(
        tmp_path, TransformersMxfp4(), "gpt_oss", EXPERTS, {"intermediate_size": 96, "num_hidden_layers": 2}
    )


class CompressedTensors:
    """One of the library's presets. It writes the config too."""

    def __init__(self, preset):
        from compressed_tensors.compressors.format import infer_module_format
        from compressed_tensors.quantization import preset_name_to_scheme

        self.scheme = preset_name_to_scheme(preset, ["Linear"])
        self.stored = infer_module_format(torch.nn.Linear, self.scheme).value

    def config(self):
        from compressed_tensors.quantization import QuantizationConfig

        config = QuantizationConfig(config_groups={"group_0": self.scheme}, format=self.stored)
        return config.model_dump(mode="json")

    def pack(self, name, weight, seed):
        from compressed_tensors.compressors import BaseCompressor
        from compressed_tensors.quantization.utils import calculate_qparams

        settings, (rows, columns) = self.scheme.weights, weight.shape
        height, width = settings.block_structure or (1, settings.group_size or columns)
        blocks = weight.view(-1, min(height, rows), columns // width, width)
        dimensions = (0, 1, 2, 3) if settings.strategy == "tensor" else (1, 3)
        scale, zero = calculate_qparams(blocks.amin(dimensions), blocks.amax(dimensions), settings)
        compressor = BaseCompressor.get_value_from_registry(self.stored)
        plain = {"weight": weight, "weight_scale": scale, "weight_zero_point": zero}
        tensors = compressor.compress(plain, self.scheme)
        values = compressor.decompress(tensors, self.scheme)["weight"]
        return {name.removesuffix("weight") + key: tensor for key, tensor in tensors.items()}, values


@pytest.mark.parametrize("preset", ["W4A16", "W4A16_ASYM", "W8A16", "FP8", "FP8_DYNAMIC", "FP8_BLOCK"])
def test_compressed_tensors(tmp_path, preset):
    pytest.importorskip("compressed_tensors")
    check(tmp_path, CompressedTensors(preset))


class CompressedFp4(CompressedTensors):
    def pack(self, name, weight, seed):
        from compressed_tensors.compressors import BaseCompressor
        from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

        settings, plain = self.scheme.weights, {"weight": weight}
        groups = weight.view(len(weight), -1, settings.group_size)
        if settings.strategy == "tensor_group":
            plain["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
        plain["weight_scale"], _ = calculate_qparams(
            groups.amin(-1), groups.amax(-1), settings, plain.get("weight_global_scale")
        )
        compressor = BaseCompressor.get_value_from_registry(self.stored)
        tensors = compressor.compress(plain, self.scheme)
        values = compressor.decompress(tensors, self.scheme)["weight"].float()
        return {name.removesuffix("weight") + key: tensor for key, tensor in tensors.items()}, values


@pytest.mark.parametrize("preset", ["NVFP4", "NVFP4A16", "MXFP4A16"])
def test_fp4_is_within_a_step_of_bfloat16_of_compressed_tensors(tmp_path, preset):
    pytest.importorskip("compressed_tensors")
    expected = oracle(save_quantised("qwen3_moe", tmp_path, CompressedFp4(preset), PROJECTIONS, **SIZES))
    torch.testing.assert_close(
        read_all(str(tmp_path)), expected, rtol=torch.finfo(torch.bfloat16).eps, atol=0
    )


@dataclass(frozen=True)
class GptqModel(Gptq):
    def pack(self, name, weight, seed):
        from gptqmodel.nn_modules.qlinear.torch import TorchLinear
        from gptqmodel.quantization import QuantizeConfig
        from gptqmodel.utils import model

        _, scales, zeros, column_groups, rounded = self.round(weight, seed)
        module = TorchLinear(self.bits, self.group, self.symmetric, self.ordered, *weight.shape[::-1])
        module.pack_original(linear_of(rounded), scales, zeros.float(), column_groups)
        if self.stored == "gptq":
            model.convert_gptq_v2_to_v1_format_module(module, QuantizeConfig(bits=self.bits))
        tensors = {name.removesuffix("weight") + key: t.clone() for key, t in module.state_dict().items()}
        if self.stored == "gptq":
            model.convert_gptq_v1_to_v2_format_module(module, self.bits, torch.int32)
        module.scales = module.scales.float()
        module.post_init()
        return tensors, module.dequantize_weight().T.float()


@pytest.mark.parametrize("stored", ["gptq", "gptq_v2"])
@pytest.mark.parametrize(("symmetric", "ordered"), list(itertools.product([True, False], repeat=2)))
@pytest.mark.parametrize(("bits", "group"), [(4, 128), (8, 32), (4, -1)])
def test_gptqmodel(tmp_path, monkeypatch, bits, group, symmetric, ordered, stored):
    pytest.importorskip("gptqmodel")
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    check(tmp_path, GptqModel(bits, group, symmetric, ordered, stored))


@dataclass(frozen=True)
class AutoAwq(Awq):
    def pack(self, name, weight, seed):
        from awq.modules.linear.gemm import WQLinear_GEMM
        from awq.utils.packing_utils import dequantize_gemm

        _, scales, zeros, _, rounded = self.round(weight, seed)
        module = WQLinear_GEMM.from_linear(linear_of(rounded), 4, self.group, scales=scales.T, zeros=zeros.T)
        values = dequantize_gemm(module.qweight, module.qzeros, module.scales.float(), 4, self.group).T
        return {name.removesuffix("weight") + key: t for key, t in module.state_dict().items()}, values


@pytest.mark.parametrize("group", [32, 128])
def test_autoawq(tmp_path, group):
    pytest.importorskip("awq")
    check(tmp_path, AutoAwq(group=group))
