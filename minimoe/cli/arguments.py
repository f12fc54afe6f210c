"""The command line's grammar. It imports nothing heavy."""

import argparse
from collections.abc import Sequence

DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
RAW_MAX_TOKENS = 256  # a bare continuation seldom ends by itself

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
    parser = argparse.ArgumentParser(prog="minimoe", description="Run Mixture-of-Experts language models.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        models = sub.add_mutually_exclusive_group()
        about = f"a Hub name or a folder (default: {DEFAULT_MODEL})"
        if name != "generate":
            models.add_argument("named_model", nargs="?", metavar="MODEL", help=about)
        models.add_argument(
            "--model", default=DEFAULT_MODEL, help=about if name == "generate" else "the same"
        )
        sub.add_argument("--traceback", action="store_true", help="show where an error came from")
        return sub

    generate = command("generate", "answer a prompt, or a file of prompts")
    source = generate.add_mutually_exclusive_group(required=True)
    source.add_argument("prompt", nargs="?", metavar="PROMPT", help="the prompt; - reads it from stdin")
    source.add_argument(
        "--input", metavar="FILE", help="plain lines or JSON Lines (- is stdin); writes JSON Lines"
    )
    generate.add_argument("--raw", action="store_true", help="continue the prompt, with no chat template")
    chat = command("chat", "hold a conversation in the terminal")
    chat.set_defaults(raw=False)
    serve = command("serve", "serve an OpenAI-compatible HTTP API")
    _add_server_options(serve)
    precompile = command("compile", "fill the kernel cache for a model; needs no GPU and no weights")
    precompile.add_argument("--arch", required=True, help="the GPU's architecture, such as sm_90a")
    for sub in (generate, chat, serve, precompile):
        about = "split the model over this many GPUs (default: 1)"
        sub.add_argument("--tensor-parallel-size", type=int, default=1, metavar="N", help=about)
        about = "for FP8 checkpoints on Hopper: faster long prompts, at some cost in accuracy"
        sub.add_argument("--fp8-activations", action="store_true", help=about)
    for sub in (generate, chat):
        _add_answer_options(sub)
    for sub in (generate, chat, serve):
        _add_engine_options(sub)

    args = parser.parse_args(argv)
    if getattr(args, "named_model", None) is not None:
        args.model = args.named_model
    if args.command == "generate" and args.raw and (args.system is not None or args.reasoning_effort):
        generate.error("--system and --reasoning-effort need the chat template, which --raw skips")
    return args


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
    add("--max-model-len", type=int, metavar="N", help="the context limit: prompt and answer together")
    add("--max-num-seqs", type=int, metavar="N", help="requests that run at once")
    add("--max-num-batched-tokens", type=int, metavar="N", help="tokens in one step")
    add("--gpu-memory-utilization", type=float, metavar="X", help="the share of the card's memory to take")
    add("--kv-cache-tokens", type=int, metavar="N", help="room for this many tokens in every layer")
    add("--enable-prefix-caching", action=argparse.BooleanOptionalAction, default=True, help="on by default")


def _add_server_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("server").add_argument
    add("--host", default="127.0.0.1", help="default: %(default)s")
    add("--port", type=int, default=8000, help="default: %(default)s; 0 takes a free one")
    add("--served-model-name", metavar="NAME", help="the model's name in the API (default: MODEL)")
    add("--api-key", metavar="KEY", help="require this bearer token (default: $MINIMOE_API_KEY)")
    add("--allowed-origins", nargs="+", default=(), metavar="ORIGIN", help="allow these origins through CORS")
    about = "how long open requests may go on after SIGTERM (default: 30)"
    add("--shutdown-timeout", type=float, default=30.0, metavar="SECONDS", help=about)
    about = "a step that takes longer is a hang (default: 60 on a GPU, 600 on the CPU)"
    add("--engine-timeout", type=float, metavar="SECONDS", help=about)
