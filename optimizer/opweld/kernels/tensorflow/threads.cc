// The C API shows no thread pool, so calls use the core's, within the session's limit.
#include <sched.h>

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <cstring>

#include "tensorflow/op.h"

#pragma weak TF_GetSerializedConfigProto

namespace opweld {
namespace {

uint64_t read_varint(const uint8_t*& at, const uint8_t* end) {
  uint64_t value = 0;
  for (int shift = 0; at < end && shift < 64; shift += 7) {
    value |= uint64_t{*at & 0x7fu} << shift;
    if (*at++ < 0x80) break;
  }
  return value;
}

// Field 2 of a ConfigProto. Fields are written in order, and field 1 is a map.
int intra_op_threads(const TF_Buffer& config) {
  constexpr uint64_t kDeviceCountTag = 1 << 3 | 2, kIntraOpTag = 2 << 3;
  const uint8_t* at = static_cast<const uint8_t*>(config.data);
  for (const uint8_t* end = at + config.length; at < end;) {
    const uint64_t tag = read_varint(at, end), value = read_varint(at, end);
    if (tag != kDeviceCountTag) return tag == kIntraOpTag ? static_cast<int>(value) : 0;
    at += std::min<uint64_t>(value, end - at);
  }
  return 0;
}

int configured_threads(TF_OpKernelContext* context) {
  if (!TF_GetSerializedConfigProto) return 0;
  Status status;
  TF_Buffer* config = TF_NewBuffer();
  TF_GetSerializedConfigProto(context, config, status);
  const int threads = TF_GetCode(status) == TF_OK ? intra_op_threads(*config) : 0;
  TF_DeleteBuffer(config);
  return threads;
}

// TensorFlow's own rule: the session's setting, else the environment's, else every CPU.
int allowed_threads(TF_OpKernelContext* context) {
  cpu_set_t set;
  const int cpus = sched_getaffinity(0, sizeof set, &set) == 0 ? CPU_COUNT(&set) : 1;
  int threads = configured_threads(context);
  if (const char* text = std::getenv("TF_NUM_INTRAOP_THREADS"); text && threads == 0) {
    std::from_chars(text, text + std::strlen(text), threads);
  }
  return threads == 0 ? cpus : std::clamp(threads, 1, cpus);
}

}  // namespace

Threads Context::lend_threads(int wanted) {
  if (allowed_threads_ == 0) allowed_threads_ = allowed_threads(handle_);
  return std::min<int>(allowed_threads_, wanted);
}

}  // namespace opweld
