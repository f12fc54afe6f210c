"""The command line's grammar. It imports nothing heavy."""

import argparse
import sys
from collections.abc import Sequence

from minimoe import __version__
from minimoe.compat.flags import JsonObject, Strings, add_unlisted, config_flags, respell

DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
RAW_MAX_TOKENS = 256  # a bare continuation seldom ends by itself
_VLLM = "vLLM's other common flags are accepted or refused by name: see docs/vllm.md."

# Fields of SamplingParams: (type, help)
SAMPLING = {
    "max_tokens": (int, f"longest answer (default: what fits the context; {RAW_MAX_TOKENS} with --raw)"),
    "min_tokens": (int, "do not stop before this many tokens"),
    "temperature": (float, "0 is greedy"),
    "top_k": (int, "draw from this many of the likeliest tokens"),
    "top_p": (float, "draw from the likeliest tokens that make up this probability"),
    "min_p": (float, "drop tokens less likely than this share of the best"),
    "seed": (int, "make the draws repeatable"),
    "presence_penalty": (float, "subtracted from the logit of each generated token"),
    "frequency_penalty": (float, "the same, for each time it was generated"),
    "repetition_penalty": (float, "above 1 discourages the tokens of the prompt and the answer"),
}


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser, commands = _parsers()
    words = list(sys.argv[1:] if argv is None else argv)
    if words and words[0] in commands:
        words = list(respell(words, commands[words[0]]))
    args = parser.parse_args(words)
    command = commands[args.command]
    if args.command == "serve":
        if args.config is not None:  # the command line wins
            saved = command.parse_args(list(respell(config_flags(args.config, command), command)))
            args = command.parse_args(words[1:], argparse.Namespace(command="serve", **vars(saved)))
        _take_model_from_list(args, command)
    if getattr(args, "named_model", None) is not None:
        args.model = args.named_model
    if args.command == "generate" and args.raw and (args.system is not None or args.reasoning_effort):
        command.error("--system and --reasoning-effort need the chat template, which --raw skips")
    return args


def _take_model_from_list(args: argparse.Namespace, command: argparse.ArgumentParser) -> None:
    """In `serve --api-key KEY MODEL`, a flag that takes several words has taken the model too."""
    if args.named_model is not None or args.model is not DEFAULT_MODEL:
        return
    lists = [
        words for words in (args.api_key, args.served_model_name) if isinstance(words, list) and words[1:]
    ]
    if len(lists) > 1:  # a wrong guess would send a key to the Hub as a model's name
        command.error("put the model before --api-key and --served-model-name, which both have several words")
    if lists:
        args.named_model = lists[0].pop()


