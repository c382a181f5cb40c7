"""Keeps a large model's job within its memory."""

import ctypes
import gc

import psutil


def release_freed_memory() -> None:
    """glibc keeps what a model's tables were read into, which can be hundreds of megabytes."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def resident_bytes() -> int:
    """What this process holds on to."""
    gc.collect()
    release_freed_memory()
    return psutil.Process().memory_info().rss
