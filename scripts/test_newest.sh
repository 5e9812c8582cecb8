#!/usr/bin/env bash
# Tests what `pip install` gives users: the wheel, with the newest transformers and huggingface-hub that
# pyproject.toml allows. Torch and the test tools are borrowed from .venv. Arguments replace the list of tests.
set -euo pipefail
cd "$(dirname "$0")/.."
unset PYTHONPATH PYTHONDONTWRITEBYTECODE
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

packages='import sysconfig; print(sysconfig.get_path("purelib"))'
python=$scratch/venv/bin/python
.venv/bin/python -m venv --without-pip "$scratch/venv"
.venv/bin/python -c "$packages" >"$("$python" -c "$packages")/borrowed.pth"

# From a copy, since setuptools would reuse an old build folder. No test here needs the compiled kernels.
mkdir "$scratch/source"
cp -r src pyproject.toml setup.py MANIFEST.in README.md "$scratch/source"
CC=false CXX=false "$python" -m pip wheel -q --no-deps --no-build-isolation -w "$scratch" "$scratch/source"
"$python" -m pip install -q --no-compile --no-deps --ignore-installed "$scratch"/*.whl
"$python" -m pip install -q --no-compile --upgrade "$scratch"/*.whl transformers huggingface-hub tokenizers
"$python" - <<'END'
import sys
from importlib.metadata import version

import rimuru

assert rimuru.__file__.startswith(sys.prefix), f"{rimuru.__file__} is not the wheel's"
print(*(f"{name} {version(name)}" for name in ("transformers", "huggingface-hub", "tokenizers")), sep=", ")
END

if [ $# = 0 ]; then
    set -- tests/checkpoint/test_{files,hub,overrides,untrusted,weights}.py \
        tests/text/test_{detokenizer,markup,prompts,templates,tokenizer_files}.py
    # A kernel's shared memory differs between Triton's versions.
    if [ "${RIMURU_TEST_WHOLE:-}" = 1 ] && [ "$(uname)" = Linux ]; then
        "$python" -m pip install -q --no-compile --upgrade triton
        set -- "$@" tests/kernels/test_backends.py
    fi
fi
"$python" -m pytest -q -rfEs -p no:cacheprovider "$@"
