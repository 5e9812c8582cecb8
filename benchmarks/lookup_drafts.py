"""What n-gram lookup saves and wastes on real weights: a pasted file with a small edit, and ordinary chat.

Replies are greedy, one at a time. Without drafts, a reply takes one step and one computed row for each token.
"""

import argparse
import time
from pathlib import Path

from rimuru import LLM, SamplingParams
from rimuru.text.sharegpt import read_conversations
from rimuru.utils import host_cpus

MOST_PROMPT_CHARACTERS = 600


def measure(llm, what, prompts, max_tokens):
    engine, params = llm._engine, SamplingParams(temperature=0, max_tokens=max_tokens)
    before, started = engine.stats(), time.perf_counter()
    replies = [llm.chat([{"role": "user", "content": each}], params, use_tqdm=False)[0] for each in prompts]
    after, seconds = engine.stats(), time.perf_counter() - started
    tokens = sum(len(reply.outputs[0].token_ids) for reply in replies)
    drafted = after.drafts.tokens - before.drafts.tokens
    wasted = drafted - sum(after.drafts.accepted) + sum(before.drafts.accepted)
    steps = after.steps - before.steps
    print(
        f"{what}: {tokens} tokens in {steps} steps ({steps / tokens:.0%}) and {seconds:.1f} s; "
        f"{drafted} drafts, {wasted} wrong, so {wasted / tokens:.1%} more tokens computed",
        flush=True,
    )
    return [reply.outputs[0].text for reply in replies]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", help="conversations in ShareGPT's format")
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--chats", type=int, default=8)
    parser.add_argument("--compare", action="store_true", help="also run without drafts")
    args = parser.parse_args()
    source = Path(host_cpus.__file__).read_text()
    edit = f"```python\n{source}```\n\nRepeat this whole file exactly, but begin it with the comment # CPUs."
    openings = (turns[0][1] for turns in read_conversations(args.dataset) if turns[0][0] == "user")
    chats = [each for each in openings if len(each) <= MOST_PROMPT_CHARACTERS][: args.chats]
    llm = LLM(args.model, device="cpu", enable_prefix_caching=False)
    rewritten = measure(llm, "rewrite", [edit], 512)
    measure(llm, "chat", chats, 192)
    if args.compare:
        llm._engine.speculator.settings = None
        print("The same text:", measure(llm, "rewrite without drafts", [edit], 512) == rewritten)


if __name__ == "__main__":
    main()
