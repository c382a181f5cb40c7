// A kernel is a class that is built from a plan and run on tensors. It knows no framework:
//
//   class Scale : public Kernel {
//    public:
//     explicit Scale(const Field& plan) : factor_(plan["factor"].real()) {}
//     void run(Call& call) const override {
//       const Tensor x = call.input(0), y = call.allocate<float>(0, x.shape());
//       scale(x.data<float>(), factor_, x.size(), y.data<float>());
//     }
//    private:
//     float factor_;
//   };
//   const Offer<Scale> scale_op("OpweldScale");
//
// That makes it an op of every runtime. Requests call `run` concurrently. Neither the plan nor the
// tensors are trusted: `fail` on whatever does not fit.
#pragma once

#include "core/fields.h"
#include "core/parallel.h"
#include "core/scratch.h"
#include "core/tensor.h"

namespace opweld {

// One request's call of a kernel. Each binding implements it. Only the calling thread may use it,
// and the tensors that it hands out last until `run` returns.
class Call {
 public:
  int input_count() const { return input_count_; }
  int output_count() const { return output_count_; }

  // Read in place. It asks the runtime each time, so keep the result.
  Tensor input(int64_t index);

  // An output of uninitialized numbers. Fails unless the node gives this output that type.
  Tensor allocate(int64_t index, Type type, const Shape& shape);
  template <class T>
  Tensor allocate(int64_t index, const Shape& shape) {
    return allocate(index, kTypeOf<T>, shape);
  }
  // An output of text, which is copied.
  void write_texts(int64_t index, const Shape& shape, const std::string_view* texts);

  // As many as the runtime allows and `work` is worth, in multiply-adds or their equivalent.
  Threads threads_for(double work);

  Scratch scratch;

 protected:
  Call(int input_count, int output_count)
      : input_count_(input_count), output_count_(output_count) {}
  ~Call() = default;

  // These are given only indices in range, and shapes whose size in bytes is valid.
  virtual Tensor read_input(int index) = 0;
  virtual void* allocate_numbers(int index, Type type, const Shape& shape) = 0;
  virtual void copy_texts(int index, const Shape& shape, const std::string_view* texts) = 0;
  // At most `wanted`, which is above 1.
  virtual Threads lend_threads(int wanted) = 0;

 private:
  void check_output(int64_t index, Type type, const Shape& shape) const;

  int input_count_, output_count_;
};

class Kernel {
 public:
  virtual ~Kernel() = default;
  virtual void run(Call& call) const = 0;
};

struct KernelType {
  const char* op;
  Kernel* (*build)(const Field& plan);

  // The caller deletes it. Fails unless `encoded` is a valid plan for this op, all of which the
  // kernel has read. The kernel keeps no reference to `encoded`.
  Kernel* load(std::string_view encoded) const;
};

// Each binding defines this. It is called once for each kernel, while the library is loaded and
// perhaps before the binding's own static objects are constructed.
void offer(KernelType type);

template <class Built>
struct Offer {
  explicit Offer(const char* op) {
    offer({op, [](const Field& plan) -> Kernel* { return new Built(plan); }});
  }
};

}  // namespace opweld
