"""A checkpoint's next-token layer, for multi-token prediction (MTP): it guesses the token after the next."""

from dataclasses import dataclass

import torch
from torch import Tensor

from minimoe import kernels
from minimoe.kernels.types import PackedWeights
from minimoe.models.batch import Batch
from minimoe.models.layer import Layer
from minimoe.models.mixers.attention import GQA, MLA
from minimoe.models.parts import Linear, Norm


@dataclass(frozen=True)
class Predictor:
    """At each position it takes the model's final hidden state, and the next token's embedding."""

    token_norm: Norm
    hidden_norm: Norm
    join: Linear  # from [token, hidden state]
    layer: Layer
    norm: Norm
    head: Tensor | PackedWeights  # the model's, or a copy that is cheaper to read

    def forward(self, hidden: Tensor, embedded: Tensor, batch: Batch, cache: Tensor) -> Tensor:
        """Hidden states [tokens, hidden] for the head, and for the pass that guesses one token further."""
        plan = self.layer.mixer.plan(batch, batch.layer_tables[-1])
        x, residual = self._inputs(hidden, embedded)
        return self.layer(x, residual, cache, plan, batch.live, None)(*self.norm)[0]

    def store(
        self, hidden: Tensor, embedded: Tensor, positions: Tensor, locations: Tensor, cache: Tensor
    ) -> None:
        """Only cache the keys and values, which is all that later positions need of these."""
        assert isinstance(self.layer.mixer, GQA | MLA)
        self.layer.mixer.store(self._inputs(hidden, embedded)[0], cache, positions, locations)

    def _inputs(self, hidden: Tensor, embedded: Tensor) -> tuple[Tensor, Tensor]:
        token = kernels.rms_norm(embedded.to(hidden.dtype), *self.token_norm)
        both = torch.cat([token, kernels.rms_norm(hidden, *self.hidden_norm)], 1)  # [tokens, 2 * hidden]
        return kernels.add_rms_norm(self.join(both), None, *self.layer.norm)
