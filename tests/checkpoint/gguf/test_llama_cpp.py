"""Against llama.cpp, on files that its own converter and quantiser made."""

import json
import re
import shutil
import unicodedata
from contextlib import closing
from pathlib import Path

import gguf
import pytest
import tokenizers
import torch
from huggingface_hub import hf_hub_download
from transformers import GemmaTokenizer

from rimuru.checkpoint.gguf.header import GgufFile, read_header
from rimuru.checkpoint.gguf.vocabulary import SPLITTING_RULES, GgufVocabulary
from rimuru.checkpoint.opening import open_model
from rimuru.engine.engine import Engine
from rimuru.models.registry import FAMILIES
from rimuru.records import Limits
from rimuru.text.prompts import Prompter
from rimuru.text.tokenizer import Tokenizer
from tests.support import llama_cpp
from tests.support.checkpoints import DENSE, save_tiny, use_plain_pytorch
from tests.support.deepseek_v4 import save_release
from tests.support.engines import full_logprobs, harsh_config, logprob_table, oracle_errors, run
from tests.support.gguf_files import vocabulary_of
from tests.support.speaking import allows, chat_with, object_of
from tests.support.texts import MULTILINGUAL

pytestmark = llama_cpp.needs_llama_cpp

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"  # the converter accepts only tokenizers that it knows
TEXT = "\n".join(MULTILINGUAL)
# K-quants need rows of 256, and llama.cpp has rules of its own for some families' shapes.
WIDE = {"hidden_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 2}
WIDE |= dict.fromkeys(("intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size"), 256)
DELTA = {"head_dim": 64, "linear_key_head_dim": 64, "linear_value_head_dim": 64, "linear_num_value_heads": 8}
DELTA |= {"full_attention_interval": 2}
YARN = {"rope_type": "yarn", "rope_theta": 5e4, "factor": 32.0, "original_max_position_embeddings": 128}
LATENT = {"num_key_value_heads": 4, "scoring_func": "sigmoid", "num_nextn_predict_layers": 0}
SHAPES = {
    "qwen2_moe": {"head_dim": 64, "mlp_only_layers": None},
    "mixtral": {"head_dim": 64},
    "qwen3_5_moe": DELTA,
    "qwen3_next": DELTA,
    "qwen4_exp": DELTA | {"hc_lowrank": 32},
    "granitemoehybrid": {"shared_intermediate_size": 256},
    "gpt_oss": {"head_dim": 64, "rope_parameters": YARN | {"truncate": True}},  # as llama.cpp always does
    "glm4_moe": {"num_nextn_predict_layers": 0},
    "glm4_moe_lite": LATENT | {"rms_norm_eps": 1e-6},  # which llama.cpp applies to the latents too
    "deepseek_v3": LATENT,
    "minimax_m2": {"head_dim": 64, "rotary_dim": 32, "scoring_func": "sigmoid"},
    "nemotron_h": {
        "hybrid_override_pattern": "ME*E",
        "norm_eps": 1e-5,  # as the releases have it, and the converter reads no other key
        "mamba_num_heads": 8,
        "mamba_head_dim": 64,
        "moe_latent_size": 256,
        "moe_intermediate_size": 96,  # no K-quant divides it, as none divides the releases' widths
        "moe_shared_expert_intermediate_size": 256,
    },
    "gemma4": {
        "layer_types": ["sliding_attention", "full_attention"],
        "head_dim": 64,
        "global_head_dim": 128,
    },
}


def sentencepiece_into(folder):
    trainer = pytest.importorskip("sentencepiece").SentencePieceTrainer
    trainer.train(
        sentence_iterator=iter(MULTILINGUAL),
        model_prefix=str(folder / "tokenizer"),
        model_type="bpe",
        vocab_size=640,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )


def gemmas_tokenizer_into(folder):
    """Returns its size."""
    special = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", *(f"<0x{byte:02X}>" for byte in range(256))]
    learnt = tokenizers.Tokenizer(tokenizers.models.BPE())
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=640, special_tokens=special, limit_alphabet=100)
    learnt.train_from_iterator((line.replace(" ", "▁") for line in TEXT.split("\n")), trainer)
    model = json.loads(learnt.to_str())["model"]
    GemmaTokenizer(model["vocab"], list(map(tuple, model["merges"])), add_bos_token=True).save_pretrained(
        folder
    )
    return len(model["vocab"])


