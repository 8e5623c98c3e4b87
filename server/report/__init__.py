"""A run as a chart, and as a page."""
