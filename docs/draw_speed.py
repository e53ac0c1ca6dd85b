"""Draw the README's chart from the columns "native / fastest peer" of performance.md."""

from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parent
SECTIONS = {"Time of value and gradient": "tab:blue", "SciPy's solvers": "tab:orange"}
COLUMN = "native / fastest peer"


def ratios(section: str) -> dict[str, float]:
    text = (DOCS / "performance.md").read_text().partition(f"## {section}\n")[2]
    table = next(block for block in text.split("\n\n") if f"| {COLUMN} |" in block)
    head, _, *rows = (line.strip("| ").split(" | ") for line in table.splitlines())
    return {row[0]: float(row[head.index(COLUMN)]) for row in rows if "**" not in row[0]}


def main() -> None:
    plt.rcParams.update({"svg.hashsalt": "speed", "svg.fonttype": "none", "font.size": 9})
    figure, axes = plt.subplots(figsize=(7, 3.4), layout="constrained")
    labels = ["against JAX, PyTorch, PyTensor and autograd", "against diffrax and CasADi"]
    for (section, colour), label in zip(SECTIONS.items(), labels, strict=True):
        names, heights = zip(*sorted(ratios(section).items(), key=lambda x: x[1]), strict=True)
        bars = axes.barh(names, [x - 1 for x in heights], left=1, color=colour, label=label)
        axes.bar_label(bars, [f"{x:.3g}" for x in heights], padding=3)
    axes.set(xscale="log", xlim=(1, 100), xlabel="times as fast as the fastest peer")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(DOCS / "speed.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
