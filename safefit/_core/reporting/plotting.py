"""The picture of a report."""

import textwrap
from typing import Any

from safefit._core.memory.sizes import MIB

_LINE, _MARK, _QUIET = "#1f6fb2", "#c4501b", "#666666"
_MOST_EXPLAINED = 5


def plot_report(report: dict[str, Any]) -> Any:
    """Draw the loss and the memory of a report's `to_dict()`, and return the matplotlib Figure."""
    try:
        from matplotlib import pyplot
    except ImportError:
        raise ImportError("Plotting a report needs matplotlib. Run: pip install 'safefit[plot]'") from None
    losses = report["loss_history"]
    figure, grid = pyplot.subplots(
        1 + bool(losses), sharex=True, squeeze=False, figsize=(7.5, 4.8 if losses else 3), layout="constrained"
    )
    panels = list(grid[:, 0])
    panels[0].set_title(f"{report['strategy']} ({report['status']})", loc="left", fontsize=10, parse_math=False)
    if losses:
        _draw_loss(panels[0], losses)
    _draw_memory(panels[-1], report)
    for panel in panels:
        panel.spines[["top", "right"]].set_visible(False)
    _mark_fallbacks(figure, panels, list(zip(report["fallback_seconds"], report["fallbacks"], strict=False)))
    return figure


def _draw_loss(panel: Any, history: list[tuple[float, float]]) -> None:
    seconds, losses = zip(*history, strict=True)
    panel.plot(seconds, losses, color=_LINE, marker="." if len(losses) < 40 else None)
    panel.set_ylabel("loss")
    # One wild trial point of a line search would flatten all the rest.
    low, usual = min(losses), max(losses[0], sorted(losses)[len(losses) * 9 // 10])
    if max(losses) - low > 3 * (usual - low) > 0:
        panel.set_ylim(low - 0.05 * (usual - low), usual + 0.3 * (usual - low))


def _draw_memory(panel: Any, report: dict[str, Any]) -> None:
    history = [(0.0, 0), *report["memory_history"], (report["seconds"], report["kept_bytes"])]
    seconds, held = [when for when, _ in history], [size / MIB for _, size in history]
    panel.plot(seconds, held, color=_LINE)
    panel.fill_between(seconds, held, color=_LINE, alpha=0.15, linewidth=0)
    peak, limit = report["peak_bytes"], report["limit_bytes"]
    in_sight = limit is not None and limit <= 4 * peak
    for name, size, side in [("peak", peak, "left"), *[("limit", limit, "right")] * in_sight]:
        panel.axhline(size / MIB, color=_QUIET, linestyle=":" if name == "peak" else "--", linewidth=1)
        where = {"transform": panel.get_yaxis_transform(), "ha": side, "va": "bottom"}
        panel.text(0.01 if side == "left" else 0.99, size / MIB, name, color=_QUIET, fontsize=9, **where)
    top = 1.15 * max(peak, limit if in_sight else 0) / MIB
    panel.set(xlabel="seconds", ylabel=f"MiB on {report['device']}", xlim=(0, None), ylim=(0, top or 1))


def _mark_fallbacks(figure: Any, panels: list[Any], fallbacks: list[tuple[float, str]]) -> None:
    for number, (seconds, text) in enumerate(fallbacks, start=1):
        label = textwrap.fill(f"At {seconds:.3g} s: {text}", 115).replace("$", r"\$")
        for panel in panels:
            explained = panel is panels[0] and number <= _MOST_EXPLAINED
            panel.axvline(seconds, color=_MARK, linewidth=1.2, label=label if explained else None)
    if fallbacks:
        figure.set_figheight(figure.get_figheight() + 0.3 * min(len(fallbacks), _MOST_EXPLAINED))
        figure.legend(loc="outside lower left", fontsize=8, frameon=False)
