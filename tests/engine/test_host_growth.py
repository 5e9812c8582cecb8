"""An engine on the CPU must not grow with the variety of its steps."""

import os
import subprocess
import sys

from rimuru.utils.units import MIB
from tests.support.checkpoints import save_tiny

PROGRAM = """
import sys, psutil
from rimuru import LLM, SamplingParams

with LLM(sys.argv[1], device="cpu", dtype="bfloat16", pool_memory="8MiB", speculation=False) as llm:
    # The heap takes about 40 lengths to reach its size.
    for lengths in (range(220, 140, -1), range(140, 40, -1)):
        for length in lengths:
            llm.generate([[length] * length], SamplingParams(max_tokens=1), use_tqdm=False)
        print(psutil.Process().memory_info().rss)
"""


def test_prompts_of_new_lengths_take_no_more_ram(tmp_path):
    """In a process of its own, since torch sizes its caches once."""
    save_tiny("qwen3_moe", tmp_path)
    environment = {name: value for name, value in os.environ.items() if not name.endswith("CACHE_CAPACITY")}
    result = subprocess.run(
        [sys.executable, "-c", PROGRAM, tmp_path], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    warm, end = map(int, result.stdout.split())
    assert end - warm < 16 * MIB
