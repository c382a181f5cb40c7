#include "core/matmul.h"

#include "check.h"

using namespace opweld;

enum class Addend { none, bias, in_place };

void check_product(Isa isa, int rows, int depth, int columns, Addend kind) {
  const Floats left = random_floats(rows * depth), right = random_floats(depth * columns);
  const Floats bias = random_floats(columns);
  Floats result = random_floats(rows * columns);

  std::vector<double> want(result.size());
  for (int i = 0; i < rows; ++i) {
    for (int j = 0; j < columns; ++j) {
      double sum = kind == Addend::none   ? 0
                   : kind == Addend::bias ? bias[j]
                                          : result[i * columns + j];
      for (int k = 0; k < depth; ++k) sum += double{left[i * depth + k]} * right[k * columns + j];
      want[i * columns + j] = sum;
    }
  }

  const PackedMatrix packed({right.data(), columns}, depth, columns);
  const ConstRows addends[] = {{}, {bias.data(), 0}, {result.data(), columns}};
  dispatch(isa, [&](auto path) {
    multiply<path>({left.data(), depth}, rows, packed, addends[static_cast<int>(kind)],
                   {result.data(), columns});
  });
  expect_close("product", result, want, 1e-6 * (depth + 1));
}

void check_transposed_packing() {
  const Floats values = random_floats(19 * 5);
  PackedMatrix packed(5, 19);
  packed.pack_transposed({values.data(), 5});
  for (int i = 0; i < 19 * 5; ++i) expect_close("packed", i, *packed.at(i % 5, i / 5), values[i]);
}

// Padding times infinity is NaN, which must stay in the padding.
void check_infinity_and_strides(Isa isa) {
  const Floats left = {INFINITY, 1, 99, 2, 3}, right = {1, -1, 0, 1, 1, 1};
  Floats result(7, 42);
  dispatch(isa, [&](auto path) {
    multiply<path>({left.data(), 3}, 2, PackedMatrix({right.data(), 3}, 2, 3), {},
                   {result.data(), 4});
  });
  expect_close("strided", result, Floats{INFINITY, -INFINITY, NAN, 42, 5, 1, 3});
}

// The activation must wait for the last block of a deep product.
void check_activations(Isa isa) {
  Floats left(3 * 1500, -1), result(3);
  left[1499] = 2000;
  left[1500] = NAN;
  const PackedMatrix ones({Floats(1500, 1).data(), 1}, 1500, 1);
  for (Activation activation : {Activation::relu, Activation::relu_without_nan}) {
    dispatch(isa, [&](auto path) {
      multiply<path>({left.data(), 1500}, 3, ones, {}, {result.data(), 1}, activation);
    });
    expect_close("activated", result, Floats{501, activation == Activation::relu ? NAN : 0, 0});
  }
}

void test(Isa isa) {
  check_activations(isa);
  int turn = 0;
  for (int rows : {0, 1, 2, 3, 4, 5, 6, 7, 13}) {
    for (int columns : {0, 1, 3, 8, 15, 16, 17, 33, 49, 64, 65, 90, 100, 127, 145}) {
      for (int depth : {0, 1, 7, 18}) check_product(isa, rows, depth, columns, Addend(turn++ % 3));
    }
  }
  for (Addend kind : {Addend::none, Addend::bias, Addend::in_place}) {
    check_product(isa, 151, 5, 21, kind);
    check_product(isa, 7, 2051, 19, kind);
  }
  check_transposed_packing();
  check_infinity_and_strides(isa);
}
