"""The real app on a real socket, over an engine that plays back given tokens."""

import asyncio
import json
import socket
import threading
import time
from itertools import islice

import anthropic
import httpx
import openai

from minimoe.engine.limits import Limits
from minimoe.engine.outputs import Output, Stats, TokenLogprobs
from minimoe.server.apis.model import ServedModel
from minimoe.server.app import create_app
from minimoe.server.dispatch import Dispatcher
from minimoe.server.main import Server
from minimoe.server.process.wire import Abort
from tests.text.reply_families import END, VOCAB_SIZE

CONTEXT = 1_000_000
QUESTION = [{"role": "user", "content": "Hi"}]
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Rome"]}}, "required": ["city"]}
CITY |= {"additionalProperties": False}
WEATHER = {"name": "weather", "description": "The weather in a city", "parameters": CITY}
TOOLS = [{"type": "function", "function": WEATHER}]
BODIES = {
    "/v1/completions": {"prompt": "Hi", "max_tokens": 1000},
    "/v1/chat/completions": {"messages": QUESTION},
    "/v1/responses": {"input": "Hi"},
}
MINIMAL = BODIES | {path: {"messages": QUESTION} for path in ("/v1/messages", "/v1/messages/count_tokens")}


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)
    return result


def events(response):
    return [json.loads(line[6:]) for line in response.text.split("\n") if line.startswith("data: {")]


def open_request(url, path, body):
    """A socket that has sent a request, and reads nothing unless told to."""
    address, data = httpx.URL(url), json.dumps(body).encode()
    client = socket.socket()
    client.settimeout(60)
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    client.connect((address.host, address.port))
    head = (
        f"POST {path} HTTP/1.1\r\nHost: test\r\nContent-Type: application/json\r\nContent-Length: {len(data)}"
    )
    client.sendall(head.encode() + b"\r\n\r\n" + data)
    return client


class ScriptedEngine:
    def __init__(self):
        self.live = {}
        self.reset()

    def reset(self):
        self.script = []  # every sequence's tokens; a step gives `tokens_per_step` of them
        self.replies = []  # if any, each request takes the next as its script
        self.tokens_per_step = 1
        self.paused = False
        self.error = None
        self.submits = []

    async def connect(self, on_step, on_failure):
        self.loop, self._on_step, self.on_failure = asyncio.get_running_loop(), on_step, on_failure
        self._stepping = False

    def send(self, command):
        if isinstance(command, Abort):
            for request_id in command.request_ids:
                self.live.pop(request_id, None)
            return
        self.submits.append(command._replace(prompts=list(map(list, command.prompts))))
        self.script = self.replies.pop(0) if self.replies else self.script
        for i in range(len(command.prompts) * command.params.n):
            self.live[command.first_id + i] = self._play(command.first_id + i, command.params)
        if not self._stepping:
            self._stepping = True
            self.loop.call_soon(self._step)

    def _play(self, request_id, params):
        if self.error:
            yield Output(request_id, [], "error", error=self.error)
        tokens = islice(self.script, params.max_tokens)
        batch = list(islice(tokens, self.tokens_per_step))
        while following := list(islice(tokens, self.tokens_per_step)):
            yield self._output(request_id, batch, None, params)
            batch = following
        yield self._output(request_id, batch, "stop" if batch[-1:] == [END] else "length", params)

    def _output(self, request_id, tokens, reason, params):
        top = range(params.logprobs or 0)
        scores = [TokenLogprobs(token, -1.0, 1, list(top), [-2.0 for _ in top]) for token in tokens]
        return Output(request_id, tokens, reason, None if params.logprobs is None else scores, None, 1)

    def _step(self):
        outputs = [] if self.paused else [next(sequence) for sequence in self.live.values()]
        for output in outputs:
            if output.finish_reason:
                del self.live[output.request_id]
        self._on_step(outputs, Stats(running=len(self.live)))
        self._stepping = bool(self.live)
        if self.live:
            self.loop.call_later(0.001, self._step)


class ScriptedServer:
    def __init__(self, tokenizer, shutdown_timeout=0, context=CONTEXT, api_key=(), **app_options):
        self.tokenizer, self.engine = tokenizer, ScriptedEngine()
        limits = Limits(VOCAB_SIZE, context, eos_token_ids=(END,))
        self.dispatcher = Dispatcher(self.engine, "model")
        model = ServedModel(["model"], tokenizer, limits, {"top_k": 20}, {})
        keys = [api_key] if isinstance(api_key, str) else api_key
        app = create_app(model, self.dispatcher, keys, **app_options)
        self.server = Server(app, self.dispatcher, shutdown_timeout, logs_stats=True)
        listener = socket.socket(proto=socket.IPPROTO_TCP)
        listener.bind(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        self._thread = threading.Thread(target=self.server.run, args=([listener],), daemon=True)
        self._thread.start()
        wait_for(lambda: self.server.started)
        self.http = httpx.Client(base_url=self.url, timeout=60)
        self.sdk = openai.OpenAI(base_url=f"{self.url}/v1", api_key="unused", max_retries=0)
        self.anthropic = anthropic.Anthropic(base_url=self.url, api_key="unused", max_retries=0)

    def say_in_turn(self, *texts):
        self.engine.replies = [[*self.tokenizer.encode(text, False), END] for text in texts]

    def say(self, text, end=True):
        self.engine.script = self.tokenizer.encode(text, False) + [END] * end

    def post(self, path, **fields):
        return self.http.post(path, json=MINIMAL.get(path, {}) | fields)

    @property
    def prompt(self):
        return self.tokenizer.decode(self.engine.submits[-1].prompts[0], skip_special_tokens=False)

    def close(self):
        self.http.close()
        self.sdk.close()
        self.anthropic.close()
        self.server.should_exit = True
        self._thread.join(60)
