"""Decoding speed on the CPU alone: Rimuru against transformers' `generate`, in one process and one dtype.

Each figure leaves the prompt out: it is the extra tokens over the extra time between a short and a long run.
The two take turns, and the median is shown.
"""

import argparse
import statistics
import time

import torch
from transformers import AutoModelForCausalLM

from rimuru import LLM, SamplingParams

PROMPT_TOKENS, SHORT, LONG = 32, 2, 34


def decode_rate(generate, requests, vocab_size):
    seconds = []
    for count in (SHORT, LONG):
        prompts = torch.randint(vocab_size, (requests, PROMPT_TOKENS))
        started = time.perf_counter()
        generate(prompts, count)
        seconds.append(time.perf_counter() - started)
    return requests * (LONG - SHORT) / (seconds[1] - seconds[0])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--gguf", metavar="FILE", help="the same model, for Rimuru to run in its place")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=args.dtype)
    llm = LLM(args.gguf or args.model, device="cpu", dtype=args.dtype, speculation=False)

    def theirs(prompts, count):
        mask = torch.ones_like(prompts)
        model.generate(
            prompts, attention_mask=mask, do_sample=False, min_new_tokens=count, max_new_tokens=count
        )

    def ours(prompts, count):
        llm.generate(
            prompts.tolist(), SamplingParams(temperature=0, max_tokens=count, ignore_eos=True), use_tqdm=False
        )

    print(f"{args.dtype}, {torch.get_num_threads()} threads; tokens a second")
    for requests in (1, 16):
        for generate in (theirs, ours):
            generate(torch.randint(model.config.vocab_size, (requests, PROMPT_TOKENS)), SHORT)
        rounds = [
            [decode_rate(each, requests, model.config.vocab_size) for each in (theirs, ours)]
            for _ in range(args.rounds)
        ]
        slow, fast = map(statistics.median, zip(*rounds, strict=True))
        print(
            f"{requests:2} requests: transformers {slow:.1f}, Rimuru {fast:.1f}, {fast / slow:.2f} times",
            flush=True,
        )


if __name__ == "__main__":
    main()
