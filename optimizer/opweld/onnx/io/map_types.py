"""onnx-ir has no map type, and scikit-learn's classifiers return one. So it is kept aside."""

import onnx

MapTypes = dict[str, onnx.TypeProto]


def take_out(graph: onnx.GraphProto) -> MapTypes:
    types = {}
    for info in (*graph.input, *graph.output, *graph.value_info):
        if info.type.HasField("map_type") or info.type.sequence_type.elem_type.HasField("map_type"):
            types[info.name] = onnx.TypeProto.FromString(info.type.SerializeToString())
            info.ClearField("type")
    return types


def put_back(graph: onnx.GraphProto, types: MapTypes) -> None:
    for info in (*graph.input, *graph.output, *graph.value_info):
        if info.name in types:
            info.type.CopyFrom(types[info.name])
