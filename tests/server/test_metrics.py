from prometheus_client.parser import text_string_to_metric_families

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
    assert metric(server.url, "rimuru:expert_disk_read_bytes_total") == 8192
    for name, count in (("drafts", 5), ("draft_tokens", 12), ("accepted_tokens", 7)):
        assert metric(server.url, f"vllm:spec_decode_num_{name}_total", model_name="scripted") == count
    assert metric(server.url, "vllm:spec_decode_num_accepted_tokens_per_pos_total", position="1") == 3


def test_every_series_of_vllm_s_grafana_dashboard_has_its_kind_and_labels(client):
    kinds = {
        "gauge": "num_requests_running num_requests_waiting kv_cache_usage_perc",
        "counter": "prompt_tokens generation_tokens request_success",
        "histogram": """e2e_request_latency_seconds time_to_first_token_seconds inter_token_latency_seconds
            request_time_per_output_token_seconds request_queue_time_seconds request_prefill_time_seconds
            request_decode_time_seconds request_prompt_tokens request_generation_tokens
            request_max_num_generation_tokens""",
    }
    families = {each.name: each for each in text_string_to_metric_families(client.get("/metrics").text)}
    for kind, names in kinds.items():
        for family in (families[f"vllm:{name}"] for name in names.split()):
            labels = {(sample.labels["model_name"], sample.labels["engine"]) for sample in family.samples}
            assert (family.type, labels) == (kind, {("scripted", "0")})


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
        "vllm:request_max_num_generation_tokens_sum": 4,
        "vllm:request_queue_time_seconds_count": 1,
        "vllm:request_prefill_time_seconds_count": 1,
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
