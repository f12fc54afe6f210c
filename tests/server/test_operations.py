"""What an operator sees, and vLLM's fields of a request."""

import logging
import re

import pytest
from prometheus_client.parser import text_string_to_metric_families

from minimoe import __version__
from minimoe.engine.outputs import Stats
from minimoe.server.metrics import Metrics
from tests.server.scripted import wait_for


def series(server):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    return [sample for family in families for sample in family.samples]


def total(samples, name, **labels):
    return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())


def test_a_request_has_an_id_and_a_line_without_its_text(scripted, caplog):
    server = scripted(text="secret answer")
    with caplog.at_level(logging.INFO, "minimoe"):
        own = server.http.post(
            "/v1/completions", json={"prompt": "secret"}, headers={"X-Request-Id": "mine-1"}
        )
        odd = server.http.get("/secret?secret", headers={"X-Request-Id": "two words"})
        server.http.get("/health")
        streamed = server.post("/v1/chat/completions", stream=True)
        lines = wait_for(
            lambda: len(found := [r.message for r in caplog.records if "minimoe" in r.name]) > 2 and found
        )
    assert own.headers["x-request-id"] == "mine-1"
    assert len({odd.headers["x-request-id"], streamed.headers["x-request-id"], "two words"}) == 3
    usage = own.json()["usage"]
    counts = rf"{usage['prompt_tokens']} prompt tokens \(1 cached\), {usage['completion_tokens']} generated"
    assert re.fullmatch(rf"POST /v1/completions 200 in [\d.]+ s, id mine-1: {counts}, stop", lines[0])
    assert lines[1].startswith("GET other 404") and streamed.headers["x-request-id"] in lines[2]
    assert len(lines) == 3 and "secret" not in "".join(lines)


def test_vllms_metrics_keys_and_an_open_scrape(scripted):
    server = scripted(api_key=["one", "two"], public_metrics=True)
    assert server.post("/v1/completions").status_code == 401
    assert server.http.get("/version").status_code == 401
    server.http.headers["Authorization"] = "Bearer two"
    assert server.http.get("/version").json() == {"version": __version__}
    usage = server.post("/v1/completions", n=2).json()["usage"]
    server.post("/v1/completions", temperature=-1)
    del server.http.headers["Authorization"]

    samples = series(server)
    assert all(s.labels["model_name"] == "model" for s in samples if s.name.startswith("vllm:"))
    assert total(samples, "vllm:request_success_total", finished_reason="stop") == 2
    assert total(samples, "vllm:request_generation_tokens_sum") == usage["completion_tokens"]
    assert total(samples, "vllm:inter_token_latency_seconds_count") == usage["completion_tokens"] - 2
    queue, prefill, decode, whole = (
        total(samples, f"vllm:{name}_seconds_sum")
        for name in (
            "request_queue_time",
            "request_prefill_time",
            "request_decode_time",
            "e2e_request_latency",
        )
    )
    assert 0 < decode < queue + prefill + decode < whole
    wanted = {
        "num_requests_running",
        "num_requests_waiting",
        "kv_cache_usage_perc",
        "prefix_cache_hits_total",
    }
    assert {f"vllm:{name}" for name in wanted} <= {sample.name for sample in samples}
    for code, count in ("200", 1), ("400", 1), ("401", 1):
        assert total(samples, "http_requests_total", handler="/v1/completions", code=code) == count
    assert total(samples, "http_requests_total", status="4xx") == 3


def test_drafts_are_counted_under_both_prefixes():
    metrics = Metrics("model")
    metrics.stats = Stats(draft_tokens=9, accepted_tokens=4)
    samples = [sample for family in metrics.collect() for sample in family.samples]
    for prefix in "minimoe_", "vllm:":
        assert total(samples, f"{prefix}spec_decode_num_draft_tokens_total") == 9
        assert total(samples, f"{prefix}spec_decode_num_accepted_tokens_total") == 4


def test_throughput_is_reported_only_after_work():
    metrics = Metrics("model")
    assert metrics.throughput() is None
    metrics.stats = Stats(running=3, pages_used=1, pages_total=4, generated_tokens=50)
    assert re.search(r"0.0 prompt and [1-9].* 3 running, 0 waiting; cache 25% full", metrics.throughput())
    metrics.stats = metrics.stats._replace(running=0)
    assert metrics.throughput() is None


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/chat/completions"])
def test_vllms_fields_reach_the_engine_and_the_reply(scripted, path):
    server = scripted(text="one. two")
    fields = {"allowed_token_ids": [5, 6], "bad_words": ["X"], "cache_salt": "s", "truncate_prompt_tokens": 1}
    reply = server.post(path, stop=".", include_stop_str_in_output=True, **fields).json()
    [choice] = reply["choices"]
    assert (choice.get("text") or choice["message"]["content"], choice["stop_reason"]) == ("one.", ".")
    submit = server.engine.submits[-1]
    assert (submit.params.allowed_token_ids, submit.params.cache_salt) == ((5, 6), "s")
    assert [server.tokenizer.decode(run) for run in submit.params.bad_words_token_ids] == ["X", " X"]
    assert len(submit.prompts[0]) == reply["usage"]["prompt_tokens"] == 1
    assert server.post(path).json()["choices"][0]["stop_reason"] is None
