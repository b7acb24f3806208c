"""A report as text for the terminal, as JUnit XML and as an HTML page."""
