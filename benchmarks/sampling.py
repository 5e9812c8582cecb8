"""Times the sampler alone, and a bystander's tokens beside 128 choices with a slow grammar.

python -m benchmarks.sampling
"""

import random
import tempfile
import time
from array import array
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import torch

from rimuru import SamplingParams, StructuredOutputsParams
from rimuru.checkpoint.checkpoint import Checkpoint
from rimuru.config import EngineConfig
from rimuru.engine.engine import Engine
from rimuru.engine.sample.sampler import Sampler
from rimuru.kernels.backend import load_kernels
from rimuru.scheduler.plan import Span
from tests.support.checkpoints import save_tiny
from tests.support.families import FAMILIES
from tests.support.scripted import EOS

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
VOCABULARY = 151_936
CUTS = {"no cut": {}, "top-p": {"top_p": 0.95}, "top-k and top-p": {"top_k": 20, "top_p": 0.95}}


def draw_seconds(rows, params):
    model = SimpleNamespace(device=DEVICE, dtype=torch.bfloat16, spec=SimpleNamespace(vocab_size=VOCABULARY))
    sampler = Sampler(model, rows, None, load_kernels("gpu" if DEVICE.type == "cuda" else "reference"))
    logits = torch.randn(rows, VOCABULARY, device=DEVICE).bfloat16()
    spans = [Span("", 0, [0], 0, array("i"), params, row) for row in range(rows)]
    repeats, times = 100 if DEVICE.type == "cuda" else 1, []
    for _ in range(3):
        started = time.perf_counter()
        for _ in range(repeats):
            sampler._draw(logits, spans, {}, sampler.sampled)
        sampler.sampled.cpu()
        times.append((time.perf_counter() - started) / repeats)
    return min(times)


def bystander_seconds(engine, form):
    times, others = [], []

    def emit(events):
        for event in events:
            (times if event.request_id == "bystander" else others).append(time.perf_counter())

    endless = {"temperature": 0, "ignore_eos": True}
    for choice in range(128):
        engine.add(str(choice), [1], SamplingParams(**endless, max_tokens=2000, structured_outputs=form))
    while len(others) < 400:
        engine.step(emit)
    engine.add("bystander", [1], SamplingParams(**endless, max_tokens=41))
    while len(times) < 41:
        engine.step(emit)
    for choice in range(128):
        engine.abort(str(choice))
    return (times[-1] - times[0]) / 40


def main():
    for rows in (1, 16):
        for name, cut in CUTS.items():
            unseeded, seeded = (draw_seconds(rows, SamplingParams(seed=seed, **cut)) for seed in (None, 0))
            print(f"{rows:2} rows, {name}: {unseeded * 1e3:.3f} ms unseeded, {seeded * 1e3:.3f} ms seeded")
    rng = random.Random(0)
    words = sorted({"".join(rng.choices("abcdefghijklmnopqrstuvwxyz ", k=4)) for _ in range(19_700)})
    with tempfile.TemporaryDirectory() as folder:
        save_tiny("qwen3_moe", folder, vocab_size=20_000, eos_token_id=EOS, max_position_embeddings=4096)
        FAMILIES["qwen3"].save(Path(folder), words)
        with closing(
            Engine(Checkpoint(folder), EngineConfig(dtype="float32", pool_memory=1 << 28, speculation=False))
        ) as engine:
            slow = StructuredOutputsParams(grammar="start: ch+\nch: /./")
            for name, form in (("no grammar", None), ("a slow grammar", slow)):
                print(f"A bystander's token beside {name}: {bystander_seconds(engine, form) * 1e3:.1f} ms")


if __name__ == "__main__":
    main()
