import math
import pickle

import numpy as np
import pytest

from minimoe.engine.limits import ContextLengthError, Limits
from minimoe.engine.options import EngineOptions
from minimoe.engine.params import SamplingParams, StructuredOutputsParams
from minimoe.engine.scheduling.request import RequestFactory

LIMITS = Limits(vocab_size=100, max_model_len=20, max_logprobs=5)


def make(prompt, params):
    return RequestFactory(LIMITS).make(0, prompt, params)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("n", 0),
        ("max_tokens", -1),
        ("max_tokens", 1.5),
        ("min_tokens", 17),
        ("temperature", -0.1),
        ("temperature", math.nan),
        ("temperature", math.inf),
        ("top_k", -2),
        ("top_p", 0),
        ("min_p", 1.1),
        ("seed", 2**64),
        ("stop", [""]),
        ("stop", 3),
        ("stop_token_ids", ["a"]),
        ("ignore_eos", "no"),
        ("presence_penalty", 2.5),
        ("repetition_penalty", 0),
        ("logit_bias", {"7": 1.0}),
        ("logit_bias", {7: 101}),
        ("logprobs", True),
        ("structured_outputs", {"regex": "a"}),
        ("allowed_token_ids", []),
        ("bad_words", "word"),
        ("truncate_prompt_tokens", 0),
        ("cache_salt", 7),
    ],
)
def test_a_bad_sampling_parameter_is_named(name, value):
    with pytest.raises(ValueError, match=name):
        SamplingParams(**{name: value})


def test_parameters_do_not_follow_the_callers_containers():
    stop, bias = ["a"], {1: 2}
    params = SamplingParams(stop=stop, logit_bias=bias, stop_token_ids=None)
    stop.clear(), bias.clear()
    assert (params.stop, params.logit_bias, params.stop_token_ids) == (("a",), {1: 2.0}, ())
    assert SamplingParams(stop="ab").stop == ("ab",)
    assert pickle.loads(pickle.dumps(params)) == params


@pytest.mark.parametrize("forms", [{}, {"regex": "a", "json_object": True}, {"choice": []}, {"choice": "ab"}])
def test_structured_outputs_take_one_valid_form(forms):
    with pytest.raises(ValueError, match="choice"):
        StructuredOutputsParams(**forms)


@pytest.mark.parametrize(
    "options",
    [
        {"device": "tpu"},
        {"dtype": "float16"},
        {"max_num_seqs": 0},
        {"gpu_memory_utilization": 1.5},
        {"enable_host_experts": "no"},
        {"enable_prefix_caching": 1},
        {"seed": "1"},
        {"hf_overrides": "{}"},
    ],
)
def test_a_bad_option_is_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        EngineOptions(**options)


@pytest.mark.parametrize(
    ("prompt", "params", "message"),
    [
        ([], {}, "empty"),
        ([100], {}, "id 100 in the prompt"),
        ([1, -1], {}, "id -1 in the prompt"),
        ([2**70], {}, "outside the vocabulary"),
        ([1.0], {}, "integers"),
        ([1], {"logit_bias": {100: 1}}, "logit_bias"),
        ([1], {"stop_token_ids": [-5]}, "stop_token_ids"),
        ([1], {"prompt_logprobs": 6}, "limit is 5"),
        ([1], {"allowed_token_ids": [100]}, "allowed_token_ids"),
        ([1], {"bad_words_token_ids": [[1, 100]]}, "bad_words"),
        ([1], {"allowed_token_ids": [3], "stop_token_ids": [3], "min_tokens": 1}, "cannot be reached"),
    ],
)
def test_a_bad_request_is_named(prompt, params, message):
    with pytest.raises(ValueError, match=message):
        make(prompt, SamplingParams(**params))


@pytest.mark.parametrize(("longest", "max_tokens"), [(4, 16), (19, None), (20, 0)])
def test_prompt_and_answer_must_fit_the_context(longest, max_tokens):
    params = SamplingParams(max_tokens=max_tokens)
    assert list(make(np.arange(longest), params).tokens) == list(range(longest))
    with pytest.raises(ContextLengthError, match=f"{longest + 1} tokens.*limit is 20"):
        make([1] * (longest + 1), params)
