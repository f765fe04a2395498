"""Where a whole model's call spends the GPU's time."""

from collections import Counter
from collections.abc import Callable

import torch

from emmy.bench.harness.measure import wall_seconds
from emmy.bench.harness.turns import Facts
from emmy.runtime.cuda import driver


def kernel_times(run: Callable[[], object]) -> Facts:
    """Microseconds in each kernel. One that starts early, and waits for the one before, counts from that one's end."""
    with torch.profiler.profile(acc_events=True) as profile:
        wall_seconds(run)
    events = [event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    times: Counter[str] = Counter()
    counts: Counter[str] = Counter()
    end = 0.0
    for event in sorted(events, key=lambda event: event.time_range.start):
        times[event.name] += max(event.time_range.end - max(event.time_range.start, end), 0)
        counts[event.name] += 1
        end = max(end, event.time_range.end)
    own = {function.launch.entry for card in driver.cards() for function in card.modules.values()}
    share = sum(times[name] for name in own) / (times.total() or 1)
    return {
        "share": share,
        "kernels": {name[:100]: [counts[name], round(time, 1)] for name, time in times.most_common()},
    }
