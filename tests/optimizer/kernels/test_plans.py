"""Each family's kernel on its samples, with no framework and under the sanitizers."""

import platform

import pytest

from opweld.kernels.toolchain import PATHS
from tests.support.contracts import plan_classes
from tests.support.fuzzing import fuzz
from tests.support.plan_runner import FAMILIES, build_runner, check_samples, samples_of


@pytest.mark.parametrize("path", PATHS[platform.machine()])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_samples_give_their_outputs(family, path):
    check_samples([build_runner(family)], path, samples_of(family))


@pytest.mark.parametrize("family", FAMILIES)
def test_damaged_plans_and_inputs_are_refused_or_answered(family):
    answered, refused = fuzz(family, count=1500, seed=0)
    assert answered > 50 and refused > 50


def test_every_kernel_has_samples():
    assert plan_classes().keys() == {
        sample.plan.op for name in FAMILIES for sample in samples_of(name)
    }
