"""Makes unwritten outputs, reads of unwritten scratch and writes past an output's end visible."""

import torch
from torch.overrides import TorchFunctionMode

ALLOCATORS = (torch.empty, torch.empty_like, torch.Tensor.new_empty)
GUARD_BYTES = 4096
MOST_GUARDED_BYTES = 1 << 27  # a guarded tensor is allocated twice, and lives until the test ends


class Poison(TorchFunctionMode):
    """Fills each uninitialised tensor, and a guard band behind it, with NaN or a huge integer."""

    def __init__(self):
        super().__init__()
        self.guards = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        out = func(*args, **(kwargs or {}))
        if func not in ALLOCATORS or out.is_meta or not out.is_contiguous() or out.numel() == 0:
            return out
        if out.is_cuda and torch.cuda.is_current_stream_capturing():
            return out  # a fill between two kernels would hide a race between them
        byte = 0xFF if out.is_floating_point() else 0x7F
        if out.nbytes > MOST_GUARDED_BYTES:
            out.view(torch.uint8).fill_(byte)
            return out
        block = torch.full((out.nbytes + GUARD_BYTES,), byte, dtype=torch.uint8, device=out.device)
        self.guards.append((block[out.nbytes :], byte, f"{out.dtype} {list(out.shape)}"))
        return block[: out.nbytes].view(out.dtype).view(out.shape)

    def __exit__(self, *error):
        super().__exit__(*error)
        guards, self.guards = self.guards, []
        overrun = [name for guard, byte, name in guards if (guard != byte).any()]
        assert not overrun, f"written past the end of: {overrun}"
