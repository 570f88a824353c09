"""One panel for each comparison: a bar at the median, and a dot for each run."""

from pathlib import Path
from statistics import median

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks import core, fleet, sweep
from benchmarks.figures import Figures
from benchmarks.sizes import Sizes

_OURS, _THEIRS = "#2f6fb3", "#b4bac2"


def draw(size: Sizes, results: dict[str, Figures], path: Path) -> None:
    panels: dict[str, Figures] = {}
    if found := results.get("sweep"):
        title = f"Seconds to re-encrypt {size.raced:,} Secrets"
        panels[title] = {name: found[name] for name in sweep.CONTENDERS}
    if found := results.get("core"):
        labels = zip(("Planekeeper", "kopf", "kopf, raw events"), core.PROGRAMS, strict=True)
        panels[f"CPU seconds for {size.objects:,} changes"] = {a: found[f"{b} cpu"] for a, b in labels}
    if found := results.get("fleet"):
        for title, what in (("Peak MiB", "memory"), ("Seconds to start", "start-up")):
            bars = {f"{count:,} policies": found[f"{count} {what}"] for count in fleet.fleets(size)}
            panels[f"{title}, among {size.unrelated:,} other Pods"] = bars
    if not panels:
        path.unlink(missing_ok=True)
        return
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "planekeeper", "font.size": 9}):
        figure = Figure(figsize=(10, 4.4), layout="constrained")
        for number, (title, bars) in enumerate(panels.items(), 1):
            _panel(figure.add_subplot(2, 2, number), title, bars)
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def _panel(axes: Axes, title: str, bars: Figures) -> None:
    for name, values in bars.items():
        ours = name == "Planekeeper" or name.endswith("policies")
        axes.barh(name, median(values), height=0.6, color=_OURS if ours else _THEIRS)
        axes.plot(values, [name] * len(values), ".", color="black", markersize=3)
        label = f"{median(values):.3g}"
        axes.annotate(label, (max(values), name), xytext=(6, 0), textcoords="offset points", va="center")
    axes.set_title(title, loc="left")
    axes.invert_yaxis()
    axes.margins(x=0.12)
    axes.spines[["top", "right"]].set_visible(False)