def save_convertible(family, folder):
    if family == "gemma4":
        size = gemmas_tokenizer_into(folder)
        save_tiny(family, folder, **WIDE | SHAPES[family], vocab_size=size, bos_token_id=2, eos_token_id=1)
        gemmas_tokenizer_into(folder)
        config = json.loads((folder / "config.json").read_text())
        config["architectures"] = ["Gemma4ForConditionalGeneration"]
        (folder / "config.json").write_text(json.dumps(config))
        return None
    settings = WIDE | SHAPES.get(family, {}) | {"vocab_size": 640 if family == "mixtral" else 49_160}
    model = save_tiny(family, folder, **settings | {"eos_token_id": 2 * (family == "mixtral")})
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).unlink()
        if family != "mixtral":
            shutil.copy(hf_hub_download(GRANITE, name), folder)
    if family == "mixtral":
        sentencepiece_into(folder)
    if family.startswith("glm"):  # the converter looks these up
        stored = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        stored.add_special_tokens(["[gMASK]", "<|user|>", "<|observation|>", "<|endoftext|>"])
        stored.save(str(folder / "tokenizer.json"))
    config = json.loads((folder / "config.json").read_text())
    if family in DENSE:
        del config["num_experts_per_tok"]
    if family == "granitemoehybrid":  # as its releases name them
        config["layer_types"] = ["mamba", "attention"]
    if family == "qwen3_5_moe":
        config["architectures"] = ["Qwen3_5MoeForConditionalGeneration"]
    if family == "qwen4_exp":
        config["architectures"] = ["Qwen4ExpForConditionalGeneration"]
    (folder / "config.json").write_text(json.dumps(config))
    return model


@pytest.fixture(
    scope="module", params=[family for family in FAMILIES if family not in ("qwen4_exp", "deepseek_v4")]
)
def quantised(request, tmp_path_factory):
    """A file in Q4_K_M, its F32 copy, and llama.cpp's tokens and logits with that."""
    save_convertible(request.param, folder := tmp_path_factory.mktemp(request.param))
    flags = ["--no-mtp"] * (request.param in ("qwen3_5_moe", "qwen3_next"))
    path = llama_cpp.quantise(llama_cpp.convert(folder, folder / "m.gguf", *flags), "Q4_K_M")
    yield (
        {"Q4_K_M": path, "F32": (copy := llama_cpp.quantise(path, "F32"))},
        *llama_cpp.last_logits(copy, TEXT),
    )
    shutil.rmtree(folder)


@pytest.mark.real_model
@pytest.mark.parametrize("kind", ["F32", "Q4_K_M"])
def test_every_family_gives_llama_cpps_tokens_and_logits(quantised, kind):
    files, tokens, logits = quantised
    source = open_model(str(files[kind]))
    assert Tokenizer(source.tokenizer_folder()).encode(TEXT, True) == tokens
    with closing(Engine(source, harsh_config(dtype="float32", pool_memory=256 << 20))) as engine:
        (events,) = run(engine, [tokens], full_logprobs(1))
    error = (logprob_table(events)[0] - logits.log_softmax(-1)).abs().max()
    print(f"{source.spec().family} {kind}: {error:.1e} where logits spread by {logits.std():.1f}")
    assert error < 2e-3


@pytest.mark.real_model
@pytest.mark.parametrize("family", ["qwen4_exp", "nemotron_h"])
def test_the_converters_file_gives_transformers_logits(tmp_path, family):
    """This needs none of its programs, of which build 9222's do not know Flash-Next."""
    oracle, prompts = save_convertible(family, tmp_path), [[*range(100, 140), 0, 7]]
    source = open_model(str(llama_cpp.convert(tmp_path, tmp_path / "m.gguf", "--no-mtp")))
    with closing(Engine(source, harsh_config(dtype="float32", pool_memory=64 << 20))) as engine:
        assert oracle_errors(oracle, prompts, run(engine, prompts, full_logprobs(2))).max() < 1e-3


@pytest.mark.real_model
def test_the_converters_deepseek_v4_gives_transformers_logits(tmp_path):
    """It takes only the release's layout, and rounds its FP8 matrices again, to Q8_0."""
    use_plain_pytorch(
        oracle := save_release(tmp_path, vocab_size=49_160, eos_token_id=0, compress_rates=None)
    )
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(hf_hub_download(GRANITE, name), tmp_path / name)
    for name, weight in oracle.named_parameters():
        if re.search(r"(shared_experts\.\w+|[qo]_[ab]|self_attn\.kv)_proj", name):
            kind = gguf.GGMLQuantizationType.Q8_0
            weight.copy_(torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind)))
    source, prompts = open_model(str(llama_cpp.convert(tmp_path, tmp_path / "m.gguf"))), [[*range(100, 240)]]
    with closing(Engine(source, harsh_config(dtype="float32", pool_memory=64 << 20))) as engine:
        assert oracle_errors(oracle, prompts, run(engine, prompts, full_logprobs(2))).max() < 1e-3


