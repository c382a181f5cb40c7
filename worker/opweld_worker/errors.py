"""Failures of the service, as opposed to those of a model."""

from opweld.errors import OpweldError


class UnavailableError(OpweldError):
    code = "unavailable"


class StorageFullError(OpweldError):
    code = "storage_full"


class WorkerDiskError(StorageFullError):
    def __init__(self) -> None:
        super().__init__("the worker's disk is full")


class QueueFullError(OpweldError):
    code = "queue_full"


class ArtifactMissingError(OpweldError):
    code = "artifact_missing"


class CrashError(OpweldError):
    code = "crashed"


class TimeLimitError(OpweldError):
    code = "timed_out"


class MemoryLimitError(OpweldError):
    code = "out_of_memory"


class StartupError(OpweldError):
    code = "cannot_start"
