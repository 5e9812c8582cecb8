"""Other tests rely on these properties of `save_tiny`: without them they would pass on wrong code."""

import copy

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.checkpoints import END_TOKEN, FAMILIES, HYBRIDS, save_tiny, use_plain_pytorch

TOKENS = torch.randint(300, (1, 64), generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("hidden_size", [64, 512])
@pytest.mark.parametrize("family", FAMILIES)
def test_logits_depend_on_which_experts_are_used(saved, family, hidden_size):
    model = saved(family, hidden_size=hidden_size).model
    logits = model(TOKENS).logits
    assert 1 < logits.std() < 4
    assert (logits.argmax(-1) == TOKENS).sum() < 4
    swapped = copy.deepcopy(model)
    for name, weight in swapped.model.layers[-1].named_parameters():
        if ".experts." in f".{name}":
            weight[[0, 1]] = weight[[1, 0]]
    assert (swapped(TOKENS).logits - logits).abs().max() > 1


@pytest.mark.parametrize("family", FAMILIES)
def test_the_returned_model_is_the_saved_one(saved, family):
    checkpoint = saved(family, dtype="bfloat16")
    loaded = AutoModelForCausalLM.from_pretrained(
        checkpoint.folder, dtype=torch.float32, attn_implementation="eager"
    )
    use_plain_pytorch(loaded)
    torch.testing.assert_close(loaded(TOKENS).logits, checkpoint.model(TOKENS).logits, rtol=0, atol=1e-4)


@pytest.mark.parametrize("family", HYBRIDS)
def test_a_recurrent_state_matters_thirty_tokens_later(saved, family):
    model = saved(family).model
    logits = []
    for kept in (1, 0):
        cache = model(TOKENS[:, :32], use_cache=True).past_key_values
        cache.layers[0].recurrent_states[0].mul_(kept)
        logits.append(model(TOKENS[:, 32:], past_key_values=cache).logits[0])
    torch.testing.assert_close(logits[0], model(TOKENS).logits[0, 32:], rtol=0, atol=1e-3)
    assert (logits[0] - logits[1])[-2:].abs().max() > 0.3


@pytest.mark.parametrize("part", ["limit", "sinks", "sliding_window", "router.bias", "_proj_bias"])
def test_each_particular_of_gpt_oss_matters(saved, part):
    model = saved("gpt_oss").model
    without = copy.deepcopy(model)
    for name, weight in without.named_parameters():
        if name.endswith(part):
            weight.fill_(-100 if part == "sinks" else 0)
    for module in (without.config, *without.modules()):
        if part in ("limit", "sliding_window") and getattr(module, part, None):
            setattr(module, part, getattr(module, part) + 1)
    assert (without(TOKENS).logits - model(TOKENS).logits).abs().max() > 0.5


def test_the_seed_decides_the_weights(saved, tmp_path):
    weights = save_tiny("qwen3_moe", tmp_path).state_dict()
    torch.testing.assert_close(weights, saved().model.state_dict(), rtol=0, atol=0)
    assert not any(
        torch.equal(weights[name], other) for name, other in saved(seed=1).model.state_dict().items()
    )


def test_the_tokenizer_covers_the_vocabulary_and_any_text(saved):
    tokenizer = AutoTokenizer.from_pretrained(saved().folder)
    assert (len(tokenizer), tokenizer.eos_token_id) == (300, END_TOKEN)
    chat = tokenizer.apply_chat_template([{"role": "user", "content": "é 🦀"}], add_generation_prompt=True)
    assert tokenizer.decode(chat["input_ids"]) == "<|im_start|>user\né 🦀<|im_end|>\n<|im_start|>assistant\n"
