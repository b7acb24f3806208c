"""Prints tables that read well both in a terminal and as Markdown."""


def print_table(title, header, rows):
    widths = [max(3, *map(len, column)) for column in zip(header, *rows, strict=True)]
    print(f"\n### {title}\n")
    for cells in (header, ["-" * width for width in widths], *rows):
        print("| " + " | ".join(cell.ljust(width) for cell, width in zip(cells, widths, strict=True)) + " |")


def conclude(goals, title="Goals"):
    """Prints the goals, and returns the script's exit status."""
    rows = [[goal.text, goal.measured, "yes" if goal.is_met else "NO"] for goal in goals]
    print_table(title, ["Goal", "Measured", "Met"], rows)
    return 0 if all(goal.is_met for goal in goals) else 1
