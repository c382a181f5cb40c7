"""Rewrites that only remove work."""
