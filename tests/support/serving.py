"""What TensorFlow Serving would make of a result: its C++ loader, and the ops of release 2.15."""

import ctypes
from ctypes import byref, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

TENSORFLOW = Path(tf.__file__).parent
_STRING_BYTES = 24

# Each op that a portable result may gain, with its attributes in TensorFlow 2.15.1.
_OPS_OF_2_15 = {
    "AddN": "N T",
    "Assert": "T summarize",
    "AssignVariableOp": "dtype validate_shape",
    "AsString": "T precision scientific shortest width fill",
    "BiasAdd": "T data_format",
    "Bitcast": "T type",
    "Bucketize": "T boundaries",
    "Cast": "SrcT DstT Truncate",
    "ConcatV2": "N T Tidx",
    "Const": "value dtype",
    "ExpandDims": "T Tdim",
    "Fill": "T index_type",
    "GatherV2": "batch_dims Tparams Tindices Taxis",
    "LookupTableFindV2": "Tin Tout",
    "MatMul": "transpose_a transpose_b T",
    "OneHot": "axis T TI",
    "Pack": "N T axis",
    "PlaceholderWithDefault": "dtype shape",
    "ReadVariableOp": "dtype",
    "Reshape": "T Tshape",
    "ResourceGather": "batch_dims validate_indices dtype Tindices",
    "RestoreV2": "dtypes",
    "Slice": "T Index",
    "SplitV": "num_split T Tlen",
    "StringToHashBucketFast": "num_buckets",
    "StringToHashBucketStrong": "num_buckets key",
    "Sum": "keep_dims T Tidx",
    "UnsortedSegmentSum": "T Tindices Tnumsegments",
    "VarHandleOp": "container shared_name debug_name dtype shape allowed_devices",
    **dict.fromkeys(["LogicalAnd", "LogicalOr", "NoOp"], ""),
    **dict.fromkeys(["Equal", "NotEqual"], "T incompatible_shape_error"),
    **dict.fromkeys(["Shape", "Size"], "T out_type"),
    "EnsureShape": "T shape",
    "HostConst": "value dtype",
    "Snapshot": "T",
    "Squeeze": "T squeeze_dims",
    **dict.fromkeys(["AddV2", "Sub", "Mul", "RealDiv", "DivNoNan", "FloorMod", "Sqrt"], "T"),
    **dict.fromkeys(["Square", "Minimum", "Maximum", "Less", "Greater", "GreaterEqual"], "T"),
    **dict.fromkeys(["Fingerprint", "Identity", "SelectV2"], "T"),
    **{
        f"SparseSegment{combiner}WithNumSegments": "T Tidx Tnumsegments Tsegmentids"
        for combiner in ("Sum", "Mean", "SqrtN")
    },
}


def _meta_graph(folder):
    return SavedModel.FromString((folder / "saved_model.pb").read_bytes()).meta_graphs[0]


def _vocabulary(folder):
    """Each op of a SavedModel, alone and with each attribute that it is given."""
    graph = _meta_graph(folder).graph_def
    nodes = [*graph.node, *(node for f in graph.library.function for node in f.node_def)]
    return {(n.op, name) for n in nodes for name in ["", *n.attr] if not name.startswith("_")}


def newer_than_2_15(original, result):
    """The ops and attributes that `result` has gained, and that are not known to be that old."""
    old = {(op, name) for op, names in _OPS_OF_2_15.items() for name in ["", *names.split()]}
    original_ops = {op for op, _ in _vocabulary(original)}
    gained = _vocabulary(result) - old - _vocabulary(original)
    # An exporter may have left out a type that has a default.
    return {(op, name) for op, name in gained if name != "T" or op not in original_ops}


class _Port(ctypes.Structure):
    _fields_ = (("operation", c_void_p), ("index", c_int))


def _call(name, *arguments, result=c_void_p):
    function = getattr(ctypes.CDLL(str(TENSORFLOW / "libtensorflow_cc.so.2")), f"TF_{name}")
    function.restype = result
    value = function(*arguments)
    return c_void_p(value) if result is c_void_p else value


def _checked(name, *arguments):
    status = _call("NewStatus")
    value = _call(name, *arguments, status)
    assert not _call("GetCode", status, result=c_int), _call("Message", status, result=c_char_p)
    return value


def _strings(texts):
    size = c_size_t(_STRING_BYTES * len(texts))
    tensor = _call(
        "AllocateTensor", tf.string.as_datatype_enum, byref(c_int64(len(texts))), 1, size
    )
    for at, text in enumerate(texts):
        element = c_void_p(_call("TensorData", tensor).value + at * _STRING_BYTES)
        _call("StringInit", element)
        _call("StringCopy", element, text, c_size_t(len(text)))
    return tensor


def serve_in_cpp(folder, texts):
    """Loads a model whose input `x` is a vector of strings, and gives its floats `y`, flattened."""
    graph, tags = _call("NewGraph"), (c_char_p * 1)(b"serve")
    options = _call("NewSessionOptions")
    session = _checked(
        "LoadSessionFromSavedModel", options, None, bytes(folder), tags, 1, graph, None
    )

    def port(info):
        name, _, index = info.name.partition(":")
        return byref(_Port(_call("GraphOperationByName", graph, name.encode()), int(index)))

    signature, answer = _meta_graph(folder).signature_def["serving_default"], c_void_p()
    feeds = port(signature.inputs["x"]), byref(_strings(texts)), 1
    fetches = port(signature.outputs["y"]), byref(answer), 1
    _checked("SessionRun", session, None, *feeds, *fetches, None, 0, None)
    size = _call("TensorByteSize", answer, result=c_size_t)
    values = np.frombuffer(ctypes.string_at(_call("TensorData", answer), size), np.float32)
    _checked("DeleteSession", session)
    return values
