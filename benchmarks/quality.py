"""What each quantisation costs: perplexity, and agreement with BF16 on the likeliest token.

Every conversation's first exchange goes through the engine as a prompt, in the model's chat template, and the
reply's tokens are scored. Float32 is there to show how far BF16's own rounding moves the figures.
"""

import argparse
import json
import math
from contextlib import closing
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
from transformers import AutoTokenizer

from rimuru.checkpoint.checkpoint import Checkpoint
from rimuru.checkpoint.quantise import CHOICES
from rimuru.config import EngineConfig
from rimuru.engine.engine import Engine
from rimuru.models.decoder import Decoder
from rimuru.sampling import SamplingParams

BASELINE = {"dtype": "bfloat16", "memory_policy": "resident", "enable_prefix_caching": False}
VARIANTS = {
    **{f"--quantization {name}": {"quantization": name} for name in CHOICES},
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
    for record in json.loads(path.read_bytes()):
        turns = record["conversations"][:2]
        if [turn["from"] for turn in turns] != ["human", "gpt"]:
            continue
        # Granite's template would otherwise put today's date in the prompt.
        chat = [
            {"role": "system", "content": "You are a helpful assistant."},
            {"role": "user", "content": turns[0]["value"]},
        ]
        opening = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        prompt, reply = tokenizer([opening, turns[1]["value"]], add_special_tokens=False).input_ids
        if reply and len(prompt) <= most_tokens // 2:
            exchanges.append(Exchange((prompt + reply)[:most_tokens], len(prompt)))
        if len(exchanges) == count:
            return exchanges
    raise SystemExit(f"{path} has only {len(exchanges)} such conversations: lower --conversations")


@torch.inference_mode()
def score(source, config, exchanges):
    """The engine gives no log-probabilities for a prompt, so this watches what its decoder computes."""
    logits, losses, likeliest = [], [], []

    def forward(model, batch, hidden, forward=Decoder.forward):
        forward(model, batch, hidden)
        own = hidden[exchange.reply_at - 1 : len(exchange.tokens) - 1]
        with batch.scratch.scope():
            logits.append(model.logits(own, own.new_empty(len(own), model.spec.vocab_size)).float().cpu())

    with closing(Engine(source, config)) as engine, mock.patch.object(Decoder, "forward", forward):
        for index, exchange in enumerate(exchanges):
            engine.add(str(index), exchange.tokens, SamplingParams(temperature=0, max_tokens=1))
            while engine.step(lambda events: None):
                pass
            (table,) = logits  # the prompt took one pass
            reply = torch.tensor(exchange.tokens[exchange.reply_at :])
            losses.append(torch.nn.functional.cross_entropy(table, reply, reduction="sum"))
            likeliest.append(table.argmax(-1))
            logits.clear()
    return Scores(torch.stack(losses).double(), torch.cat(likeliest))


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
    args = parser.parse_args()
    source = Checkpoint(args.model)
    tokenizer = AutoTokenizer.from_pretrained(source.tokenizer_folder())
    exchanges = read_exchanges(args.sharegpt, tokenizer, args.conversations, args.tokens)
    lengths = torch.tensor([len(tokens) - reply_at for tokens, reply_at in exchanges])
    print(f"{len(exchanges)} conversations, {int(lengths.sum())} tokens scored\n")
    print("| Setting | Perplexity | Change | Top-1 agreement |\n|---|---|---|---|", flush=True)
    limits = {"max_model_len": args.tokens + 1, "max_num_batched_tokens": args.tokens, "max_num_seqs": 1}
    baseline = None
    for name, settings in ({"BF16": {}} | VARIANTS).items():
        config = EngineConfig(device=args.device, kv_offloading_size=0, **limits, **BASELINE | settings)
        scores = score(source, config, exchanges)
        baseline = baseline or scores
        report(name, scores, baseline, lengths)


if __name__ == "__main__":
    main()
