"""A plain gather of rows in Triton: the peer of `engram_lookup`. It can read pinned memory."""

# mypy: disable-error-code="no-untyped-def"
import torch
import triton
import triton.language as tl

ROWS_IN_BLOCK = 16


@triton.jit
def _gather(table, rows, out, count, width: tl.constexpr, block: tl.constexpr):
    own = tl.program_id(0) * block + tl.arange(0, block)[:, None]
    columns = tl.arange(0, width)[None, :]
    wanted = tl.load(rows + own, own < count)
    values = tl.load(table + wanted * width + columns, own < count)
    tl.store(out + own * width + columns, values, own < count)


def gather(table: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """Return table[rows], on the place of rows. The table's width is a power of two."""
    count, width = rows.numel(), table.shape[1]
    out = torch.empty((*rows.shape, width), dtype=table.dtype, device=rows.device)
    _gather[(triton.cdiv(count, ROWS_IN_BLOCK),)](table, rows, out, count, width, ROWS_IN_BLOCK)
    return out
