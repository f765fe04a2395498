"""What the tutorials share: random inputs, plots, and whether there is a GPU to time."""

import matplotlib.pyplot as plt
import numpy as np

import emmy
from emmy import testing

_random = np.random.default_rng(0)


def normal(*shape, dtype=np.float16):
    return _random.standard_normal(shape).astype(dtype)


def can_time():
    """Whether kernels run on a GPU that PyTorch sees too. If not, it says so."""
    if (device := emmy.current_options().device) != "cuda":
        print(f"Not measured: kernels run on {device!r} here, and timing needs a GPU.")
        return False
    try:
        testing.torch_on_gpu()
    except emmy.EmmyError as error:
        print(f"Not measured: {error}")
        return False
    return True


def normal_on_gpu(*shape):
    import torch

    return torch.randn(shape, dtype=torch.float16, device="cuda")


def bars(values, title, spec=".3g"):
    """One labelled bar for each item of a dict."""
    _, axes = plt.subplots(figsize=(7, 0.9 + 0.32 * len(values)), layout="constrained")
    axes.bar_label(axes.barh(list(values), list(values.values())), fmt=f"{{:{spec}}}", padding=3)
    axes.invert_yaxis()
    axes.margins(x=0.15)
    axes.set_title(title, loc="left", fontsize=11)
    axes.spines[["top", "right"]].set_visible(False)
    plt.show()


def lines(points, xlabel, ylabel, *, log_y=False):
    """`points` is {x: {name: y}}, and each name gets a line. The x axis is logarithmic."""
    _, axes = plt.subplots(figsize=(7, 3.5), layout="constrained")
    for name in next(iter(points.values())):
        axes.plot(list(points), [values[name] for values in points.values()], "o-", label=name)
    axes.set(xscale="log", yscale="log" if log_y else "linear", xlabel=xlabel, ylabel=ylabel)
    axes.set_xticks(list(points), [f"{x:,}" for x in points])
    axes.set_xticks([], minor=True)
    if not log_y:
        axes.set_ylim(bottom=0)
    axes.grid(alpha=0.3)
    axes.legend()
    plt.show()


def images(arrays):
    """The 2-D arrays of a dict, side by side."""
    _, row = plt.subplots(1, len(arrays), figsize=(3.5 * len(arrays), 3.3), layout="constrained", squeeze=False)
    for axes, (title, array) in zip(row[0], arrays.items(), strict=True):
        axes.imshow(array, interpolation="nearest")
        axes.set_title(title, fontsize=11)
    plt.show()
