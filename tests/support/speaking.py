"""Tiny models with a family's tokenizer and template, and the grammars that bind their replies."""

import functools

from llguidance import LLMatcher, LLTokenizer

from rimuru.text.chat import Chat, Tool, ToolChoice
from rimuru.text.messages import read_turns
from tests.support.checkpoints import save_tiny
from tests.support.families import FAMILIES
from tests.support.scripted import EOS, user

# Whole tokens, so that a model that writes at random comes to the end of a value.
CLOSERS = ["\n</parameter>", '", "', '"}', ", "]
SYNTAXES = ["qwen3", "qwen3.5", "glm-4.7", "gpt-oss", "granite 3", "qwen1.5", "gemma 4"]


def save_speaker(name, folder, **config):
    special = enumerate(FAMILIES[name].special, EOS + 1)
    ends = [EOS, *(token for token, text in special if text in ("<|call|>", "<|return|>"))]
    save_tiny("qwen3_moe", folder, eos_token_id=ends, max_position_embeddings=4096, **config)
    return FAMILIES[name].save(folder, CLOSERS)


def chat_with(parameters, strict=False, mode="required", **fields):
    """Its one tool is `f`."""
    tools = [Tool("f", None, parameters, strict)]
    return Chat(turns=read_turns(user("hi")), tools=tools, choice=ToolChoice(mode, parallel=False), **fields)


def object_of(required=(), **properties):
    return {
        "type": "object",
        "properties": properties,
        "required": [*required],
        "additionalProperties": False,
    }


@functools.cache
def _vocabulary(tokenizer):
    return LLTokenizer(tokenizer.vocabulary.backend.to_str(), eos_token=EOS)


def allows(tokenizer, grammar, text):
    """By the masks, as the engine follows a grammar."""
    matcher = LLMatcher(_vocabulary(tokenizer), grammar + '\n%llguidance {"no_forcing": true}', log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    for token in [*tokenizer.vocabulary.backend.encode(text, add_special_tokens=False).ids, EOS]:
        if not matcher.compute_logit_bias()[token]:
            return False
        matcher.consume_token(token)
    return True
