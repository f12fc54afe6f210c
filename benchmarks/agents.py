"""Real coding agents against the real server, over a model that says what it is told.

    npm install --prefix /tmp/agents @openai/codex @anthropic-ai/claude-code
    PATH=/tmp/agents/node_modules/.bin:$PATH python -m benchmarks.agents [--family qwen --template FILE]

Codex calls a local MCP tool and applies a patch. Claude Code finds that tool, calls it and writes a file.
Each runs in an empty home folder with its telemetry off, and with the settings of docs/agents.md. The check
fails unless they finish, and each prompt begins with the one before: that is what the prefix cache matches.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from itertools import pairwise, takewhile
from operator import eq
from pathlib import Path

FORECAST = "Snow in Oslo"
DOCS = Path(__file__).parent.parent / "docs" / "agents.md"
PATCH = f"*** Begin Patch\n*** Add File: note.txt\n+{FORECAST}\n*** End Patch\n"
MCP_SERVER = [sys.executable, __file__, "--mcp"]
REWRITTEN_TOKENS = 32  # at a prompt's end, where a template opens the assistant's turn


def serve_mcp() -> None:
    city = {"type": "object", "properties": {"city": {"type": "string"}}}
    for request in map(json.loads, sys.stdin):
        version = request.get("params", {}).get("protocolVersion")
        about = {"name": "sky", "version": "1"}
        results = {
            "initialize": {"protocolVersion": version, "capabilities": {"tools": {}}, "serverInfo": about},
            "tools/list": {
                "tools": [{"name": "forecast", "description": "The weather", "inputSchema": city}]
            },
            "tools/call": {"content": [{"type": "text", "text": FORECAST}]},
        }
        if "id" in request:
            answer = {"result": results[request["method"]]} if request["method"] in results else None
            answer = answer or {"error": {"code": -32601, "message": "no such method"}}
            print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **answer}), flush=True)


def documented(language: str, url: str) -> list[str]:
    """The docs' code blocks in a language, pointed at this server."""
    text = DOCS.read_text().replace("http://127.0.0.1:8000", url).replace("openai/gpt-oss-20b", "model")
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def codex(home: Path, url: str) -> tuple[list[str], list[tuple[str, dict[str, str]]]]:
    """The command, and the calls that the model makes."""
    quiet = "check_for_update_on_startup = false\nanalytics.enabled = false\nfeedback.enabled = false\n"
    quiet += "features.plugins = false\nfeatures.apps = false\n"
    mcp = f"[mcp_servers.sky]\ncommand = {json.dumps(MCP_SERVER[0])}\nargs = {json.dumps(MCP_SERVER[1:])}\n"
    (home / ".codex").mkdir()
    settings = quiet + documented("toml", url)[0] + mcp + 'default_tools_approval_mode = "approve"\n'
    (home / ".codex" / "config.toml").write_text(settings)
    (home / ".codex" / "minimoe.json").write_text(documented("json", url)[0])
    command = ["codex", "exec", "--skip-git-repo-check", "--sandbox", "workspace-write", "Note the weather."]
    return command, [("mcp__sky__forecast", {"city": "Oslo"}), ("apply_patch", {"input": PATCH})]


def claude(home: Path, url: str) -> tuple[list[str], list[tuple[str, dict[str, str]]]]:
    [script] = [block for block in documented("sh", url) if "ANTHROPIC_BASE_URL" in block]
    mcp = json.dumps({"mcpServers": {"sky": {"command": MCP_SERVER[0], "args": MCP_SERVER[1:]}}})
    flags = ["-p", "Note the weather.", "--mcp-config", mcp, "--allowedTools", "Write", "mcp__sky__forecast"]
    calls = [
        ("ToolSearch", {"query": "select:mcp__sky__forecast"}),
        ("mcp__sky__forecast", {"city": "Oslo"}),
        ("Write", {"file_path": str(home / "work" / "note.txt"), "content": FORECAST}),
    ]
    return ["sh", "-c", script.rstrip() + ' "$@"', "sh", *flags], calls


def shared_length(old: list[int], new: list[int]) -> int:
    return sum(takewhile(bool, map(eq, old, new)))


def main() -> int:
    from minimoe.text.tokenizer import Tokenizer
    from tests.server.scripted import ScriptedServer
    from tests.text.reply_families import write_tokenizer
    from tests.text.writing import THOUGHTS, write_calls

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--family", choices=THOUGHTS, default="harmony", help="the syntax of the replies")
    parser.add_argument("--template", type=Path, help="that family's real chat template")
    args = parser.parse_args()
    thought = THOUGHTS[args.family]
    answer = thought + "<|channel|>final<|message|>" * (args.family == "harmony") + "It is noted."
    passed = True
    for agent in codex, claude:
        with tempfile.TemporaryDirectory() as folder:
            home = Path(folder)
            (home / "work").mkdir()
            template = args.template and args.template.read_text()
            server = ScriptedServer(Tokenizer(write_tokenizer(home, args.family), template))
            command, calls = agent(home, server.url)
            server.engine.tokens_per_step = 4
            server.say_in_turn(*(thought + write_calls(args.family, call) for call in calls), answer)
            quiet = {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1"}
            env = {"HOME": folder, "PATH": os.environ["PATH"], **quiet}
            run = subprocess.run(
                command, cwd=home / "work", env=env, input="", capture_output=True, text=True, timeout=300
            )
            server.close()
            prompts = [submit.prompts[0] for submit in server.engine.submits]
            shared = [shared_length(*pair) for pair in pairwise(prompts)]
            note = home / "work" / "note.txt"
            checks = {
                "finished": run.returncode == 0 and "It is noted." in run.stdout,
                "tool_result_shown": len(prompts) > 2 and FORECAST in server.tokenizer.decode(prompts[-2]),
                "file_written": note.is_file() and note.read_text().strip() == FORECAST,
                "prefixes_kept": all(
                    n > len(old) - REWRITTEN_TOKENS for n, old in zip(shared, prompts, strict=False)
                ),
            }
            lengths = {"prompt_tokens": list(map(len, prompts)), "shared_with_last": shared}
            print(json.dumps({"agent": agent.__name__, **checks, **lengths}), flush=True)
            if not all(checks.values()):
                passed = False
                print(run.stdout, run.stderr, server.prompt[-3000:] if prompts else "", file=sys.stderr)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(serve_mcp() if "--mcp" in sys.argv else main())
