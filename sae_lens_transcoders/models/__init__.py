"""Language models: loading them, and finding their MLPs."""
