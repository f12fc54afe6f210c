"""Comparisons whose failures say how large the error is and where the wrong elements lie."""

import torch

# Error beyond the output's own rounding, as a share of the root mean square of the output's row.
FLOAT32_SUMS = 2e-5  # another order of float32 sums, and approximate exp and rsqrt
TENSOR_CORES = 1e-3  # thousands of truncating accumulations, and an activation that magnifies them
BF16_OPERAND = 1.5e-2  # one operand is rounded to bf16 on the way: 1.7e-3 is typical, this is the far tail
FP8_SUMS = 3e-2  # FP8 tensor cores keep about 13 bits of a sum, and truncate: this too is the far tail


def assert_close(got, want, noise=FLOAT32_SUMS, name="output"):
    """Every element is within one rounding step of `want`, plus `noise`. NaN never passes."""
    __tracebackhide__ = True
    assert_alike(got, want, name)
    if got.numel() == 0:
        return
    rounding = torch.finfo(want.dtype)
    got, want = got.float(), want.float()
    size = torch.linalg.vector_norm(want, dim=-1, keepdim=True, dtype=torch.float64) / want.shape[-1] ** 0.5
    allowed = rounding.eps * want.abs().clamp(min=rounding.tiny) + noise * size.float()
    error = (got - want).abs()
    wrong = ~(error <= allowed)
    if wrong.any():
        finite = error.isfinite()
        relative = error[finite].double().norm() / want[finite].double().norm()
        worst = (error / allowed).nan_to_num(0, 0, 0).max()
        raise AssertionError(
            f"{name}: relative error {relative:.2e}, worst {worst:.3g} times the bound, "
            f"{int((~finite).sum())} not finite; {locate(got, want, wrong)}"
        )


def assert_equal(got, want, name="output"):
    """Every element has the same bits."""
    __tracebackhide__ = True
    assert_alike(got, want, name)
    wrong = bits(got) != bits(want)
    if wrong.any():
        raise AssertionError(f"{name}: {locate(got, want, wrong)}")


def assert_same_order(got, want):
    """Two `RowOrder`s agree wherever they are defined."""
    __tracebackhide__ = True
    assert_equal(got.offsets, want.offsets, "offsets")
    assert_equal(got.rows, want.rows, "rows")
    assert_alike(got.source, want.source, "source")
    used = int(want.offsets[-1])
    assert_equal(got.source[:used], want.source[:used], "source")


def assert_alike(got, want, name):
    __tracebackhide__ = True
    assert (got.shape, got.dtype, got.device) == (want.shape, want.dtype, want.device), name


def bits(x):
    return x.view({1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[x.element_size()])


def locate(got, want, wrong):
    got, want, wrong = (torch.atleast_1d(t) for t in (got, want, wrong))
    lines = [f"{int(wrong.sum())} of {list(wrong.shape)} wrong"]
    for dim, size in enumerate(wrong.shape):
        hit = wrong.movedim(dim, 0).reshape(size, -1).any(1).nonzero()[:, 0].tolist()
        lines.append(f"  dim {dim}: {len(hit)} of {size}, at {spans(hit)}")
    first = wrong.flatten().byte().argmax()
    *row, column = (int(i) for i in torch.unravel_index(first, wrong.shape))
    lines.append(f"  from {[*row, column]}:")
    for label, tensor in (("got ", got), ("want", want)):
        values = tensor[(*row, slice(column, column + 8))].tolist()
        lines.append(
            f"    {label} " + " ".join(f"{v:10.{5 if isinstance(v, float) else 10}g}" for v in values)
        )
    return "\n".join(lines)


def spans(indices, most=10):
    """Sorted indices as text such as `0-7 16-23`."""
    runs = []
    for index in indices:
        if runs and runs[-1][1] == index - 1:
            runs[-1][1] = index
        else:
            runs.append([index, index])
    words = [str(first) if first == last else f"{first}-{last}" for first, last in runs]
    return " ".join(words if len(words) <= most else [*words[: most - 1], "...", words[-1]])
