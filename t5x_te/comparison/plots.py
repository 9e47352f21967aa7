"""The figure of `compare --plot`, and what the notebook's figures share with it."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from t5x_te.comparison.run_folder import RunFolder, curve, loss_curve, metric_curves
from t5x_te.errors import UserError
from t5x_te.reporting.files import writing

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# Okabe and Ito's colours, and dashes that keep curves apart where they coincide.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")
_DASHES = ("-", "--", ":", "-.")
_LEAST_POINTS = 3  # Of a curve.


def plot_curves(runs: Sequence[RunFolder]) -> "Figure | None":
    """A figure of any runs: the training loss, the learning rate, and each task's held-out loss and metrics."""
    panels: dict[str, dict[int, dict[int, float]]] = {}
    for index, run in enumerate(runs):
        loss = f"loss ({run.other_loss})" if run.other_loss else "loss per token"
        curves = {f"Training {loss}": loss_curve(run.train)}
        curves["Learning rate"] = curve(run.train, "learning_rate/current")
        curves |= {f"{task}: held-out {loss}": loss_curve(rows) for task, rows in run.held_out.items()}
        for task, rows in run.task_metrics.items():
            curves |= {f"{task}: {name}": values for name, values in metric_curves(rows).items()}
        for title in filter(curves.get, curves):
            panels.setdefault(title, {})[index] = curves[title]
    if not panels:
        return None
    columns = min(len(panels), 3)
    height = -(-len(panels) // columns)
    figure, lines = new_figure(4 * columns, 3 * height + 0.6), {}
    for place, (title, by_run) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(height, columns, place)
        for index, values in by_run.items():
            draw_curve(
                axes, values, marker="." if len(values) < 30 else "", label=runs[index].name, **line_style(index)
            )
            lines[index] = axes.lines[-1]
        label_curves(axes, title)
    figure.legend(handles=[lines[i] for i in sorted(lines)], loc="outside lower center", ncols=columns, frameon=False)
    return figure


def save_curves(runs: Sequence[RunFolder], path: Path) -> None:
    figure = plot_curves(runs)
    if figure is None:
        raise UserError("These runs have no metrics to plot yet.")
    if path.suffix[1:].lower() not in figure.canvas.get_supported_filetypes():
        raise UserError(f"--plot is {str(path)!r}; name a file that ends in .png, .svg or .pdf.")
    with writing(path):
        figure.savefig(path)


def new_figure(width: float, height: float) -> "Figure":
    try:
        from matplotlib import pyplot
    except ImportError:
        raise UserError("Plots need matplotlib. Install it with: pip install '.[notebook]'") from None
    figure = pyplot.figure(figsize=(width, height), layout="constrained")
    pyplot.close(figure)  # A notebook would otherwise show it twice.
    return figure


def line_style(index: int) -> dict[str, Any]:
    return {"color": COLOURS[index % len(COLOURS)], "linestyle": _DASHES[index % len(_DASHES)]}


def label_curves(axes: "Axes", title: str) -> None:
    axes.set_title(title, fontsize="medium")
    axes.set_xlabel("Step")
    axes.locator_params(axis="x", integer=True, nbins=5)
    axes.set_visible(bool(axes.lines))
    tidy(axes)


def draw_curve(axes: "Axes", values: dict[int, float], **style: Any) -> None:
    if 0 < len(values) < _LEAST_POINTS:  # A line would claim to know the way between them.
        style |= {"linestyle": "none", "marker": "o", "markerfacecolor": "none"}
    if values:
        axes.plot(list(values), list(values.values()), **style)


def tidy(axes: "Axes") -> None:
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
