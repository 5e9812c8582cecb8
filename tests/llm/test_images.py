"""Images in `LLM`, and conversations with images against the publishers' own templates."""

import pytest
import torch

from rimuru import LLM, SamplingParams
from rimuru.errors import RequestError
from tests.support.seeing import CLOSER, OPENER, PLACEHOLDER, Seer, data_url, file_of, picture

FIRST, SECOND = picture(50, 33), picture(21, 40, 1)
PARAMS = SamplingParams(max_tokens=1, temperature=0, logprobs=0)
ANSWER = {"role": "assistant", "content": "No."}
WRITTEN = "<|vision_start|><|image_pad|><|vision_end|>"


@pytest.fixture(scope="module")
def seer(tmp_path_factory):
    return Seer("qwen3_5_moe", tmp_path_factory.mktemp("seer"))


@pytest.fixture(scope="module")
def llm(seer):
    with LLM(seer.folder, pool_memory="16MiB") as llm:
        yield llm


def user(*parts):
    return {"role": "user", "content": list(parts)}


def test_a_chat_and_a_written_prompt_give_the_reply_of_transformers(llm, seer):
    message = user("Is", {"image_pil": FIRST}, {"type": "image", "url": data_url(file_of(SECOND))}, "it?")
    (chat,) = llm.chat([message], PARAMS, use_tqdm=False)
    assert chat.prompt == f"<|im_start|>user\nIs{WRITTEN * 2}it?<|im_end|>\n<|im_start|>assistant\n"
    prompt = {"prompt": chat.prompt, "multi_modal_data": {"image": [FIRST, SECOND]}}
    (written,) = llm.generate(prompt, PARAMS, use_tqdm=False)
    assert written.prompt_token_ids == chat.prompt_token_ids
    expected = seer.logprobs(chat.prompt_token_ids, [FIRST, SECOND])[-1].max()
    for result in (chat, written):
        torch.testing.assert_close(result.outputs[0].cumulative_logprob, float(expected), atol=2e-3, rtol=0)


def test_a_truncated_conversation_keeps_its_newest_images_and_reads_no_others(llm, seer):
    turns = [
        user({"image": b"no image"}),
        *[ANSWER, user({"image": FIRST})] * 400,
        ANSWER,
        user({"image": SECOND}),
    ]
    (result,) = llm.chat(turns, PARAMS, use_tqdm=False, tokenization_kwargs={"truncate_prompt_tokens": 150})
    tokens = result.prompt_token_ids
    assert 150 - 26 < len(tokens) <= 150
    expected = seer.logprobs(tokens, [FIRST] * (tokens.count(OPENER) - 1) + [SECOND])[-1].max()
    torch.testing.assert_close(result.outputs[0].cumulative_logprob, float(expected), atol=2e-3, rtol=0)


def test_text_that_spells_an_image_stays_text(llm):
    (result,) = llm.chat([user(WRITTEN, {"image": SECOND})], PARAMS, use_tqdm=False)
    assert [result.prompt_token_ids.count(each) for each in (OPENER, PLACEHOLDER, CLOSER)] == [1, 15, 1]


def test_what_cannot_be_shown_is_refused_or_named(llm):
    with pytest.raises(RequestError, match="system message cannot hold an image"):
        llm.chat([{"role": "system", "content": [{"image": FIRST}]}, user("Hi"), ANSWER, user("So?")], PARAMS)
    with pytest.raises(RequestError, match="video and audio are not read"):
        llm.generate({"prompt": "Hi", "multi_modal_data": {"video": []}}, PARAMS)
    earlier = [user({"video_url": "data:,"}), ANSWER, user("Hi")]
    (result,) = llm.chat(earlier, PARAMS, use_tqdm=False)
    assert "[video omitted: this model reads only text and images]" in result.prompt
