// The few parts of ONNX Runtime's C interface that the binding uses, declared from its binary
// layout. That only ever grows, so asking for version 17 works on release 1.17 and all later ones.
// A test holds each position against the real header.
#pragma once

#include <cstddef>
#include <cstdint>

namespace opweld::ort {

constexpr uint32_t kVersion = 17;

struct Status;
struct SessionOptions;
struct Domain;
struct NodeInfo;
struct Context;
struct Value;
struct Layout;

enum ErrorCode : int { kFailure = 1, kInvalidArgument = 2 };
enum Element : int {
  kAnyElement = 0,
  kFloat = 1,
  kUint8 = 2,
  kInt8 = 3,
  kInt32 = 6,
  kInt64 = 7,
  kBool = 9,
  kFloat16 = 10,
  kDouble = 11
};
constexpr int kVariadic = 2;

// The table of functions.
using Api = void (*const)();

struct ApiBase {
  Api* (*api)(uint32_t version);
  const char* (*release)();
};

struct Op {
  template <class Result, class... Arguments>
  using Ask = Result (*)(const Op*, Arguments...);

  uint32_t version;
  void* unused_create;
  Ask<const char*> name, provider;
  Ask<Element, size_t> input_type;
  Ask<size_t> input_count;
  Ask<Element, size_t> output_type;
  Ask<size_t> output_count;
  void* unused_compute;
  void (*destroy)(void* node);
  Ask<int, size_t> input_kind, output_kind, input_memory;
  Ask<int> least_inputs, inputs_are_alike, least_outputs, outputs_are_alike;
  Ask<Status*, Api*, const NodeInfo*, void**> create;
  Status* (*compute)(void* node, Context*);
  void *unused_shapes, *unused_first_opset, *unused_last_opset;
};

// One entry of the table.
template <class Function>
struct Entry {
  int position;

  Function* in(Api* api) const { return reinterpret_cast<Function*>(api[position]); }
};

constexpr Entry<Status*(ErrorCode, const char*)> CreateStatus{0};
constexpr Entry<Status*(const char*, Domain**)> CreateCustomOpDomain{26};
constexpr Entry<Status*(Domain*, const Op*)> CustomOpDomain_Add{27};
constexpr Entry<Status*(SessionOptions*, Domain*)> AddCustomOpDomain{28};
constexpr Entry<Status*(const Value*, void**)> GetTensorMutableData{51};
constexpr Entry<Status*(const Layout*, Element*)> GetTensorElementType{60};
constexpr Entry<Status*(const Layout*, size_t*)> GetDimensionsCount{61};
constexpr Entry<Status*(const Layout*, int64_t*, size_t)> GetDimensions{62};
constexpr Entry<Status*(const Value*, Layout**)> GetTensorTypeAndShape{65};
constexpr Entry<Status*(const Context*, size_t, const Value**)> KernelContext_GetInput{90};
constexpr Entry<Status*(Context*, size_t, const int64_t*, size_t, Value**)> KernelContext_GetOutput{
    91};
constexpr Entry<void(Layout*)> ReleaseTensorTypeAndShapeInfo{99};
constexpr Entry<Status*(const NodeInfo*, size_t*)> KernelInfo_GetInputCount{230};
constexpr Entry<Status*(const NodeInfo*, size_t*)> KernelInfo_GetOutputCount{231};
constexpr Entry<Status*(const NodeInfo*, size_t, int*, const Value**)>
    KernelInfoGetConstantInput_tensor{249};
constexpr Entry<Status*(const Context*, void (*)(void*, size_t), size_t, size_t, void*)>
    KernelContext_ParallelFor{274};

// From release 1.24 on.
constexpr Entry<Status*(const Value*, Element*, const int64_t**, size_t*)>
    GetTensorElementTypeAndShapeDataReference{414};

}  // namespace opweld::ort
