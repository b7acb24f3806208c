"""torch's symbolic sizes, and what a trace assumes of them, as our formulas."""
