"""HTML pages and JSON from results."""
