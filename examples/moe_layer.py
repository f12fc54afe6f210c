"""A Mixture-of-Experts layer from minimoe's operators, checked against plain torch.

    python examples/moe_layer.py

It runs the CUDA kernels if there is a GPU, and their torch twins if not.
"""

import torch
from torch.nn.functional import silu

from minimoe import kernels

TOKENS, WIDTH, INNER, EXPERTS, TOP_K = 100, 1024, 512, 16, 4
device = "cuda" if torch.cuda.is_available() else "cpu"


def random_matrix(*shape: int) -> torch.Tensor:
    return (torch.randn(shape, device=device) / shape[-1] ** 0.5).bfloat16()


torch.manual_seed(0)
x = torch.randn(TOKENS, WIDTH, device=device).bfloat16()
router = random_matrix(EXPERTS, WIDTH)
gate_up = random_matrix(EXPERTS, 2 * INNER, WIDTH)  # each expert's gate rows, then its up rows
down = random_matrix(EXPERTS, WIDTH, INNER)

# Once, at load: lay the weights out for the tensor cores.
packed_gate_up = kernels.pack_weights(gate_up, activation=kernels.SwiGLU())
packed_down = kernels.pack_weights(down)

# The layer. Nothing here waits for the device, so it can be captured in a CUDA graph.
logits = kernels.linear(x, router, out_dtype=torch.float32)  # [tokens, experts]
weights, experts = kernels.route(logits, kernels.Gating(k=TOP_K))  # [tokens, k] each
order = kernels.order_rows(experts, EXPERTS)  # one row a choice, sorted by expert
hidden = kernels.grouped_linear(x, packed_gate_up, order.offsets, order.source)  # [tokens * k, inner]
rows = kernels.grouped_linear(hidden, packed_down, order.offsets)  # [tokens * k, width]
y = kernels.unpermute(rows, order.rows, weights)  # [tokens, width]

# The same in float32, with every expert applied to every token.
gate, up = (x.float() @ gate_up.float().mT).chunk(2, dim=-1)
outputs = silu(gate) * up @ down.float().mT  # [experts, tokens, width]
shares = torch.zeros_like(logits).scatter(1, experts.long(), logits.topk(TOP_K).values.softmax(1))
want = torch.einsum("te,etw->tw", shares, outputs)

error = (y - want).norm() / want.norm()
print(f"relative error on {device}: {error:.1e}")
assert error < 1e-2
