"""A damaged checkpoint is served or refused with a message. Nothing else comes out."""

import contextlib
import functools
import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rimuru.checkpoint.checkpoint import Checkpoint
from rimuru.checkpoint.file_names import CONFIG, INDEX, SINGLE_FILE
from rimuru.checkpoint.safetensors.headers import read_headers
from rimuru.checkpoint.sampling_defaults import read_sampling_defaults
from rimuru.config import EngineConfig
from rimuru.engine.engine import Engine
from rimuru.errors import RequestError, StartupError
from rimuru.models.registry import FAMILIES
from rimuru.records import Limits
from rimuru.sampling import SamplingParams
from rimuru.text.prompts import Prompter
from rimuru.text.tokenizer import Tokenizer
from rimuru.utils.units import MIB
from tests.fuzzing.mutations import examples, mutated, spliced
from tests.support.checkpoints import save_tiny
from tests.support.quantised import Awq, Fp8, Gptq, Mxfp4, PackQuantized, save_quantised
from tests.support.scripted import user

SMALL = {"num_hidden_layers": 2, "num_experts_per_tok": 1}
QWEN = SMALL | {"moe_intermediate_size": 64, "num_experts": 2}
MODELS = {
    "plain": functools.partial(save_tiny, "qwen3_moe", **QWEN),
    "nested hybrid": functools.partial(save_tiny, "qwen3_5_moe", **QWEN),
    "mamba": functools.partial(save_tiny, "granitemoehybrid", **SMALL),
    "mxfp4": functools.partial(
        save_quantised,
        "gpt_oss",
        layout=Mxfp4(),
        quantised=r"experts\.\w+_proj$",
        intermediate_size=64,
        **SMALL,
    ),
    **{
        name: functools.partial(save_quantised, "qwen3_moe", layout=layout, **QWEN)
        for name, layout in {
            "gptq": Gptq(ordered=True),
            "awq": Awq(),
            "fp8": Fp8(),
            "compressed": PackQuantized(),
        }.items()
    },
}
CONFIG_KEYS = sorted(
    {key for family in FAMILIES.values() for key in family.DEFAULTS}
    | {"rope_scaling", "text_config", "quantization_config", "compression_config", "torch_dtype", "dynamic"}
)
TOKENIZER_KEYS = ["chat_template", "added_tokens_decoder", "bos_token", "extra_special_tokens", "top_k"]


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    @functools.cache
    def save(name):
        MODELS[name](folder := tmp_path_factory.mktemp("fuzzed"))
        generate(folder)  # or every example could be refused for one reason
        converse(folder)
        return folder

    return save


def generate(folder):
    config = EngineConfig(device="cpu", pool_memory=4 * MIB, max_model_len=8, max_num_batched_tokens=8)
    with contextlib.closing(Engine(Checkpoint(str(folder)), config)) as engine:
        engine.add("0", [0, 0], SamplingParams(max_tokens=1))
        while engine.step(lambda events: None):
            pass


def converse(folder):
    Checkpoint(str(folder)).end_tokens()
    read_sampling_defaults(folder)
    prompter = Prompter(Tokenizer(folder), Limits(vocab_size=300, max_model_len=99, pool_tokens=99))
    prompter.decode(prompter.chat(user("the river é"), {}).tokens + prompter.completion("a b").tokens)


@contextlib.contextmanager
def holding(path, content):
    original = path.read_bytes()
    path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    try:
        with contextlib.suppress(StartupError):
            yield
    finally:
        path.write_bytes(original)


@pytest.mark.parametrize("model", MODELS)
@examples(25)
@given(data=st.data())
def test_config(folder_of, model, data):
    path = folder_of(model) / CONFIG
    config = json.loads(path.read_bytes())
    if "quantization_config" in config and data.draw(st.booleans()):
        config["quantization_config"] = data.draw(mutated(config["quantization_config"]))
    else:
        config = data.draw(mutated(config, CONFIG_KEYS))
    with holding(path, config):
        generate(path.parent)


@st.composite
def reinterpreted(draw, header):
    """One tensor's bytes under another type, shape or name, so that the header itself stays sound."""
    name = draw(st.sampled_from(sorted(header.keys() - {"__metadata__"})))
    start, end = header[name]["data_offsets"]
    dtype, size = draw(
        st.sampled_from([("F32", 4), ("I32", 4), ("F16", 2), ("U8", 1), ("F8_E4M3", 1), ("I64", 8)])
    )
    shape, count = header[name]["shape"], (end - start) // size
    shape = draw(
        st.sampled_from([shape, shape[::-1], [*shape, 1], [count], [1, count], [1], [], [0], [0, 1 << 62]])
    )
    entry = {"dtype": dtype, "shape": shape, "data_offsets": [start, start + size * math.prod(shape)]}
    new_name = draw(
        st.just(name) | spliced(name, ["", ".", "0", "9" * 5000, "\N{SUPERSCRIPT TWO}", "\ud800"])
    )
    return {key: value for key, value in header.items() if key != name} | {new_name: entry}


@pytest.mark.parametrize("model", MODELS)
@examples(25)
@given(data=st.data())
def test_safetensors_header(folder_of, model, data):
    path = folder_of(model) / SINGLE_FILE
    content = path.read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:end])
    text = json.dumps(data.draw(reinterpreted(header) | mutated(header))).encode()
    with holding(path, len(text).to_bytes(8, "little") + text + content[end:]):
        generate(path.parent)


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    MODELS["gptq"](folder := tmp_path_factory.mktemp("indexed"))
    shard = (folder / SINGLE_FILE).rename(folder / "a.safetensors")
    (folder / INDEX).write_text(json.dumps({"weight_map": dict.fromkeys(read_headers([shard]), shard.name)}))
    generate(folder)
    return folder / INDEX


@examples(60)
@given(data=st.data())
def test_index(index, data):
    original = index.read_bytes()
    with holding(index, data.draw(mutated(json.loads(original)) | spliced(original))):
        Checkpoint(str(index.parent)).open().close()


@pytest.mark.parametrize(
    "file", ["tokenizer.json", "tokenizer_config.json", "generation_config.json", CONFIG]
)
@examples(30)
@given(data=st.data())
def test_what_the_http_process_reads(folder_of, file, data):
    folder = folder_of("plain")
    content = data.draw(mutated(json.loads((folder / file).read_bytes()), TOKENIZER_KEYS))
    with holding(folder / file, content), contextlib.suppress(RequestError):
        converse(folder)
