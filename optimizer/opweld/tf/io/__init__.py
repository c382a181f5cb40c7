"""From an export on disk to a flat graph, and back."""
