"""The options that change generated code, resolved: no "ask the card" is left in them."""

from dataclasses import dataclass

from emmy.hardware.targets import Target

STREAM_K = "stream_k"  # pairs of blocks share the tiles of a ragged last wave


@dataclass(frozen=True)
class Settings:
    target: Target
    accumulate: str = "fp32"  # or "hybrid", "fp16"
    promote_every: int = 64
    transport: str = "auto"  # or "tma", "cp_async"
    warps: int | None = None  # those that compute; a producer warp comes on top
    stages: int | None = None
    cluster: int | tuple[int, ...] | None = None  # blocks in all, or blocks along each of the grid's last axes
    f32_products: str = "exact"  # or "tf32"
    split: int | str | None = None  # blocks of a cluster that share each tile's loops, or STREAM_K
    batch_invariant: bool = False  # no sum's order may follow from a length that a batch can change
