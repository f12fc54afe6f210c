"""Latency against load, over HTTP. `serving.py` measures it, and this draws the lines that it printed:

    python -m benchmarks.serving CHECKPOINT --only load > load.jsonl
    python -m benchmarks.arrivals load.jsonl load.svg

Chats arrive at random, at a steady rate that rises from level to level without a pause. The first third of
a level lets the queue settle, and is not counted. Times are the client's, from when a request was due.
"""

import argparse
import asyncio
import json
import random
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.serving_tools import CHAT, chat_body, client_session

RATES = (20, 40, 60, 80, 100, 120)  # gpt-oss-20b saturates one H100 before the last
PROMPT_TOKENS = (100, 1024)  # each length is drawn evenly from its range
NEW_TOKENS = (32, 224)
SETTLING = 1 / 3


def sweep(
    clients: Executor, shares: int, url: str, words: list[str], rates: Sequence[float], seconds: float
) -> Iterator[dict[str, float]]:
    """Each level's figures. `shares` processes of `clients` send the requests."""
    # Random times, but an exact count in each level, so that a short one has the rate that it states.
    dues = sorted(
        (level + random.random()) * seconds
        for level, rate in enumerate(rates)
        for _ in range(round(rate * seconds))
    )
    bodies = [chat_body(words, random.randint(*PROMPT_TOKENS), random.randint(*NEW_TOKENS)) for _ in dues]
    requests = list(zip(dues, bodies, strict=True))
    start = time.time() + 0.3
    sent = [clients.submit(_send, url, requests[i::shares], start) for i in range(shares)]
    streams = [stream for share in sent for stream in share.result()]
    chunk_times = np.concatenate([times[1:] for _, times in streams])
    gaps = np.concatenate([np.diff(times) for _, times in streams])
    for level, rate in enumerate(rates):
        begin = (level + SETTLING) * seconds
        end = (level + 1) * seconds
        firsts = [times[0] - due for due, times in streams if begin <= due < end]
        figures = {
            "requests_per_s": rate,
            "counted": len(firsts),
            "finished_per_s": sum(begin <= times[-1] < end for _, times in streams) / (end - begin),
        }
        for name, waits in (
            ("first_token", firsts),
            ("gap", gaps[(begin <= chunk_times) & (chunk_times < end)]),
        ):
            for percent in (50, 99) if len(waits) else ():
                figures[f"{name}_p{percent}_ms"] = 1e3 * float(np.percentile(waits, percent))
        yield figures


def _send(url: str, requests: list[tuple[float, bytes]], start: float) -> list[tuple[float, list[float]]]:
    """When each request was due, and when each of its chunks of text came, in seconds from `start`."""

    async def send(session: Any, due: float, body: bytes) -> tuple[float, list[float]]:
        await asyncio.sleep(start + due - time.time())
        times = []
        data = b""
        async with session.post(CHAT, data=body) as response:
            async for part in response.content.iter_any():
                data += part
                if b'"delta"' in part:
                    times.append(time.time() - start)
        assert b'"completion_tokens":%d,' % json.loads(body)["max_tokens"] in data, data[-500:]
        return due, times

    async def send_all() -> list[tuple[float, list[float]]]:
        async with client_session(url, raise_for_status=True) as session:
            return await asyncio.gather(*(send(session, *request) for request in requests))

    return asyncio.run(send_all())


def main() -> None:
    from matplotlib import rcParams
    from matplotlib.figure import Figure

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("chart", type=Path, help="an .svg or .png file")
    args = parser.parse_args()
    lines = [json.loads(line) for line in args.results.read_text().splitlines() if '"load"' in line]
    rcParams.update({"font.size": 9, "svg.fonttype": "none"})
    figure = Figure(figsize=(7.5, 3), layout="constrained")
    titles = {"first_token": "Time to first token, ms", "gap": "Time between tokens, ms"}
    for axes, (name, title) in zip(figure.subplots(1, 2), titles.items(), strict=True):
        for percent, label, colour in (99, "99th percentile", "#d9822b"), (50, "Median", "#1f6fb4"):
            waits = [line.get(f"{name}_p{percent}_ms", np.nan) for line in lines]
            axes.plot([line["requests_per_s"] for line in lines], waits, "o-", color=colour, label=label)
        axes.set(title=title, xlabel="Requests sent a second", xlim=0, yscale="log")
        axes.yaxis.set_major_formatter("{x:,g}")
        axes.yaxis.set_minor_formatter(lambda value, _: f"{value:,g}" * (f"{value:e}"[0] in "25"))
        axes.grid(axis="y", which="both", color="#eeeeee")
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].legend(frameon=False)
    figure.savefig(args.chart, dpi=110)


if __name__ == "__main__":
    main()
