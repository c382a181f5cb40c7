"""Nodes, what is proven about their values, and the driver of all rewrites."""
