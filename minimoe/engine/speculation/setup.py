"""Where start-up chooses its runner and its scheduler."""

from collections.abc import Callable
from functools import partial

from minimoe.engine.device.runner import Runner
from minimoe.engine.scheduling.scheduler import Scheduler
from minimoe.engine.speculation.drafters import Drafter, Lookup, OnDevice
from minimoe.engine.speculation.mtp import MtpRunner
from minimoe.engine.speculation.payoff import Costs
from minimoe.engine.speculation.runner import DraftRunner
from minimoe.engine.speculation.scheduler import DraftScheduler
from minimoe.engine.speculative_config import SpeculativeConfig
from minimoe.models.decoder import Decoder, weight_bytes
from minimoe.models.feed_forward import Experts
from minimoe.models.host_experts import HostStack

# Shares of a one-token step. They put gpt-oss-20b's measured rounds on an H100 within a tenth.
_READING = 0.75  # for reading weights; the rest goes to launches, and does not grow
_TOKEN = {"cuda": 0.007, "cpu": 0.25}  # for each further token's arithmetic

_FROM_HOST = 8  # an estimate: times as long for an expert, if one in eight comes over the bus
_MTP_LAYERS = 1.5  # an estimate: a draft's pass but for the head, in the model's layers


def runner_for(config: SpeculativeConfig) -> Callable[..., Runner]:
    if not config.method:
        return Runner
    return partial(MtpRunner if config.method == "mtp" else DraftRunner, config)


def scheduler_for(runner: Runner) -> Callable[..., Scheduler]:
    if not isinstance(runner, DraftRunner):
        return Scheduler
    config = runner.config
    lookup = partial(Lookup, range(config.prompt_lookup_min, config.prompt_lookup_max + 1))
    drafter: Callable[[], Drafter] = OnDevice if config.method == "mtp" else lookup
    costs = _costs(runner.model, runner.sizes.verified)
    return partial(DraftScheduler, drafter, costs, config.num_speculative_tokens, runner.max_length)


def _costs(model: Decoder, tokens: int) -> Costs:
    """From the bytes that a step reads: more tokens reach more experts. No clock is read, so runs repeat."""
    moes = [layer.feed_forward for layer in model.layers if isinstance(layer.feed_forward, Experts)]
    stacks = weight_bytes([moe.stack for moe in moes])
    rotations = [getattr(layer.mixer, "cos_sin", None) for layer in model.layers]
    dense = weight_bytes([model.layers, model.head]) - stacks - weight_bytes(rotations)
    chance = moes[0].router.gating.k / moes[0].router.experts if moes else 1.0
    if moes and isinstance(moes[0].stack, HostStack):
        stacks *= _FROM_HOST
    one = dense + stacks * chance
    each = _TOKEN[model.device.type]
    steps = [
        1 + _READING * stacks * (1 - chance - (1 - chance) ** count) / one + each * (count - 1)
        for count in range(tokens + 1)
    ]
    if model.predictor is None:
        return Costs(steps)
    return Costs(steps, _READING * weight_bytes(model.predictor.head) / one + _MTP_LAYERS / len(model.layers))
