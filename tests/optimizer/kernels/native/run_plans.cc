// The smallest binding of the core: runs the cases on its standard input, with no framework.
// `tests/support/plan_runner.py` writes the cases and reads the answers.
#include <sys/time.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>

#include "core/isa.h"
#include "core/kernel.h"

using namespace opweld;

// A plan may ask for any amount of memory, and must then fail as it would on a small machine.
void* operator new(size_t bytes) {
  void* memory = bytes < (32 << 20) ? std::malloc(bytes) : nullptr;
  return memory ? memory : throw std::bad_alloc();
}
void* operator new(size_t bytes, const std::nothrow_t&) noexcept { return std::malloc(bytes); }
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, size_t) noexcept { std::free(memory); }

namespace {

KernelType offered[64];
int offered_count = 0;

int64_t read_number() {
  int64_t number;
  if (std::fread(&number, sizeof number, 1, stdin) != 1) std::exit(0);
  return number;
}

// Sized exactly, so that AddressSanitizer sees overruns.
using Bytes = std::vector<char>;

Bytes read_bytes() {
  Bytes bytes(read_number());
  if (!bytes.empty() && std::fread(bytes.data(), bytes.size(), 1, stdin) != 1) std::exit(2);
  return bytes;
}

std::string_view view(const Bytes& bytes) { return {bytes.data(), bytes.size()}; }
void write_number(int64_t number) { std::fwrite(&number, sizeof number, 1, stdout); }

void write_bytes(std::string_view bytes) {
  write_number(bytes.size());
  if (!bytes.empty()) std::fwrite(bytes.data(), bytes.size(), 1, stdout);
}

// One piece of all the numbers, or one for each text.
struct Array {
  Type type = Type::other;
  Shape shape;
  std::vector<Bytes> pieces;
};

Array read_array() {
  Array array{Type(read_number()), Shape(read_number())};
  for (int64_t& dim : array.shape) dim = read_number();
  for (int64_t left = read_number(); left > 0; --left) array.pieces.push_back(read_bytes());
  return array;
}

void write_array(const Array& array) {
  write_number(static_cast<int>(array.type));
  write_number(array.shape.size());
  for (int64_t dim : array.shape) write_number(dim);
  write_number(array.pieces.size());
  for (const Bytes& piece : array.pieces) write_bytes(view(piece));
}

class Case final : public Call {
 public:
  Case(const std::vector<Array>& inputs, std::vector<Array>& outputs)
      : Call(inputs.size(), outputs.size()), inputs_(inputs), outputs_(outputs) {}

 private:
  Tensor read_input(int index) override {
    const Array& array = inputs_[index];
    const void* data = array.type == Type::text ? words_of(array) : nullptr;
    return {array.type, data ? data : array.pieces[0].data(), array.shape.data(),
            int(array.shape.size())};
  }

  const void* words_of(const Array& array) {
    auto* words = scratch.take<std::string_view>(array.pieces.size());
    for (size_t i = 0; i < array.pieces.size(); ++i) words[i] = view(array.pieces[i]);
    return words;
  }

  void* allocate_numbers(int index, Type type, const Shape& shape) override {
    // Ones everywhere are NaN, so an element that is never written shows.
    outputs_[index] = {type, shape, {Bytes(product_of(shape) * size_of(type), -1)}};
    return outputs_[index].pieces[0].data();
  }

  void copy_texts(int index, const Shape& shape, const std::string_view* texts) override {
    outputs_[index] = {Type::text, shape};
    for (int64_t i = 0; i < product_of(shape); ++i) {
      outputs_[index].pieces.emplace_back(texts[i].begin(), texts[i].end());
    }
  }

  Threads lend_threads(int) override { return 2; }

  const std::vector<Array>& inputs_;
  std::vector<Array>& outputs_;
};

Kernel* load(std::string_view op, Bytes plan) {
  for (int i = 0; i < offered_count; ++i) {
    if (offered[i].op == op) return offered[i].load(view(plan));
  }
  fail("no kernel is offered as ", op);
}

void answer_case() {
  const Bytes op = read_bytes();
  Bytes plan = read_bytes();
  std::vector<Array> inputs(read_number()), outputs(read_number());
  for (Array& input : inputs) input = read_array();
  // A case that computes for this long hangs, and the signal ends the program.
  const itimerval limit{{}, {30, 0}};
  setitimer(ITIMER_VIRTUAL, &limit, nullptr);
  std::string problem;
  try {
    const std::unique_ptr<Kernel> kernel(load(view(op), std::move(plan)));
    Case call(inputs, outputs);
    kernel->run(call);
  } catch (const std::invalid_argument& error) {
    problem = error.what();
    if (problem.empty()) std::abort();
  } catch (const std::bad_alloc&) {
    problem = "out of memory";
  } catch (const std::length_error&) {
    problem = "out of memory";
  }
  write_bytes(problem);
  for (size_t i = 0; problem.empty() && i < outputs.size(); ++i) write_array(outputs[i]);
  std::fflush(stdout);
}

}  // namespace

void opweld::offer(KernelType type) { offered[offered_count++] = type; }

int main(int argc, char** argv) {
  if (argc != 2) return 2;
  setenv("OPWELD_ISA", argv[1], 1);
  if (std::strcmp(name_of(active_isa()), argv[1]) != 0) return 77;
  for (;;) answer_case();
}
