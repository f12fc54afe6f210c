"""A runner without a model, whose tokens depend on everything that the page table reaches."""

import pickle
import zlib
from array import array

from minimoe.engine.limits import Limits
from minimoe.engine.outputs import TokenLogprobs
from minimoe.engine.scheduling.loop import Loop
from minimoe.engine.scheduling.pages import PagePool, Paging
from minimoe.engine.scheduling.request import Request
from minimoe.engine.scheduling.scheduler import Scheduler
from minimoe.engine.scheduling.step import Result

VOCAB = 50
PAGE = 4


def mix(values):
    return zlib.crc32(array("q", values).tobytes())


def expected(prompt, count, windows, seed):
    """The tokens, and the state at each position, that a request gets from no cache at all."""
    tokens, entries, states = list(prompt), [[] for _ in windows], []
    for position in range(len(prompt) + count):
        state = mix([tokens[position], position])
        for table, window in enumerate(windows):
            entries[table].append(state)
            state = mix(entries[table][-(window or 0) :])
        states.append(state)
        if position + 1 == len(tokens):
            tokens.append(mix([state, seed, position + 1]) % VOCAB)
    return tokens[len(prompt) : len(prompt) + count], states


class FakeRunner:
    """Each table is a layer: it stores a hash of the layer before, and reads its window back."""

    def __init__(self, windows):
        self.windows = windows
        self.table, self.cache, self.last, self.seeds = {}, {}, {}, {}
        self.steps = []

    def forward(self, step):
        step = pickle.loads(pickle.dumps(step))
        self.steps.append(step)
        self.seeds |= {admission.slot: admission.seed for admission in step.admissions}
        pages = iter(step.pages)
        for table, slot, first, count in step.page_runs:
            self.table |= {(table, slot, first + i): next(pages) for i in range(count)}
        decoding = sum(step.counts) - len(step.tokens)
        ids = [self.last[slot] for slot in step.slots[:decoding]] + list(step.tokens)
        rows = zip(step.slots, step.counts, step.lengths, strict=True)
        places = [(slot, position) for slot, count, end in rows for position in range(end - count, end)]
        self.states = [mix([token, position]) for token, (_, position) in zip(ids, places, strict=True)]
        for table, window in enumerate(self.windows):
            for place, state in zip(places, self.states, strict=True):
                self.cache[self.locate(table, *place)] = state
            for i, (slot, position) in enumerate(places):
                seen = range(position + 1)[-(window or 0) :]
                self.states[i] = mix([self.cache[self.locate(table, slot, p)] for p in seen])

    def locate(self, table, slot, position):
        return self.table[table, slot, position // PAGE], position % PAGE

    def sample(self, step, edits):
        tokens, end = [], 0
        for slot, count, length in list(zip(step.slots, step.counts, step.lengths, strict=True))[
            : step.sampled
        ]:
            end += count
            self.last[slot] = mix([self.states[end - 1], self.seeds[slot], length]) % VOCAB
            tokens.append(self.last[slot])
        scores = [
            [TokenLogprobs(token, self.states[s.first + i], 1, [], []) for i, token in enumerate(s.targets)]
            for s in step.scores
        ]
        return lambda: Result(tokens, {}, scores)


class FakeEngine:
    def __init__(self, pages=100, windows=(None,), budget=16, slots=8, caching=True, overlap=True):
        paging = Paging(PAGE, windows, budget)
        self.limits = Limits(VOCAB, paging.longest(pages, 200))
        self.pool = PagePool(pages, paging, caching)
        self.scheduler, self.runner = Scheduler(self.pool, slots, VOCAB), FakeRunner(windows)
        self.step = Loop(self.scheduler, self.runner, overlap).turn

    def add(self, request_id, prompt, params, constraint=None):
        request = Request(request_id, prompt, params, self.limits, constraint=constraint)
        self.scheduler.add(request)
        return request

    def drain(self):
        outputs = []
        while self.scheduler.busy:
            outputs += self.step()
        return outputs