def _parsers() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    parser = argparse.ArgumentParser(prog="minimoe", description="Run Mixture-of-Experts language models.")
    parser.add_argument("--version", action="version", version=f"minimoe {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary, epilog=_VLLM, allow_abbrev=False)
        _add_model_options(sub, positional=name != "generate")
        add_unlisted(sub)
        return sub

    generate = command("generate", "answer a prompt, or a file of prompts")
    source = generate.add_mutually_exclusive_group(required=True)
    source.add_argument("prompt", nargs="?", metavar="PROMPT", help="the prompt; - reads it from stdin")
    about = "plain lines, JSON Lines or CSV (- is stdin); writes JSON Lines"
    source.add_argument("--input", metavar="FILE", help=about)
    generate.add_argument("--raw", action="store_true", help="continue the prompt, with no chat template")
    chat = command("chat", "hold a conversation in the terminal")
    chat.set_defaults(raw=False)
    serve = command("serve", "serve an OpenAI-compatible HTTP API")
    _add_server_options(serve)
    precompile = command("compile", "fill the kernel cache for a model; needs no GPU and no weights")
    precompile.add_argument("--arch", required=True, help="the GPU's architecture, such as sm_90a")
    check = command("check", "compare a model's kernels with plain torch on this card; needs no weights")
    check.add_argument("--device", help="cuda, cuda:N or cpu")
    for sub in (generate, chat):
        _add_answer_options(sub)
    for sub in (generate, chat, serve):
        _add_text_options(sub)
        _add_engine_options(sub)
    about = 'draft several tokens a step, which changes no answer: {"method": "ngram"} or {"method": "mtp"}'
    for sub in (generate, chat, serve, precompile):
        sub.add_argument("--speculative-config", action=JsonObject, metavar="JSON", help=about)
    return parser, commands.choices


def _add_model_options(parser: argparse.ArgumentParser, positional: bool) -> None:
    models = parser.add_mutually_exclusive_group()
    about = f"a Hub name or a folder (default: {DEFAULT_MODEL})"
    if positional:
        models.add_argument("named_model", nargs="?", metavar="MODEL", help=about)
    models.add_argument("--model", default=DEFAULT_MODEL, help="the same" if positional else about)
    parser.add_argument("--traceback", action="store_true", help="show where an error came from")
    add = parser.add_argument_group("model").add_argument
    add("--revision", help="a branch, tag or commit on the Hub")
    add("--download-dir", metavar="FOLDER", help="cache Hub models here")
    add("--hf-overrides", action=JsonObject, metavar="JSON", help="values to lay over config.json")
    add("--rope-scaling", action=JsonObject, help=argparse.SUPPRESS)
    add("--rope-theta", type=float, help=argparse.SUPPRESS)
    add("--quantization", help=argparse.SUPPRESS)
    about = "split the model over this many GPUs (default: 1); also -tp"
    add("--tensor-parallel-size", type=int, default=1, metavar="N", help=about)
    about = "for FP8 checkpoints on Hopper: faster long prompts, at some cost in accuracy"
    add("--fp8-activations", action="store_true", help=about)
    about = "give a request the same bits whatever shares its steps, at some cost in speed"
    add("--batch-invariant", action="store_true", help=about)
    add("--kv-cache-dtype", metavar="TYPE", help="fp8 halves the KV cache, at some cost in accuracy")


def _add_text_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("text", "By default, each comes from the model.").add_argument
    add("--tokenizer", metavar="MODEL", help="a Hub name or a folder")
    add("--tokenizer-revision", metavar="REVISION", help="its branch, tag or commit")
    add("--chat-template", metavar="FILE", help="a Jinja file, or the template itself")
    add("--default-chat-template-kwargs", action=JsonObject, metavar="JSON", help="the template's variables")
    add("--generation-config", metavar="FOLDER", help="where the sampling defaults are; vllm for none")
    add("--override-generation-config", action=JsonObject, metavar="JSON", help="defaults to lay over those")


def _add_answer_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--system", metavar="TEXT", help="a system message")
    efforts = ("none", "low", "medium", "high")
    parser.add_argument("--reasoning-effort", choices=efforts, help="for models that reason")
    group = parser.add_argument_group("sampling", "Defaults come from the model's generation_config.json.")
    for name, (kind, about) in SAMPLING.items():
        group.add_argument(f"--{name.replace('_', '-')}", type=kind, metavar="NX"[kind is float], help=about)
    group.add_argument(
        "--stop", action="append", metavar="TEXT", help="end before this text; may be repeated"
    )
    group.add_argument("--ignore-eos", action="store_true", default=None, help="go on past end tokens")


def _add_engine_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("engine", "Each is chosen automatically by default.").add_argument
    add("--device", help="cuda, cuda:N or cpu")
    add("--dtype", help="bfloat16, or on the CPU float32")
    add("--max-model-len", metavar="N", help="the context limit, for prompt and answer: 8192, 32k or auto")
    add("--max-num-seqs", type=int, metavar="N", help="requests that run at once")
    add("--max-num-batched-tokens", metavar="N", help="tokens in one step")
    add("--gpu-memory-utilization", type=float, metavar="X", help="the share of the card's memory to take")
    add("--kv-cache-tokens", metavar="N", help="room for this many tokens in every layer")
    add("--enable-prefix-caching", action=argparse.BooleanOptionalAction, default=True, help="on by default")
    about = "keep the experts in host memory if the weights do not fit the GPU; on by default"
    add("--enable-host-experts", action=argparse.BooleanOptionalAction, default=True, help=about)
    add("--enforce-eager", action=argparse.BooleanOptionalAction, help="run without CUDA graphs")
    add(
        "--logprobs-mode", metavar="MODE", help="processed_logprobs: after penalties, temperature and filters"
    )


def _add_server_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("server").add_argument
    add("--config", metavar="FILE", help="a YAML file of flags; those on the command line win")
    add("--host", default="127.0.0.1", help="default: %(default)s")
    add("--port", type=int, default=8000, help="default: %(default)s; 0 takes a free one")
    about = "the model's names in the API; replies give the first (default: MODEL)"
    add("--served-model-name", nargs="+", action=Strings, metavar="NAME", help=about)
    about = "require one of these bearer tokens (default: $MINIMOE_API_KEY, or else $VLLM_API_KEY)"
    add("--api-key", nargs="+", action=Strings, metavar="KEY", help=about)
    add("--public-metrics", action="store_true", help="serve /metrics without the API key")
    about = "allow these origins through CORS"
    add("--allowed-origins", nargs="+", action=Strings, default=(), metavar="ORIGIN", help=about)
    add("--seed", type=int, metavar="N", help="seed the draws of requests that have no seed")
    about = "add the experts that each token took to completions and chats"
    add("--enable-return-routed-experts", action=argparse.BooleanOptionalAction, help=about)
    flags = ("--disable-log-requests", "--disable-uvicorn-access-log")
    add(*flags, action="store_true", help="log no line for each request")
    add("--disable-log-stats", action="store_true", help="log no throughput")
    about = "how long open requests may go on after SIGTERM (default: 30)"
    add("--shutdown-timeout", type=float, default=30.0, metavar="SECONDS", help=about)
    about = "a step that takes longer is a hang (default: 60 on a GPU, 600 on the CPU)"
    add("--engine-timeout", type=float, metavar="SECONDS", help=about)
