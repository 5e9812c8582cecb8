"""What the soak's clients ask, and how they read, leave and come back."""

import asyncio
import json
import random
from collections import deque
from typing import NamedTuple

from benchmarks.soak.reference import ALTERNATIVES, Answer
from rimuru.sampling import SamplingParams

LONGEST_PROMPT = 1400
KEYS = {name: f"{name}-key-of-the-soak" for name in ("ann", "ben", "cai")}
_VOCABULARY = 290  # without the special tokens


class Failure(Exception):
    """The server did something wrong."""


class Visit(NamedTuple):
    body: dict
    caller: str = "ann"
    # A client that leaves does so at the first of these.
    leaves_after_seconds: float | None = None
    leaves_after_tokens: int | None = None


class Visits:
    """Short and long prompts, some that share a system prompt, and later turns of earlier conversations."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        # A hybrid caches no prefix under 512 tokens.
        self._systems = deque((self.text(540, 800) for _ in range(2)), maxlen=2)
        self._histories = deque(maxlen=4)

    def text(self, shortest, longest):
        return self.random.choices(range(_VOCABULARY), k=self.random.randint(shortest, longest))

    def remember(self, answer):
        if 512 < len(history := answer.prompt + answer.tokens) < LONGEST_PROMPT - 200:
            self._histories.append(history)

    def next(self, growing=False):
        """Many that are `growing` are admitted together and then outgrow the pool, so some are preempted."""
        draw = self.random
        prompt = self.text(40, 140) if growing else self._prompt()
        # Each caller has its own cached prefixes, so a text mostly comes from the same one.
        caller = list(KEYS)[prompt[0] % len(KEYS)] if draw.random() < 0.9 else draw.choice(list(KEYS))
        reply = draw.randint(*(80, 160) if growing else draw.choice(((1, 8), (8, 40), (40, 160))))
        fields = {"stream": draw.random() < 0.7, "temperature": draw.choice((0, 1))}
        if fields["temperature"]:
            fields |= {"seed": draw.getrandbits(32), "n": draw.choice((1, 1, 1, 2))}
        if draw.random() < 0.25:  # a reply in three tokens repeats itself, which gives lookup its matches
            fields["logit_bias"] = dict.fromkeys(self.text(3, 3), 30)
        if draw.random() >= 1 / 3:
            return Visit(body(prompt, reply, **fields), caller)
        unwanted = body(prompt, 500, **fields)
        if fields["stream"] and draw.random() < 0.6:
            return Visit(unwanted, caller, leaves_after_tokens=reply)
        return Visit(unwanted, caller, leaves_after_seconds=10 ** draw.uniform(-2.5, -0.3))

    def _prompt(self):
        draw = self.random
        kind = draw.choices(("tiny", "short", "long", "shared", "turn"), (2, 8, 1, 4, 2))[0]
        if kind == "turn" and self._histories:
            return draw.choice(self._histories) + self.text(1, 200)
        if kind in ("shared", "turn"):
            if draw.random() < 0.02:
                self._systems.append(self.text(540, 1100))
            return draw.choice(self._systems) + self.text(0, 100)
        return self.text(*{"tiny": (1, 4), "short": (5, 200), "long": (200, LONGEST_PROMPT)}[kind])


def body(prompt, reply_tokens, **fields):
    defaults = {"stream": False, "n": 1, "temperature": 0, "logit_bias": {}}
    defaults |= {"ignore_eos": True, "logprobs": ALTERNATIVES}
    return defaults | {"prompt": prompt, "max_tokens": reply_tokens} | fields


class Client:
    def __init__(self, http, token_ids):
        """`token_ids` is by the names that tokens have in log-probabilities."""
        self._http, self._token_ids = http, token_ids

    async def pay(self, visit):
        """Returns an answer for each choice, or none if the client left."""
        params, headers = SamplingParams(seed=visit.body.get("seed")), {"x-api-key": KEYS[visit.caller]}
        seeds = (params.for_choice(index).seed for index in range(visit.body["n"]))
        answers = [Answer(visit.body["prompt"], seed, visit.body["logit_bias"], [], []) for seed in seeds]
        try:
            async with (
                asyncio.timeout(visit.leaves_after_seconds),
                self._http.stream("POST", "/v1/completions", json=visit.body, headers=headers) as response,
            ):
                if response.status_code != 200:
                    raise Failure(f"A request got {response.status_code}: {await response.aread()}")
                if not visit.body["stream"]:
                    self._take(await response.aread(), answers)
                elif not await self._follow(response, answers, visit.leaves_after_tokens):
                    return []
        except TimeoutError:
            return []
        if (lengths := {len(answer.tokens) for answer in answers}) != {visit.body["max_tokens"]}:
            raise Failure(f"A request for {visit.body['max_tokens']} tokens got {lengths}")
        return answers

    async def _follow(self, response, answers, most_tokens):
        """Returns whether it stayed to the end."""
        last = None
        async for line in response.aiter_lines():
            if line.startswith("data: ") and (last := line.removeprefix("data: ")) != "[DONE]":
                self._take(last, answers)
                if len(answers[0].tokens) == most_tokens:
                    return False
        if last != "[DONE]":
            raise Failure("A stream ended without [DONE]")
        return True

    def _take(self, text, answers):
        if "choices" not in (message := json.loads(text)):
            raise Failure(f"A stream ended with {message}")
        ids = self._token_ids
        for choice in message["choices"]:
            answer, scores = answers[choice["index"]], choice["logprobs"]
            answer.tokens.extend(ids[name] for name in scores["tokens"])
            for table in scores["top_logprobs"]:
                answer.logprobs.append({ids[name]: score for name, score in table.items()})
