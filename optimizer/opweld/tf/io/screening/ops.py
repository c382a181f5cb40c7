"""Which ops a model may run.

A stateful op must be listed as harmless. A stateless one passes unless it is listed as harmful,
since TensorFlow calls a few ops stateless that do reach outside the process.
"""

import re

from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.core.framework.op_def_pb2 import OpDef
from tensorflow.core.framework.types_pb2 import DT_STRING

# Ops that may read the model's own files, each with the input that names the file.
CHECKPOINT_READERS = {"Restore": 0, "RestoreSlice": 0, "RestoreV2": 0}
ASSET_READERS = {
    "InitializeTableFromTextFile": 1,
    "InitializeTableFromTextFileV2": 1,
    "ReadFile": 0,
    "TextLineDataset": 0,
    "TFRecordDataset": 0,
    "TFRecordDatasetV2": 0,
}


def _any_of(patterns: str) -> re.Pattern[str]:
    return re.compile(rf"(?:{'|'.join(patterns.split())})(?:V\d)?")


_HARMS = {
    "runs Python": _any_of(r"\w*PyFunc\w*"),
    "runs code that cannot be inspected": _any_of(
        "MlirPassthroughOp XlaCustomCall SymbolicGradient DatasetFromGraph"
    ),
    "uses the network": _any_of(
        r"\w*Rpc\w* Collective\w+ Nccl\w+ RemoteCall _?(Host)?(Send|Recv) DataServiceDataset"
    ),
    "writes files": _any_of(
        r"""Write\w+ Save SaveSlices MergeV2Checkpoints \w*Summary(Db|File)?Writer DumpTensor
        DebugIdentity DebugNanCount DebugNumericSummary"""
    ),
    "reads files": _any_of(
        r"""MatchingFiles ImmutableConst GenerateVocabRemapping LoadAndRemapMatrix Reader\w+
        \w+Reader RecordInput"""
    ),
}
_HARMLESS_STATEFUL = _any_of(
    r"""
    Opweld\w+ KP\w+
    If Case While StatefulPartitionedCall XlaIf XlaWhile XlaCallModule DeviceIndex
    Assert CheckNumerics Print Timestamp Empty DeepCopy GuaranteeConst
    Variable TemporaryVariable VarHandleOp VarIsInitializedOp VariableShape ReadVariableOp
    Assign(Add|Sub)?VariableOp DisableCopyOnRead DestroyResourceOp Mutex MutexLock ConsumeMutexLock
    Resource(Gather|Scatter|Apply|SparseApply|StridedSlice|CountUpTo)\w*
    (Anonymous)?(Mutable)?(Dense)?HashTable(OfTensors)? LookupTable\w+ InitializeTable
    TensorArray\w* Stack(Close|Pop|Push)? \w+Sparse(To|From)TensorsMap
    Random(Crop|Gamma|Poisson|Shuffle|StandardNormal|Uniform|UniformInt) Multinomial Rng\w+
    (Parameterized)?TruncatedNormal SampleDistortedBoundingBox StatelessRandomGetAlg
    Stateful(RandomBinomial|StandardNormal|TruncatedNormal|Uniform\w*) NonDeterministicInts
    \w+CandidateSampler CudnnRNN\w* (Is)?BoostedTrees\w+
    (Padding)?FIFOQueue (Priority|RandomShuffle)Queue Queue\w+
    (Anonymous|OneShot|Make|Delete)?Iterator IteratorGetNext\w* Iterator(From|To)StringHandle
    """
)
# Many stateless dataset ops cache, spill or connect, so these are listed whatever their state.
_HARMLESS_DATASETS = _any_of(
    r"""
    (Tensor|TensorSlice|SparseTensorSlice|Range|Zip|Concatenate|Take|Skip|Repeat|Filter)Dataset
    (Map|ParallelMap|FlatMap|Batch|PaddedBatch|Unbatch|Prefetch|Reduce|Options|Finalize)Dataset
    (AssertCardinality|Model|Optimize)Dataset Dataset(Cardinality|ToSingleElement)
    InitializeTableFromDataset
    """
)
_IN_PLACE = _any_of("Inplace(Update|Add|Sub) _ParallelConcatUpdate")


def may_hold_strings(node: NodeDef) -> bool:
    """Inside a function, a type may be left for the caller to choose."""
    types = [node.attr[name] for name in ("dtype", "T") if name in node.attr]
    return any(value.type == DT_STRING or not value.HasField("type") for value in types)


def objection(node: NodeDef, definition: OpDef) -> str | None:
    """Why `node` must not run. Not for the readers above, which their file name decides."""
    for harm, ops in _HARMS.items():
        if ops.fullmatch(node.op):
            return harm
    if opened := _file_in_attribute(node):
        return opened
    if _IN_PLACE.fullmatch(node.op) and may_hold_strings(node):
        return "overwrites strings in place, and so could change a file name"
    if "Dataset" in node.op:
        harmless = bool(_HARMLESS_DATASETS.fullmatch(node.op))
    else:
        harmless = not definition.is_stateful or bool(_HARMLESS_STATEFUL.fullmatch(node.op))
    return None if harmless else "may reach files or the network"


# Attributes that can name a file, each with the values that do not.
_FILE_ATTRIBUTES = {
    "PrintV2": ("output_stream", rb"stdout|stderr|log\(\w+\)"),
    "DecodeProtoV2": ("descriptor_source", rb"|local://|bytes://.*"),
    "EncodeProto": ("descriptor_source", rb"|local://|bytes://.*"),
    "FixedUnigramCandidateSampler": ("vocab_file", rb""),
}


def _file_in_attribute(node: NodeDef) -> str | None:
    name, harmless = _FILE_ATTRIBUTES.get(node.op, ("", b""))
    if not name or name not in node.attr:
        return None
    value = node.attr[name]
    if value.HasField("s") and re.fullmatch(harmless, value.s, re.DOTALL):
        return None
    return f"opens the file {value.s[:300].decode(errors='replace')!r}"