def test_its_split_files_load(draft, tmp_path):
    whole = draft.write(tmp_path / "m.gguf")
    llama_cpp.program(
        "gguf-split", "--split-max-tensors", 20, "--no-tensor-first-split", whole, tmp_path / "p"
    )
    assert open_model(f"{tmp_path}:p").spec() == open_model(whole).spec()


@pytest.fixture(scope="module")
def unsplit_pairs():
    """Merges that were learnt across words, so that every difference between two rules shows."""
    stored = tokenizers.Tokenizer(tokenizers.models.BPE())
    stored.pre_tokenizer = as_bytes = tokenizers.pre_tokenizers.ByteLevel(False, use_regex=False)
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=900, initial_alphabet=as_bytes.alphabet())
    stored.train_from_iterator(MULTILINGUAL, trainer)
    return stored.to_str()


def tokenizer_of(path, folder):
    data = Path(path).read_bytes()
    header = read_header(GgufFile(path, len(data), lambda start, count: data[start : start + count]))
    for name, text in GgufVocabulary(header.metadata, path, 1 << 24).files().items():
        (folder / name).write_text(text)
    return Tokenizer(folder)


# Build 9222 cuts `pixtral` by Llama 3's rule. Later builds take that of `tekken`, as Rimuru does.
@pytest.mark.parametrize("pre", [pre for pre in SPLITTING_RULES if pre != "pixtral"])
def test_every_pre_tokenizer_is_llama_cpps(draft, unsplit_pairs, tmp_path, pre):
    draft.metadata |= vocabulary_of(unsplit_pairs, pre) | {"tokenizer.ggml.bos_token_id": 1}
    path = draft.write(tmp_path / "m.gguf")
    text = TEXT
    if any("Lu" in pattern for pattern in SPLITTING_RULES[pre].patterns):
        # llama.cpp departs from these published rules: it knows only ASCII's capitals, and older builds end a
        # word at a combining mark.
        unmarked = (character for character in TEXT if unicodedata.category(character)[0] != "M")
        text = "".join(unmarked).replace("ÉCOLE", "ECOLE")
    assert tokenizer_of(path, tmp_path).encode(text, True) == llama_cpp.tokens(path, text)


@pytest.mark.parametrize(
    "name", ["llama-spm", "llama-bpe", "qwen2", "qwen35", "refact", "starcoder", "gpt-2", "gemma-4"]
)
def test_published_vocabularies_give_the_tokens_that_llama_cpp_expects(tmp_path, name):
    path = llama_cpp.ROOT / "models" / f"ggml-vocab-{name}.gguf"
    tokenizer = tokenizer_of(path, tmp_path)
    separator = "\n__ggml_vocab_test__\n"
    texts = Path(f"{path}.inp").read_bytes().decode().removesuffix(separator).split(separator)
    for text, line in zip(texts, Path(f"{path}.out").read_text().splitlines(), strict=True):
        assert tokenizer.encode(text, False) == list(map(int, line.split())), text
    assert tokenizer.encode(TEXT, True) == llama_cpp.tokens(path, TEXT)


def test_gemmas_published_vocabulary_and_template_make_and_bind_a_call(tmp_path):
    tokenizer_of(path := llama_cpp.ROOT / "models" / "ggml-vocab-gemma-4.gguf", tmp_path)
    template = path.with_name("templates") / "google-gemma-4-31B-it.jinja"
    tokenizer = Tokenizer(tmp_path, {"default": template.read_text()})
    prompter = Prompter(tokenizer, Limits(262_144, 4096, 4096))
    prompt, exchange = prompter.converse(chat_with(object_of(["type"], type={"type": "string"})))
    assert prompt.tokens == llama_cpp.tokens(path, prompt.text.removeprefix("<bos>"))
    assert prompt.end_of_turn in (None, 106)
    call = '<|tool_call>call:f{type:<|"|>a "b",\n}<|"|>}<tool_call|>'
    assert allows(tokenizer, exchange.form.grammar, call)
    assert not allows(tokenizer, exchange.form.grammar, call.replace("a ", '<|"|>'))
