"""What the built libraries ask of the process that loads them."""

import platform
import re
import subprocess
from functools import cache

import pytest

from opweld.kernels.build import build
from opweld.kernels.toolchain import SOURCES, included_files, run_compiler

# Those of manylinux_2_28.
NEWEST = {"GLIBC": (2, 28), "GLIBCXX": (3, 4, 24), "CXXABI": (1, 3, 11), "GCC": (7, 0, 0)}
SYSTEM = ("libc.so.6", "libm.so.6", "libpthread.so.0", "libdl.so.2", "libstdc++.so.6")
SYSTEM += ("libgcc_s.so.1",)
# `make test-runtimes` loads the library into each release from 2.15 to 2.22.
IN_EVERY_TENSORFLOW = re.compile(
    r"""TF_(
        AllocateOutput | ExpectedOutputDataType | GetInput | Num(Dims|Inputs|Outputs) | Dim
      | (New|Delete)(Buffer|ShapeHandle|Status) | DeleteTensor | Tensor(ByteSize|Data|Type)
      | GetCode | Message | SetStatus | GetSerializedConfigProto
      | (New|Register)KernelBuilder | NewOpDefinitionBuilder | RegisterOpDefinition
      | OpDefinitionBuilder(AddAttr|AddInput|AddOutput|SetShapeInferenceFunction)
      | OpKernel(Construction|Context)_Failure
      | OpKernelConstruction_GetAttr(Bool|Int64|Int64List|Size|String|StringList|TypeList)
      | ShapeInferenceContext(GetInput|SetOutput|SetUnknownShape)
    ) | _ZN10tensorflow12IsMKLEnabledEv""",
    re.VERBOSE,
)
# The startup code of any library looks for these, and does without them.
HOOKS = {"__gmon_start__", "_ITM_registerTMCloneTable", "_ITM_deregisterTMCloneTable"}


def symbols(path, which):
    """Each name, with its kind and its version."""
    listing = subprocess.check_output(["nm", "-D", f"--{which}-only", path], text=True)
    return re.findall(r"(\w) ([^@\s]+)@*(\S*)$", listing, re.MULTILINE)


def is_old(version):
    family, _, number = version.rpartition("_")
    return family in NEWEST and tuple(map(int, re.findall(r"\d+", number))) <= NEWEST[family]


@cache
def in_old_systems():
    """This machine's libraries know the first version that had each of their symbols."""
    here = platform.machine()
    loader = {"x86_64": "ld-linux-x86-64.so.2", "aarch64": "ld-linux-aarch64.so.1"}[here]
    paths = [run_compiler(here, [f"-print-file-name={name}"]).strip() for name in (*SYSTEM, loader)]
    found = (symbol for path in paths for symbol in symbols(path, "defined"))
    return {name for _, name, version in found if is_old(version)}


@pytest.mark.parametrize("library", ["ops", "preload", "kunpeng", "onnx"])
def test_a_library_imports_only_what_every_runtime_and_system_has(library):
    imports = symbols(build(library), "undefined")
    assert [version for _, _, version in imports if version and not is_old(version)] == []
    foreign = {(kind, name) for kind, name, _ in imports if name not in in_old_systems() | HOOKS}
    if library == "kunpeng":
        # For tables by handle, which its ops' definitions demand. It loads without.
        foreign -= {("w", "TF_GetInputTensorFromVariable")}
    assert [name for _, name in foreign if not IN_EVERY_TENSORFLOW.fullmatch(name)] == []
    assert bool(foreign) == (library != "onnx")
    assert library != "preload" or {kind for kind, _ in foreign} == {"w"}


@pytest.mark.parametrize("library", ["ops", "preload", "kunpeng"])
def test_a_library_names_its_needs_and_hides_its_code(library):
    listing = subprocess.check_output(["objdump", "-p", build(library)], text=True)
    framework = set() if library == "preload" else {"libtensorflow_framework.so.2"}
    assert set(re.findall(r"NEEDED\s+(\S+)", listing)) == {*SYSTEM, *framework}
    entry = {"__libc_start_main"} if library == "preload" else set()
    exports = {name for _, name, _ in symbols(build(library), "defined")}
    assert exports == {"opweld_registered_ops", *entry}


def test_the_core_includes_no_framework_header():
    core = SOURCES / "core"
    for source in core.rglob("*.cc"):
        for file in included_files(source):
            assert file.is_relative_to(core.resolve())
            assert not re.search(r'#include [<"](tensorflow|tsl|xla|onnx)', file.read_text())
