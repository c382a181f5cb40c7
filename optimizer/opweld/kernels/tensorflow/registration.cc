#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <new>
#include <stdexcept>

#include "core/onednn.h"
#include "tensorflow/op.h"

namespace tensorflow {
[[gnu::weak, gnu::visibility("default")]] bool IsMKLEnabled();
}  // namespace tensorflow

// Every optimized model carries a copy of the library, and TensorFlow refuses a second kernel for
// an op. So all copies in a process share one list of the ops that are registered: the dynamic
// loader merges a "unique" symbol even across RTLD_LOCAL. Released libraries depend on this
// symbol's name and on the list's layout.
struct RegisteredOp {
  const char* name;
  const RegisteredOp* next;
};
extern "C" __attribute__((visibility("default"))) const RegisteredOp* opweld_registered_ops;
asm(".pushsection .bss\n"
    ".globl opweld_registered_ops\n"
    ".type opweld_registered_ops, %gnu_unique_object\n"
    ".size opweld_registered_ops, 8\n"
    ".balign 8\n"
    "opweld_registered_ops: .zero 8\n"
    ".popsection");

namespace opweld {
namespace {

// Needs no lock: the loader runs one library's initializers at a time.
bool claim(const char* name) {
  for (const RegisteredOp* op = opweld_registered_ops; op; op = op->next) {
    if (std::strcmp(op->name, name) == 0) return false;
  }
  opweld_registered_ops = new RegisteredOp{name, opweld_registered_ops};
  return true;
}

void describe_exception(TF_Status* status) {
  try {
    throw;
  } catch (const Error& error) {
    TF_SetStatus(status, error.code, error.message.c_str());
  } catch (const std::bad_alloc&) {
    TF_SetStatus(status, TF_RESOURCE_EXHAUSTED, "out of memory");
  } catch (const std::invalid_argument& error) {
    TF_SetStatus(status, TF_INVALID_ARGUMENT, error.what());
  } catch (const std::exception& error) {
    TF_SetStatus(status, TF_INTERNAL, error.what());
  }
}

// An op, and one of the two ways to build its kernels.
struct Declared {
  OpDefinition op;
  Builder from_attrs;
  KernelType from_plan;
};

// The shape that the model declares for an input. A negative size stands for any.
struct InputShape {
  int64_t input;
  Shape sizes;

  void check(Call& call) const {
    const Tensor given = call.input(input);
    bool fits = given.rank() == int64_t(sizes.size());
    for (int axis = 0; fits && axis < given.rank(); ++axis) {
      fits = sizes[axis] < 0 || sizes[axis] == given.dims()[axis];
    }
    if (!fits) fail("an input has shape ", given.shape(), ", but the model declares ", sizes);
  }
};

// Each is an input's number, its rank and its sizes, since the C API reads no list of shapes.
std::vector<InputShape> read_input_shapes(const std::vector<int64_t>& numbers) {
  std::vector<InputShape> shapes;
  for (auto at = numbers.begin(); at != numbers.end(); at += 2 + at[1]) {
    const int64_t left = numbers.end() - at - 2;
    require(left >= 0 && at[1] >= 0 && at[1] <= left, "input_shapes ends too early");
    shapes.push_back({at[0], Shape(at + 2, at + 2 + at[1])});
  }
  return shapes;
}

struct Node {
  ~Node() { delete kernel; }

  std::vector<InputShape> input_shapes;
  const Kernel* kernel;
  std::atomic<int> allowed_threads{0};
};

// The C API gives a kernel's constructor no argument of ours, so each op has one of its own.
constexpr int kMostOps = 32;
// Filled by other files' initializers, so it must have none of its own.
const Declared* declared[kMostOps];
int declared_count = 0, registered_count = 0;

Node* create(const Declared& factory, TF_OpKernelConstruction* construction) try {
#if defined(__x86_64__)
  runtime_uses_onednn = tensorflow::IsMKLEnabled && tensorflow::IsMKLEnabled();
#endif
  const Attrs attrs(construction);
  if (factory.from_attrs) return new Node{{}, factory.from_attrs(attrs)};
  return new Node{read_input_shapes(attrs.integers("input_shapes")),
                  factory.from_plan.load(attrs.text("plan"))};
} catch (...) {
  Status status;
  describe_exception(status);
  TF_OpKernelConstruction_Failure(construction, status);
  return nullptr;
}

template <int... positions>
auto creator(int position, std::integer_sequence<int, positions...>) {
  using Creator = void* (*)(TF_OpKernelConstruction*);
  static constexpr Creator kCreators[] = {[](TF_OpKernelConstruction* construction) -> void* {
    return create(*declared[positions], construction);
  }...};
  return kCreators[position];
}

void compute(void* created, TF_OpKernelContext* handle) try {
  Node& node = *static_cast<Node*>(created);
  Context context(handle, node.allowed_threads);
  for (const InputShape& shape : node.input_shapes) shape.check(context);
  node.kernel->run(context);
} catch (...) {
  Status status;
  describe_exception(status);
  TF_OpKernelContext_Failure(handle, status);
}

void destroy(void* node) { delete static_cast<Node*>(node); }

void register_op(int position) {
  const OpDefinition& op = declared[position]->op;
  if (!claim(op.name)) return;
  TF_OpDefinitionBuilder* builder = TF_NewOpDefinitionBuilder(op.name);
  for (const char* input : op.inputs)
    if (input) TF_OpDefinitionBuilderAddInput(builder, input);
  for (const char* output : op.outputs)
    if (output) TF_OpDefinitionBuilderAddOutput(builder, output);
  for (const char* attr : op.attrs)
    if (attr) TF_OpDefinitionBuilderAddAttr(builder, attr);
  TF_OpDefinitionBuilderSetShapeInferenceFunction(builder, op.shapes);

  Status status;
  TF_RegisterOpDefinition(builder, status);
  if (TF_GetCode(status) == TF_OK) {
    const auto create = creator(position, std::make_integer_sequence<int, kMostOps>());
    TF_KernelBuilder* kernel = TF_NewKernelBuilder(op.name, "CPU", create, compute, destroy);
    TF_RegisterKernelBuilder(op.name, kernel, status);
  }
  if (TF_GetCode(status) != TF_OK) {
    std::fprintf(stderr, "opweld: cannot register %s: %s\n", op.name, TF_Message(status));
  }
}

void declare(const Declared& op) {
  if (declared_count == kMostOps) std::abort();
  declared[declared_count++] = new Declared(op);
  if (kRegistersAtLoad) register_declared_ops();
}

}  // namespace

void register_declared_ops() {
  while (registered_count < declared_count) register_op(registered_count++);
}

void register_once(const OpDefinition& op, Builder build) { declare({op, build, {}}); }

void offer(KernelType type) {
  const OpDefinition op{type.op,
                        {"inputs: Tinputs"},
                        {"outputs: Toutputs"},
                        {"Tinputs: list(type) >= 1", "Toutputs: list(type) >= 1", "plan: string",
                         "input_shapes: list(int) = []"}};
  declare({op, nullptr, type});
}

}  // namespace opweld
