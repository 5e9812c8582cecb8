"""What a screenshot adds to the time to the first token, and whether a tower slows text. See docs/images.md.

python -m benchmarks.images standin:qwen3.5-35b-a3b --device-memory 32GiB
Flags that it does not know go to the server.
"""

import argparse
import base64
import io
import json
import random
import statistics
import time
from contextlib import ExitStack, closing

from PIL import Image, ImageDraw

from rimuru.bench.client import Endpoint
from rimuru.bench.launch import Server

WIDTH, HEIGHT = 1920, 1080
REPLY_TOKENS = 256


def screenshot(seed: int) -> dict:
    """A PNG with a column of text beside a photograph's worth of detail. No two are alike."""
    chance, image = random.Random(seed), Image.new("RGB", (WIDTH, HEIGHT), "white")
    draw = ImageDraw.Draw(image)
    for top in range(0, HEIGHT, 18):
        draw.text((8, top), chance.randbytes(70).hex(" ", 3), "black", font_size=14)
    photograph = Image.frombytes("RGB", (160, 180), chance.randbytes(160 * 180 * 3))
    image.paste(photograph.resize((640, 720)), (1260, 180))
    image.save(file := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def words(count: int, seed: int) -> str:
    """A token each, for a stand-in."""
    return " ".join(f"t{token}" for token in random.Random(seed).choices(range(8000), k=count))


def ask(endpoint: Endpoint, content: object, tokens: int = 1) -> tuple[float, float, dict]:
    """Seconds to the first token, tokens a second from there, and the usage."""
    fields = {
        "max_tokens": tokens,
        "temperature": 0,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    body = json.dumps({"messages": [{"role": "user", "content": content}], **fields}).encode()
    with closing(endpoint.connect()) as connection:
        began, times = time.perf_counter(), []
        endpoint.post(connection, "/v1/chat/completions", body)
        for event in endpoint.events(connection):
            chunk = {"choices": []} if event == b"[DONE]" else json.loads(event)
            if any(choice["delta"].get("content") for choice in chunk["choices"]):
                times.append(time.perf_counter())
            elif chunk.get("usage"):
                usage = chunk["usage"]
    return times[0] - began, (tokens - 1) / max(times[-1] - times[0], 1e-9), usage


def decoding(endpoint: Endpoint, seed: int) -> float:
    """Seconds to count a new screenshot's tokens, in which the engine has no part."""
    body = json.dumps({"messages": [{"role": "user", "content": [screenshot(seed)]}]}).encode()
    with closing(endpoint.connect()) as connection:
        began = time.perf_counter()
        endpoint.post(connection, "/tokenize", body)
        connection.getresponse().read()
    return time.perf_counter() - began


def first_tokens(endpoint: Endpoint, pairs: int) -> None:
    added = []
    for seed in range(pairs + 1):
        content = [screenshot(seed), {"type": "text", "text": words(20, seed)}]
        seeing, _, usage = ask(endpoint, content)
        reading, _, _ = ask(endpoint, words(usage["prompt_tokens"], seed))
        added += [seeing - reading] * bool(seed)  # the first also starts the process that decodes
        size = len(content[0]["image_url"]["url"]) * 3 // 4
        print(
            f"{usage['prompt_tokens']} tokens, {size} bytes: image {seeing:.3f} s, text {reading:.3f} s",
            flush=True,
        )
    again, _, usage = ask(endpoint, [*content, {"type": "text", "text": words(20, -1)}])
    decoded = statistics.median(decoding(endpoint, pairs + 1 + seed) for seed in range(3))
    print(f"A screenshot adds {statistics.median(added):.3f} s, of which {decoded:.3f} s to decode it")
    print(f"With more text after it: {again:.3f} s, {usage['prompt_tokens_details']}", flush=True)


def compare_decoding(seeing: Endpoint, blind: Endpoint, pairs: int) -> None:
    for seed in range(pairs + 1):
        rates = [ask(each, words(20, seed), REPLY_TOKENS)[1] for each in (seeing, blind)]
        print("With the tower {:.1f} tok/s, and without {:.1f}".format(*rates), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--pairs", type=int, default=5, help="after one that warms up")
    parser.add_argument(
        "--decoding",
        action="store_true",
        help="also decode text, in turns with a second server that has no tower",
    )
    args, flags = parser.parse_known_args()
    with ExitStack() as running:
        servers = []
        for more in ([], ["--language-model-only"])[: 1 + args.decoding]:
            servers.append(Server(args.model, ["--no-speculation", *flags, *more], timeout=300))
            running.callback(servers[-1].stop)
        for server in servers:
            server.wait_until_ready()
        if args.decoding:
            compare_decoding(*(server.endpoint for server in servers), args.pairs)
        first_tokens(servers[0].endpoint, args.pairs)


if __name__ == "__main__":
    main()
