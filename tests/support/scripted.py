"""An engine that does what its prompt says. `python -m tests.support.scripted` is `rimuru` with that engine.

    say 1,2,3;   emits these tokens, then the end token (see `say`). Bytes that spell a tag become its token
    spell 1,2,3; likewise, but they stay bytes
    drip 1,2,3;  likewise, but slowly
    tell;        emits, as JSON, the prompt's tokens and the sampling parameters that it was given
    forever;     emits "a" up to `max_tokens`
    hold;        emits "a", and "b" and the end token once the model's folder has a file `release`
    ponder;      takes 30 steps of 0.2 s, then emits the end token
    hang;        emits "a", then never ends its next step
    queue;       stays in the queue
    prefill;     runs without ever emitting
    refuse;      is refused by `add`
    fault;       emits "a", then fails alone in the next step
    crash;       emits "a", then raises in the next step

The last such order in a prompt counts. Files in the model's folder steer its start:
`fail` holds the message of a `StartupError`, and loading lasts for as long as `loading` exists.
While `taken` exists it cannot wake.
With `remember`, a prompt's cached tokens are those that it shares with the prompt before.
`keep_alive` holds the seconds between keep-alives, and `stall` those for which a client may stall.
"""

import dataclasses
import functools
import itertools
import json
import math
import operator
import re
import sys
import time
from pathlib import Path

import httpx

from rimuru.errors import RequestError, SleepError, StartupError
from rimuru.records import (
    HOLDERS,
    LANES,
    MODEL_FAULT,
    DraftCounts,
    EngineStats,
    Limits,
    Logprobs,
    Refused,
    TokenEvent,
)
from rimuru.utils.progress import tracking
from tests.support.serving import launched

# Ids 0 to 255 are the bytes, and the words follow. The ids after EOS are the model's padding.
WORDS = [b"red E", b"ND", b"! blue", b"\xf0\x9f"]
BOS, EOS = 260, 261
CACHED_TOKENS = 2  # of every prompt
LIMITS = Limits(vocab_size=270, max_model_len=1 << 17, pool_tokens=1 << 16)
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{% if message.role == 'system' and not loop.first %}"
    "{{ raise_exception('system comes first') }}{% endif %}"
    "[{{ message.role }}]{{ message.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{{ opening }}{% endif %}"
)
_ORDERS = "say|spell|drip|tell|forever|hold|ponder|hang|queue|prefill|refuse|fault|crash"


def save_tokenizer(folder, template=TEMPLATE, special=(), plain=(), words=()):
    """One that starts a text with BOS, as does the template.

    Up to eight `special` and `plain` markers follow EOS. `words` follow the padding: only `say` uses them.
    """
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    character = bytes_to_unicode()
    pieces = [bytes([byte]) for byte in range(256)] + WORDS
    vocabulary = {"".join(character[byte] for byte in piece): index for index, piece in enumerate(pieces)}
    if words:
        unused = [f"<unused {index}>" for index in range(LIMITS.vocab_size)]
        vocabulary |= zip(
            ["<s>", "</s>", *special, *plain, *unused], range(BOS, LIMITS.vocab_size), strict=False
        )
        for word in words:
            vocabulary.setdefault("".join(character[byte] for byte in word.encode()), len(vocabulary))
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>", *special])
    tokenizer.add_tokens(list(plain))
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    if template:
        (folder / "chat_template.jinja").write_text(template)
    return folder


def tokens_of(*parts):
    """An id stands for itself, one of `WORDS` for its token, and any other text for its bytes."""
    tokens = []
    for part in parts:
        raw = part.encode() if isinstance(part, str) else part
        tokens += [raw] if isinstance(raw, int) else [256 + WORDS.index(raw)] if raw in WORDS else raw
    return tokens


def say(*parts):
    return f"say {','.join(map(str, tokens_of(*parts)))};"


def user(content):
    return [{"role": "user", "content": content}]


def events(response):
    """The JSON events of a stream, which must end properly."""
    assert response.status_code == 200
    assert response.headers["content-type"].startswith("text/event-stream")
    *chunks, done, rest = response.text.replace(": keep-alive\n\n", "").split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    assert all(chunk.startswith("data: ") for chunk in chunks)
    return [json.loads(chunk.removeprefix("data: ")) for chunk in chunks]


def named_events(response):
    """The events of a stream that names each after its type."""
    assert response.status_code == 200
    assert response.headers["content-type"].startswith("text/event-stream")
    *chunks, rest = response.text.split("\n\n")
    pairs = [re.fullmatch("event: (.*)\ndata: (.*)", chunk).groups() for chunk in chunks]
    bodies = [json.loads(data) for _, data in pairs]
    assert (rest, [name for name, _ in pairs]) == ("", [body["type"] for body in bodies])
    return bodies


def client_of(server, **headers):
    return httpx.Client(base_url=server.url, headers=headers, trust_env=False, timeout=30)


def launched_scripted(folder, *flags, **options):
    flags = ["--served-model-name", "scripted", *flags]
    return launched(folder, *flags, module="tests.support.scripted", **options)


class ScriptedSource:
    def __init__(self, folder, revision=None, overrides=None):
        self.name = folder

    def spec(self):
        """The scripted engine has no shapes."""

    def tokenizer_folder(self):
        return Path(self.name)


