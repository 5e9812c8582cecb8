"""llama.cpp's converter and programs, as an oracle.

RIMURU_LLAMA_CPP names a folder of its source, with the programs in build/bin.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

ROOT = Path(os.environ.get("RIMURU_LLAMA_CPP", ""))
needs_llama_cpp = pytest.mark.skipif("RIMURU_LLAMA_CPP" not in os.environ, reason="needs RIMURU_LLAMA_CPP")
EXACT = ("-ctk", "f32", "-ctv", "f32", "-fa", "off", "--no-warmup", "-t", "1")


def _run(*command, given=""):
    result = subprocess.run(list(map(str, command)), input=given.encode(), capture_output=True)
    assert result.returncode == 0, result.stderr[-3000:].decode(errors="replace")
    return result


def program(name, *arguments, given=""):
    return _run(ROOT / "build" / "bin" / f"llama-{name}", *arguments, given=given)


def convert(folder, path, *flags, kind="f32"):
    _run(sys.executable, ROOT / "convert_hf_to_gguf.py", folder, "--outfile", path, "--outtype", kind, *flags)
    return path


def quantise(path, kind, *flags):
    program(
        "quantize", "--allow-requantize", *flags, path, target := path.with_stem(f"{path.stem}-{kind}"), kind
    )
    return target


def tokens(path, text, *flags):
    flags = "--ids", "--no-escape", "--log-disable", "--stdin", *flags
    listed = program("tokenize", "-m", path, *flags, given=text)
    return json.loads(listed.stdout)


def last_logits(path, text):
    """The text's tokens, and the logits that follow them."""
    saving = "--save-logits", "--logits-output-dir", (folder := path.with_suffix(""))
    program("debug", "-m", path, "-p", text, "--no-escape", "-c", "512", *EXACT, *saving)
    (listed,), (logits,) = folder.glob("*-tokens.bin"), folder.glob(f"*{path.stem}.bin")
    return np.fromfile(listed, "<i4").tolist(), torch.from_numpy(np.fromfile(logits, "<f4"))
