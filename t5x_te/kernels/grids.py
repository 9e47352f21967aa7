"""How the FP8 and norm kernels divide their work among blocks of threads. `plan` reads it too, so it needs no Mosaic.

NCCL holds a few multiprocessors while a collective runs. A grid that exactly fills the GPU would then take two waves
in place of one, so the cast and norm kernels launch several waves of short blocks.
"""

MULTIPROCESSORS = 132  # of an H100 SXM or an H200
TILE = 64  # the rows and columns that a warpgroup casts at a time

# The most blocks that a GPU holds at once, by the registers of each kernel's lightest form.
RESIDENT_CAST_BLOCKS = 6 * MULTIPROCESSORS
RESIDENT_NORM_BLOCKS = 3 * MULTIPROCESSORS
_WAVES = 4

AMAX_SLOTS = _WAVES * RESIDENT_CAST_BLOCKS  # in which a kernel reports an amax: at least one for each block
NORM_BLOCKS = _WAVES * RESIDENT_NORM_BLOCKS

GEMM_ROWS = 128  # of a block's tile
GEMM_CLUSTER = 2  # blocks, which take tiles one above the other and share one fetch of the weights


def cast_blocks(tiles: int, slots: int) -> int:
    """Each takes at least two tiles, so that it fetches one while it casts the other."""
    return min(max(tiles // 2, 1), slots)


def gemm_columns(precise: bool) -> int:
    """Of a block's tile. Precise accumulation keeps two sums of each result, so half as many fit in the registers."""
    return 128 if precise else 256
