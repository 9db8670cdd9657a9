"""The index: what every feature does in a corpus, from one pass, on disk and searchable."""