class ScriptedEngine:
    limits = LIMITS

    def __init__(self, source, config):
        folder = source.tokenizer_folder()
        if (folder / "fail").exists():
            raise StartupError((folder / "fail").read_text())
        with tracking("Loading experts", 8) as advance:
            while (folder / "loading").exists():
                advance(2)
                time.sleep(0.02)
        self.config, self.folder = config, folder
        if config.max_model_len:
            self.limits = Limits(LIMITS.vocab_size, config.max_model_len, config.max_model_len)
        self.previous = [] if (folder / "remember").exists() else None
        self.running = {}
        self.waiting = set()
        self.paused = {}
        self.steps = 0
        self.closed = self.is_asleep = False

    def add(self, request_id, prompt, params, images=()):
        text = bytes(token for token in prompt if token < 256).decode(errors="ignore")
        orders = re.findall(rf"({_ORDERS}) ?([\d,]*);", text)
        order, argument = orders[-1] if orders else ("forever", "")
        if order == "refuse":
            raise RequestError("the engine refuses", param="prompt")
        if order == "queue":
            self.waiting.add(request_id)
        else:
            cached = CACHED_TOKENS
            if self.previous is not None:
                cached = sum(itertools.takewhile(bool, map(operator.eq, self.previous, prompt[:-1])))
                self.previous = prompt
            self.running[request_id] = _events(
                request_id, order, argument, list(prompt), params, cached, self.folder
            )

    def abort(self, request_id):
        self.running.pop(request_id, None)
        self.paused.pop(request_id, None)
        self.waiting.discard(request_id)

    def pause(self, request_id, paused):
        source, target = (self.running, self.paused) if paused else (self.paused, self.running)
        if request_id in source:
            target[request_id] = source.pop(request_id)

    def step(self, emit, on_admission=None):
        if self.is_asleep or not self.running:
            return False
        self.steps += 1
        emitted = [event for script in self.running.values() if (event := next(script))]
        for event in emitted:
            if isinstance(event, Refused):
                emit(event)
            if isinstance(event, Refused) or event.finish_reason:
                del self.running[event.request_id]
        if tokens := [event for event in emitted if isinstance(event, TokenEvent)]:
            emit(tokens)
        return True

    def peek(self):
        """It has no experts."""

    def sleep(self, level, emit, owns_process=False):
        assert self.config.enable_sleep_mode
        self.is_asleep = True

    def wake_up(self):
        if self.is_asleep and (self.folder / "taken").exists():
            raise SleepError("its memory is taken")
        self.is_asleep = False

    def stats(self):
        return EngineStats(
            running=len(self.running),
            waiting=len(self.waiting),
            kv_usage=0.25,
            pool_bytes={holder: 1024 * index for index, holder in enumerate(HOLDERS)},
            host_tier_bytes=4096,
            disk_read_bytes=8192,
            drafts=DraftCounts(spans=5, tokens=12, accepted=(4, 3)),
            steps=self.steps,
            preemptions=3,
            expert_uses={lane: 10 * index for index, lane in enumerate(LANES)},
            busy_seconds={"step": 1.5},
            is_asleep=self.is_asleep,
        )

    def close(self):
        self.closed = True


@functools.cache
def _tags(folder):
    added = json.loads((folder / "tokenizer.json").read_text())["added_tokens"]
    return {",".join(map(str, each["content"].encode())): each["id"] for each in added if each["id"] > EOS}


def _with_tags(argument, folder):
    for spelt, token in _tags(folder).items():
        argument = re.sub(rf"\b{spelt}\b", str(token), argument)
    return argument


def _events(request_id, order, argument, prompt, params, cached, folder):
    """One event, or None, for each step."""
    while order == "prefill":
        time.sleep(0.002)
        yield None
    for _ in range(30 if order == "ponder" else 0):
        time.sleep(0.2)
        yield None
    if order in ("hold", "hang", "fault", "crash"):
        yield TokenEvent(request_id, ord("a"), None, None)
    while order == "hang" or (order == "hold" and not (folder / "release").exists()):
        time.sleep(0.01)
        if order == "hold":
            yield None
    if order in ("fault", "crash"):
        if order == "fault":
            yield Refused(request_id, "the logits are not finite", None, MODEL_FAULT)
        raise RuntimeError("scripted crash")
    if order == "hold":
        script = b"b"
    elif order in ("say", "spell", "drip", "ponder"):
        script = map(
            int, filter(None, (argument if order == "spell" else _with_tags(argument, folder)).split(","))
        )
    elif order == "tell":
        script = json.dumps({"prompt": prompt, **dataclasses.asdict(params)}).encode()
    else:
        script = itertools.repeat(ord("a"))
    ends = {*(params.stop_token_ids or ()), *(() if params.ignore_eos else [EOS])}
    for count, token in enumerate(itertools.chain(script, itertools.repeat(EOS)), start=1):
        top = [(ord("x"), -0.25), (token, -2.0), (LIMITS.vocab_size - 1, -math.inf)]
        logprobs = None if params.logprobs is None else Logprobs(-2.0, 2, top[: params.logprobs])
        reason = "stop" if token in ends else "length" if count == params.max_tokens else None
        if order == "drip":
            time.sleep(0.02)
        elif order == "forever" and (params.max_tokens is None or params.max_tokens > 10_000):
            time.sleep(0.002)  # a reply without end would otherwise flood the test
        scored = None
        if count == 1 and params.prompt_logprobs is not None:
            scored = [None] + [Logprobs(-3.0, 5, top[: params.prompt_logprobs])] * (len(prompt) - 1)
        yield TokenEvent(request_id, token, logprobs, reason, cached, scored)


if __name__ == "__main__":
    from rimuru.cli import main, serve
    from rimuru.server import delivery, listener
    from tests.support import scripted  # under its own name, by which the engine's process finds the classes

    serve.open_source, serve.open_engine = scripted.ScriptedSource, scripted.ScriptedEngine
    if (hurry := Path(sys.argv[2], "keep_alive")).exists():
        delivery.KEEP_ALIVE_SECONDS = float(hurry.read_text())
    if (hurry := Path(sys.argv[2], "stall")).exists():
        listener.STALL_SECONDS = float(hurry.read_text())
    sys.exit(main.main())
