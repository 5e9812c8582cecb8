"""A codec is named nowhere but in its own files and their registries."""

import ast
import re
from importlib import import_module
from pathlib import Path

import pytest

import rimuru
from rimuru.kernels.reference.codecs import REFERENCES
from rimuru.quant.codecs import ROUNDINGS
from rimuru.quant.formats import Format

ROOT = Path(rimuru.__file__).parent
# Which codec holds each scheme, how its tensors come apart, stand-ins, known releases and vLLM's names.
SCHEMES = {
    "models/schemes.py",
    "checkpoint/safetensors/unpacking.py",
    "checkpoint/safetensors/draft_head.py",
    "checkpoint/standin/specs.py",
    "plan/known.py",
    "vllm_settings.py",
}
# Here "fp8" is a type of KV cache, or a way to pack tensors in a file.
OTHER_FP8 = {"config.py", "checkpoint/safetensors/mixing.py", "checkpoint/safetensors/packing.py"}


def codecs(base=Format):
    for codec in base.__subclasses__():
        yield from [codec] * ("code" in vars(codec)) + list(codecs(codec))


for module in (ROOT / "quant/codecs").glob("[a-z]*.py"):
    import_module(f"rimuru.quant.codecs.{module.stem}")
CODES = {codec.code for codec in codecs()}


def mentions(source):
    """Imports that reach past a registry, and strings that are a codec's name."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            names = (f"{getattr(node, 'module', '')}.{alias.name}" for alias in node.names)
            yield from (
                name
                for name in names
                if re.search(r"\.codecs\.(?!read\.|dequantised$|write_ggml$)[a-z]", name)
            )
        elif isinstance(node, ast.Constant) and node.value in CODES:
            yield node.value


def outside_codecs(pattern):
    paths = (path.relative_to(ROOT) for path in ROOT.glob(pattern))
    return {str(path): (ROOT / path).read_text() for path in paths if "codecs" not in path.parts}


def test_no_python_names_a_codec_but_its_own_and_the_tables_of_schemes():
    found = {
        (path, mention)
        for path, source in outside_codecs("**/*.py").items()
        for mention in mentions(source)
        if path not in SCHEMES and not (mention == "fp8" and path in OTHER_FP8)
    }
    assert found == set()


@pytest.mark.parametrize(
    "source",
    [
        "from rimuru.quant.codecs.integer import Int4",
        "from rimuru.kernels.gpu.codecs import planes",
        "import rimuru.kernels.reference.codecs.minifloat",
        "fast = format.code == 'fp4'",
    ],
)
def test_a_mention_is_found_however_it_is_spelt(source):
    assert list(mentions(source))


def test_no_cpp_names_a_codec_but_its_own():
    sources = outside_codecs("kernels/native/csrc/**/*.[hc]*")
    names = re.compile(rf"(?<!u)({'|'.join(CODES)})(?!_t)|codecs/(?!registry|ggml_types)", re.IGNORECASE)
    assert len(sources) > 20
    assert [path for path, source in sources.items() if names.search(source)] == []


def test_every_codec_is_in_every_registry():
    pytest.importorskip("triton")
    from rimuru.kernels.gpu.codecs import READS

    native = "".join(path.read_text() for path in (ROOT / "kernels/native/csrc/codecs").glob("*.h"))
    in_cpp = {name for line in re.findall(r"kName = .*", native) for name in re.findall(r'"(\w+)"', line)}
    assert CODES == REFERENCES.keys() == READS.keys() == in_cpp >= ROUNDINGS.keys()
