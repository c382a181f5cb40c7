#include "core/dense/chain.h"

#include <numeric>

namespace opweld::dense {

Chain::Operand Chain::new_table(const float* values, int64_t size) {
  // A period of whole cache lines keeps the loads aligned.
  const int64_t period = round_up(kChunk, size < kChunk ? std::lcm(size, 16) : size);
  float* table = tables_.emplace_back(period + kChunk).data();
  for (int64_t i = 0; i < period + kChunk; ++i) table[i] = values[i % size];
  return {Operand::table, static_cast<int64_t>(tables_.size()) - 1, period};
}

void Chain::operator()(float* const* places, int64_t count) const {
  alignas(64) float temporaries[kMaxSteps][kChunk];
  // A step reads at most three operands, and writes one.
  Stream streams[4 * kMaxSteps];
  Stream* stream = streams;
  for (const Operand& operand : operands_) {
    if (operand.kind == Operand::place) {
      float* start = places[operand.index];
      *stream++ = {start, start, start + count};
    } else if (operand.kind == Operand::table) {
      float* start = tables_[operand.index].data();
      *stream++ = {start, start, start + operand.period};
    } else {
      float* start = temporaries[operand.index];
      *stream++ = {start, start, start};
    }
  }
  dispatch(isa_, [&](auto isa) {
    run_chain<isa>(instructions_.data(), instructions_.size(), streams, count);
  });
}

}  // namespace opweld::dense
