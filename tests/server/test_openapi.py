"""Requests generated from the OpenAPI schema, valid or not, never get a 5xx."""

import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error

from tests.server.scripted import BODIES, MINIMAL

POSTS = [*MINIMAL, "/tokenize", "/detokenize"]
GETS = ["/", "/health", "/metrics", "/version", "/v1/models", "/v1/models/{name}"]
SEEDED = settings(derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))


def described(server):
    schema = schemathesis.openapi.from_dict(server.http.get("/openapi.json").json())
    schema.config.update(base_url=server.url)
    return schema


@pytest.mark.parametrize("mode", GenerationMode)
@pytest.mark.parametrize("path", POSTS)
def test_generated_bodies(scripted, path, mode):
    server = scripted("qwen")
    operation = described(server)[path]["POST"]

    @settings(SEEDED, max_examples=30 if path in BODIES else 10)
    @given(operation.as_strategy(generation_mode=mode))
    def check(case):
        case.call_and_validate(checks=[not_a_server_error])
        if isinstance(case.body, dict):  # few whole bodies pass the first checks, so try each field alone
            for name, value in case.body.items():
                assert server.http.post(path, json=MINIMAL.get(path, {}) | {name: value}).status_code < 500

    check()


def test_the_schema_lists_every_route(scripted):
    server = scripted()
    schema = described(server)
    schema.validate()
    assert set(schema) == {*POSTS, *GETS}

    @settings(SEEDED, max_examples=40)
    @given(st.one_of([schema[path]["GET"].as_strategy() for path in GETS]))
    def check(case):
        case.call_and_validate(checks=[not_a_server_error])

    check()
