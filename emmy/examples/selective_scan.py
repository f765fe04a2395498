"""Mamba's selective scan: h = exp(delta a) h + delta b u for each channel and state, and y = c · h + d u."""

from typing import Any

import emmy
from emmy import Array, Tile


@emmy.kernel
def by_steps(u: Array, delta: Array, a: Array, b: Array, c: Array, d: Array, y: Array, *, BD: int = 128) -> None:
    for batch, ds in emmy.grid((u.shape[0], u.shape[2]), tile=(None, BD)):
        rates = a[ds, :]
        h = emmy.zeros(rates.shape)
        for t in emmy.range(u.shape[1]):
            x, step = u[batch, t, ds].to(emmy.f32), delta[batch, t, ds].to(emmy.f32)
            h[...] = emmy.exp(step[:, None] * rates) * h + (step * x)[:, None] * b[batch, t, :]
            y[batch, t, ds] = ((h * c[batch, t, :]).sum(1) + d[ds] * x).to(y.dtype)


def _then(earlier: tuple[Tile, ...], later: tuple[Tile, ...]) -> tuple[Tile, ...]:
    """Two maps h -> gain h + offset, as one."""
    return earlier[0] * later[0], earlier[1] * later[0] + later[1]


@emmy.kernel
def by_scans(
    u: Array, delta: Array, a: Array, b: Array, c: Array, d: Array, y: Array, *, BD: int = 32, BT: int = 8
) -> None:
    for batch, ds in emmy.grid((u.shape[0], u.shape[2]), tile=(None, BD)):
        rates = a[ds, :]
        h = emmy.zeros(rates.shape)
        for ts in emmy.tiles(u.shape[1], BT):
            x, step = u[batch, ts, ds].to(emmy.f32), delta[batch, ts, ds].to(emmy.f32)
            maps = emmy.exp(step[:, :, None] * rates), (step * x)[:, :, None] * b[batch, ts, None, :]
            gains, offsets = emmy.scan(_then, maps, 0)
            states = gains * h + offsets
            h[...] = states[-1]
            y[batch, ts, ds] = ((states * c[batch, ts, None, :]).sum(2) + d[ds] * x).to(y.dtype)


def selective_scan(
    u: Any, delta: Any, a: Any, b: Any, c: Any, d: Any, *, kernel: emmy.Kernel = by_steps, **tile: int
) -> Any:
    """u, delta: [batch, length, channels]. b, c: [batch, length, states]. a: [channels, states]. d: [channels]."""
    if not (
        u.shape == delta.shape
        and b.shape == c.shape == (*u.shape[:2], a.shape[1])
        and d.shape == a.shape[:1] == u.shape[2:]
    ):
        raise emmy.EmmyError("the batch, length, channels and states must agree in all six arrays.")
    y = emmy.empty(u.shape, emmy.view(u).dtype, like=u)
    kernel(u, delta, a, b, c, d, y, **tile)
    return y
