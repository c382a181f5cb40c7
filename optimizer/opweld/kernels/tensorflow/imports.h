// All that the library needs of TensorFlow. Each release from 2.15 to 2.22 exports it.
//
// The binding refers to these weakly, so that the same objects can be preloaded into a process
// without TensorFlow. The file of `start/` that a library is linked with decides what is required.
#pragma once

// clang-format off
#define OPWELD_FOR_EACH_IMPORT(X) \
  X(TF_AllocateOutput) \
  X(TF_DeleteBuffer) \
  X(TF_DeleteShapeHandle) \
  X(TF_DeleteStatus) \
  X(TF_DeleteTensor) \
  X(TF_Dim) \
  X(TF_ExpectedOutputDataType) \
  X(TF_GetCode) \
  X(TF_GetInput) \
  X(TF_Message) \
  X(TF_NewBuffer) \
  X(TF_NewKernelBuilder) \
  X(TF_NewOpDefinitionBuilder) \
  X(TF_NewShapeHandle) \
  X(TF_NewStatus) \
  X(TF_NumDims) \
  X(TF_NumInputs) \
  X(TF_NumOutputs) \
  X(TF_OpDefinitionBuilderAddAttr) \
  X(TF_OpDefinitionBuilderAddInput) \
  X(TF_OpDefinitionBuilderAddOutput) \
  X(TF_OpDefinitionBuilderSetShapeInferenceFunction) \
  X(TF_OpKernelConstruction_Failure) \
  X(TF_OpKernelConstruction_GetAttrBool) \
  X(TF_OpKernelConstruction_GetAttrInt64) \
  X(TF_OpKernelConstruction_GetAttrInt64List) \
  X(TF_OpKernelConstruction_GetAttrSize) \
  X(TF_OpKernelConstruction_GetAttrString) \
  X(TF_OpKernelConstruction_GetAttrStringList) \
  X(TF_OpKernelConstruction_GetAttrTypeList) \
  X(TF_OpKernelContext_Failure) \
  X(TF_RegisterKernelBuilder) \
  X(TF_RegisterOpDefinition) \
  X(TF_SetStatus) \
  X(TF_ShapeInferenceContextGetInput) \
  X(TF_ShapeInferenceContextSetOutput) \
  X(TF_ShapeInferenceContextSetUnknownShape) \
  X(TF_TensorData) \
  X(TF_TensorType)
// clang-format on

namespace opweld {

// Whether ops are registered as the library is loaded. Each file of `start/` defines it.
extern const bool kRegistersAtLoad;

// Registers the ops that have been declared so far, and are not registered yet.
void register_declared_ops();

}  // namespace opweld
