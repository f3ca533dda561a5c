"""Memory against its limits, epoch by epoch."""

from collections.abc import Sequence
from typing import Any

# Each can be read on white and on black.
_USED, _PEAK, _LIMIT, _MARK = "#2a7fd4", "#d9822b", "#d64550", "#8a8a8a"
_NEAR = 4  # A limit more than this many times the peak would flatten the curves, and is only named.


def plot_memory(rows: Sequence[dict[str, Any]], marks: Sequence[tuple[int, str]] = ()) -> Any:
    """A figure of `rows` from a report or a log. `marks` are (epoch, label)."""
    try:
        from matplotlib import pyplot, ticker
    except ImportError as error:
        raise ImportError("Plotting needs matplotlib: pip install matplotlib") from error
    if not rows:
        raise ValueError("There is nothing to plot: no epoch has finished.")
    places = {key: name for key, name in (("host", "Host"), ("gpu", "GPU")) if f"{key}_mem_mb" in rows[-1]}
    size = (7, 0.6 + 2.6 * len(places))
    figure, panels = pyplot.subplots(len(places), sharex=True, squeeze=False, figsize=size, layout="constrained")
    epochs = [row["epoch"] + 1 for row in rows]
    labels: dict[int, list[str]] = {}
    for epoch, label in marks:
        labels.setdefault(epoch + 1, []).append(label)
    for axes, (key, name) in zip(panels[:, 0], places.items(), strict=True):
        used, peak, limit = ([row.get(f"{key}_{part}_mb") for row in rows] for part in ("mem", "peak", "limit"))
        top, lowest = max(filter(None, peak), default=1), min(filter(None, limit), default=None)
        dots = {"marker": "o", "markersize": 4} if len(rows) <= 40 else {}
        axes.plot(epochs, peak, color=_PEAK, label="peak", linewidth=3, **dots)  # Shows where the two coincide.
        axes.plot(epochs, used, color=_USED, label="at the epoch's end", **dots)
        title = f"{name} memory"
        if lowest and lowest <= top * _NEAR:
            axes.plot(epochs, limit, color=_LIMIT, linestyle="--", marker="_", label="limit")
            top = max(top, *filter(None, limit))
        elif lowest:
            title += f" (limit {lowest:,.0f} MiB)"
        for epoch, texts in labels.items():
            axes.axvline(epoch, color=_MARK, linestyle=":")
            place = {"xycoords": ("data", "axes fraction"), "xytext": (4, -3), "textcoords": "offset points"}
            axes.annotate(f"batch {', '.join(texts[:3])}", (epoch, 1), va="top", fontsize="small", **place)
        axes.set_title(title, loc="left")
        axes.set(ylabel="MiB", ylim=(0, top * 1.15))
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(loc="lower right", ncols=3, frameon=False, fontsize="small")
    axes.set_xlabel("epoch")
    axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True, min_n_ticks=1))
    if "inline" in pyplot.get_backend():
        pyplot.close(figure)  # A notebook shows what is returned, and would show an open figure again.
    return figure
