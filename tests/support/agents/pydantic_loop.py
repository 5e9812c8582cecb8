"""Tool loops of pydantic-ai in every protocol, whole and streamed. Prints each answer."""

import asyncio
import sys
from pathlib import Path

from pydantic_ai import Agent

MODELS = [
    ("openai-chat:scripted", {}),
    ("openai-responses:scripted", {}),
    ("openai-responses:scripted", {"openai_previous_response_id": "auto"}),
    ("anthropic:scripted", {"anthropic_thinking": {"type": "adaptive"}}),
]


def read(path: str) -> str:
    return Path(path).read_text()


async def drain(_, events):
    async for _ in events:
        pass


async def main(prompt):
    for model, settings in MODELS:
        agent = Agent(model, tools=[read], model_settings=settings)
        for handler in (None, drain):  # a handler makes it stream
            print((await agent.run(prompt, event_stream_handler=handler)).output)


asyncio.run(main(sys.argv[1]))
