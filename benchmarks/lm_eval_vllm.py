"""Runs lm-eval with its `vllm` back end's import pointed at minimoe. The arguments are lm_eval's own.

    python -m benchmarks.lm_eval_vllm --model vllm --model_args pretrained=MODEL --tasks ...

vLLM need not be installed. The back end also imports three helpers from vLLM's insides, none of which
touches the engine, and asks for vLLM's version. Those are stood in for here.
"""

import sys
from importlib import metadata
from types import SimpleNamespace

from lm_eval.__main__ import cli_evaluate
from transformers import AutoTokenizer

import minimoe


def get_tokenizer(name, tokenizer_mode, trust_remote_code, **options):
    return AutoTokenizer.from_pretrained(name, **options)


def main():
    sys.modules["vllm"] = minimoe
    sys.modules["vllm.lora.request"] = SimpleNamespace(LoRARequest=None)
    sys.modules["vllm.tokenizers"] = SimpleNamespace(get_tokenizer=get_tokenizer)
    sys.modules["vllm.renderers.hf"] = SimpleNamespace(resolve_chat_template=lambda **_: None)
    version = metadata.version
    metadata.version = lambda name: "0.35.0" if name == "vllm" else version(name)
    cli_evaluate()


if __name__ == "__main__":
    main()
