"""Draws the benchmark's three main figures as bars, each panel on a linear scale of its own."""

from tests.bench.subjects import OTHERS

PANELS = [
    ("small", "ms", "Small call, CPU"),
    ("large", "ms", "8 MiB result, CPU"),
    ("idle", "kB", "Idle session, memory"),
]
NAMES = {"floor": "bare relay (floor)", "ours": "mcp-sse-bridge", **{name: name for name in OTHERS}}
LEFT, PANEL, BAR, ROW = 140, 240, 150, 26


def chart(results):
    shapes = [f'<text x="12" y="{56 + ROW * row}">{label}</text>' for row, label in enumerate(NAMES.values())]
    for column, (part, unit, title) in enumerate(PANELS):
        x = LEFT + PANEL * column
        figures = {name: 0 if results[part][name] == "fails" else results[part][name][unit] for name in NAMES}
        shapes.append(f'<text x="{x}" y="26" font-weight="bold">{title}</text>')
        for row, (name, figure) in enumerate(figures.items()):
            y, width = 56 + ROW * row, BAR * figure / max(figures.values())
            colour, label = "#2f66d0" if name == "ours" else "#a8b0bc", f"{figure:,g} {unit}" if figure else "fails"
            shapes.append(f'<rect x="{x}" y="{y - 13}" width="{width:.1f}" height="17" fill="{colour}"/>')
            shapes.append(f'<text x="{x + width + 6:.1f}" y="{y}">{label}</text>')
    size = f'width="{LEFT + PANEL * len(PANELS)}" height="{50 + ROW * len(NAMES)}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13" fill="#1b2028">'
    return "\n".join([head, f'<rect {size} fill="white"/>', *shapes, "</svg>\n"])
