from rimuru.records import HOLDERS, LANES
from tests.support.scripted import CACHED_TOKENS, say
from tests.support.serving import eventually, metric


def test_the_engines_figures_are_exported(server):
    for index, holder in enumerate(HOLDERS):
        assert metric(server.url, "rimuru:pool_bytes", holder=holder) == 1024 * index
    assert metric(server.url, "rimuru:expert_uses_total", lane=LANES[2]) == 20
    assert metric(server.url, "rimuru:busy_seconds_total", part="step") == 1.5
    assert metric(server.url, "vllm:kv_cache_usage_perc", model_name="scripted", engine="0") == 0.25
    assert metric(server.url, "vllm:num_preemptions_total") == 3
    assert metric(server.url, "rimuru:host_tier_bytes") == 4096


def test_a_request_is_counted(server, client):
    prompt = list(say("abc").encode())
    growth = {
        "rimuru:steps_total": 4,
        "vllm:prompt_tokens_total": len(prompt),
        "vllm:prefix_cache_queries_total": len(prompt),
        "vllm:prefix_cache_hits_total": CACHED_TOKENS,
        "vllm:generation_tokens_total": 4,
        "vllm:request_prompt_tokens_sum": len(prompt),
        "vllm:request_generation_tokens_sum": 4,
        "vllm:time_to_first_token_seconds_count": 1,
        "vllm:inter_token_latency_seconds_count": 3,
        "vllm:e2e_request_latency_seconds_count": 1,
        "vllm:request_decode_time_seconds_count": 1,
        "vllm:request_time_per_output_token_seconds_count": 1,
    }
    eventually(lambda: metric(server.url, "vllm:num_requests_running") == 0)
    before = {name: metric(server.url, name) for name in growth}
    stops = metric(server.url, "vllm:request_success_total", finished_reason="stop")
    client.post("/v1/completions", json={"prompt": prompt})
    eventually(lambda: metric(server.url, "vllm:num_requests_running") == 0)
    assert {name: metric(server.url, name) - before[name] for name in growth} == growth
    assert metric(server.url, "vllm:request_success_total", finished_reason="stop") == stops + 1
