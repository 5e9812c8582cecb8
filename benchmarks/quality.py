"""What each quantisation costs: perplexity, and agreement with BF16 on the likeliest token.

Every conversation's first exchange goes through the engine as a prompt, in the model's chat template, and the
reply's tokens are scored. Float32 is there to show how far BF16's own rounding moves the figures.
"""

import argparse
import math
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import torch
from transformers import AutoTokenizer

from rimuru.checkpoint.checkpoint import Checkpoint
from rimuru.config import EngineConfig
from rimuru.engine.engine import Engine
from rimuru.quant.codecs import ROUNDINGS
from rimuru.sampling import MAX_LOGPROBS, SamplingParams
from rimuru.text.sharegpt import read_conversations

BASELINE = {"dtype": "bfloat16", "memory_policy": "resident", "enable_prefix_caching": False}
VARIANTS = {
    **{f"--quantization {name}": {"quantization": name} for name in ROUNDINGS},
    **{f"--dense-quantization {name}": {"dense_quantization": name} for name in ("int8", "fp8")},
    "--kv-cache-dtype fp8": {"kv_cache_dtype": "fp8"},
    "--dtype float32": {"dtype": "float32"},
}


class Exchange(NamedTuple):
    tokens: list[int]
    reply_at: int


class Scores(NamedTuple):
    losses: torch.Tensor  # summed over each reply, in nats
    likeliest: torch.Tensor  # at every position of every reply


def read_exchanges(path, tokenizer, count, most_tokens):
    """The file's first that leave at least half of `most_tokens` to the reply, which is cut there."""
    exchanges = []
    for turns in read_conversations(path):
        if [role for role, _ in turns[:2]] != ["user", "assistant"]:
            continue
        (_, question), (_, answer) = turns[:2]
        # Granite's template would otherwise put today's date in the prompt.
        chat = [
            {"role": "system", "content": "You are a helpful assistant."},
            {"role": "user", "content": question},
        ]
        opening = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        prompt, reply = tokenizer([opening, answer], add_special_tokens=False).input_ids
        if reply and len(prompt) <= most_tokens // 2:
            exchanges.append(Exchange((prompt + reply)[:most_tokens], len(prompt)))
        if len(exchanges) == count:
            return exchanges
    raise SystemExit(f"{path} has only {len(exchanges)} such conversations: lower --conversations")


def likeliest_token(position):
    """The lowest on a tie, as greedy decoding chooses. BF16 logits often tie."""
    return min(position.top, key=lambda entry: (-entry[1], entry[0]))[0]


def score(source, config, exchanges):
    params = SamplingParams(temperature=0, max_tokens=1, prompt_logprobs=MAX_LOGPROBS)
    losses, likeliest = [], []
    with closing(Engine(source, config)) as engine:
        for index, exchange in enumerate(exchanges):
            events = []
            engine.add(str(index), exchange.tokens, params)
            while engine.step(events.extend):
                pass
            reply = events[0].prompt_logprobs[exchange.reply_at :]
            losses.append(-sum(position.chosen for position in reply))
            likeliest += map(likeliest_token, reply)
    return Scores(torch.tensor(losses, dtype=torch.float64), torch.tensor(likeliest))


def report(name, scores, baseline, lengths):
    """The error is one standard error of the change, with whole conversations as the samples."""
    tokens, changes = lengths.sum(), scores.losses - baseline.losses
    change = changes.sum() / tokens
    error = (changes - change * lengths).std() * math.sqrt(len(lengths)) / tokens
    agreement = (scores.likeliest == baseline.likeliest).double().mean()
    perplexity = (scores.losses.sum() / tokens).exp()
    print(
        f"| {name} | {perplexity:.3f} | {change.expm1():+.2%} ± {error:.2%} | {agreement:.1%} |", flush=True
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sharegpt", type=Path, help="a JSON file of conversations in ShareGPT's form")
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--conversations", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=320, help="the most in an exchange")
    parser.add_argument("--only", default="", help="measure only the settings whose names hold this text")
    args = parser.parse_args()
    source = Checkpoint(args.model)
    tokenizer = AutoTokenizer.from_pretrained(source.tokenizer_folder())
    exchanges = read_exchanges(args.sharegpt, tokenizer, args.conversations, args.tokens)
    lengths = torch.tensor([len(tokens) - reply_at for tokens, reply_at in exchanges])
    print(f"{len(exchanges)} conversations, {int(lengths.sum())} tokens scored\n")
    print("| Setting | Perplexity | Change | Top-1 agreement |\n|---|---|---|---|", flush=True)
    limits = {"max_model_len": args.tokens + 1, "max_num_batched_tokens": args.tokens, "max_num_seqs": 1}
    baseline = None
    chosen = {name: settings for name, settings in VARIANTS.items() if args.only in name}
    for name, settings in ({"BF16": {}} | chosen).items():
        config = EngineConfig(
            device=args.device, kv_offloading_size=0, speculation=False, **limits, **BASELINE | settings
        )
        scores = score(source, config, exchanges)
        baseline = baseline or scores
        report(name, scores, baseline, lengths)


if __name__ == "__main__":
    main()
