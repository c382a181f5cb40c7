"""The graph that passes rewrite, what is known about it, the matcher and the rewrite driver."""
