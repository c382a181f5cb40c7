"""Rewrites that give every export one spelling."""
