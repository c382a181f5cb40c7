#include <cstdio>
#include <cstring>
#include <new>
#include <stdexcept>

#include "common/op.h"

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

// With this defined here, std::vector does not demand the libstdc++ of GCC 11.
namespace std {
void __throw_bad_array_new_length() { throw bad_alloc(); }
}  // namespace std

namespace opweld::detail {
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

}  // namespace

void register_once(const OpDefinition& op, void* (*create)(TF_OpKernelConstruction*),
                   void (*compute)(void*, TF_OpKernelContext*), void (*destroy)(void*)) {
  if (!claim(op.name)) return;
  TF_OpDefinitionBuilder* builder = TF_NewOpDefinitionBuilder(op.name);
  for (const char* input : op.inputs) TF_OpDefinitionBuilderAddInput(builder, input);
  for (const char* output : op.outputs) TF_OpDefinitionBuilderAddOutput(builder, output);
  for (const char* attr : op.attrs) TF_OpDefinitionBuilderAddAttr(builder, attr);
  TF_OpDefinitionBuilderSetIsStateful(builder, op.stateful);
  TF_OpDefinitionBuilderSetShapeInferenceFunction(builder, op.shapes);

  Status status;
  TF_RegisterOpDefinition(builder, status);
  if (TF_GetCode(status) == TF_OK) {
    TF_KernelBuilder* kernel = TF_NewKernelBuilder(op.name, "CPU", create, compute, destroy);
    TF_RegisterKernelBuilder(op.name, kernel, status);
  }
  if (TF_GetCode(status) != TF_OK) {
    std::fprintf(stderr, "opweld: cannot register %s: %s\n", op.name, TF_Message(status));
  }
}

void report_failure(TF_OpKernelConstruction* construction) {
  Status status;
  describe_exception(status);
  TF_OpKernelConstruction_Failure(construction, status);
}

void report_failure(TF_OpKernelContext* context) {
  Status status;
  describe_exception(status);
  TF_OpKernelContext_Failure(context, status);
}

}  // namespace opweld::detail
