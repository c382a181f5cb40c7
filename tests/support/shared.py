"""The real models beside the checkout, for the tests that run only where they exist."""

from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parents[2]
SHARED = REPOSITORY.parent / "shared"

needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="../shared is not there")


def case_folder(name):
    kinds = ("models", "public", "zoo/*")
    return next(path for kind in kinds for path in SHARED.glob(f"{kind}/{name}"))


def case_model(name):
    return next(case_folder(name).glob("model*"))
