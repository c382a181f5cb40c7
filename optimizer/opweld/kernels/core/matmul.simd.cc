// A tile of the result stays in registers while a block of the depth streams past it. Blocks are
// sized so that the panels under a tile stay in the level 2 cache for all the rows of a block.
#include "core/matmul.h"
#include "core/simd.h"

namespace opweld {
namespace {

constexpr int kPanel = PackedMatrix::kPanel;
// The largest tile whose sums and operands fit the registers: 32 of them, or 16.
constexpr int kTileRows = kIsa == Isa::scalar ? 1 : kIsa == Isa::neon ? 5 : 6;
constexpr int kTileVectors = kIsa == Isa::avx2 || kIsa == Isa::baseline ? 2 : 4;
// A single row needs a wider tile to keep enough independent sums in flight.
constexpr int kSingleRowVectors = 8;
constexpr int64_t kBlockRows = 24 * kTileRows;
constexpr int64_t kBlockDepth = 1024;

struct Tile {
  ConstRows left;
  const float* right;
  int64_t panel_stride, depth;
  ConstRows addend;
  Rows result;
  int last_lanes;
  Activation activation;
};

template <int kRows, int kVectors>
void multiply_tile(const Tile& tile) {
  Vec sums[kRows][kVectors];
  OPWELD_UNROLL
  for (int r = 0; r < kRows; ++r) {
    OPWELD_UNROLL
    for (int v = 0; v < kVectors; ++v) sums[r][v] = Vec{};
  }

  const float* right = tile.right;
  for (int64_t k = 0; k < tile.depth; ++k, right += kPanel) {
    Vec weights[kVectors];
    OPWELD_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      weights[v] = load(right + v * kLanes / kPanel * tile.panel_stride + v * kLanes % kPanel);
    }
    OPWELD_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Vec x = splat(tile.left[r][k]);
      OPWELD_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[r][v] = fma(x, weights[v], sums[r][v]);
    }
  }

  // Copies, because a store could alias `tile` for all the compiler knows.
  const ConstRows addend = tile.addend;
  const Rows result = tile.result;
  const int last_lanes = tile.last_lanes;
  const Activation activation = tile.activation;
  constexpr int kLast = kVectors - 1;
  OPWELD_UNROLL
  for (int r = 0; r < kRows; ++r) {
    if (addend.data) {
      OPWELD_UNROLL
      for (int v = 0; v < kLast; ++v) sums[r][v] += load(addend[r] + v * kLanes);
      sums[r][kLast] += load(addend[r] + kLast * kLanes, last_lanes);
    }
    if (activation == Activation::relu) {
      OPWELD_UNROLL
      for (Vec& sum : sums[r]) sum = at_least(sum, Vec{});
    } else if (activation == Activation::relu_without_nan) {
      OPWELD_UNROLL
      for (Vec& sum : sums[r]) sum = at_least(Vec{}, sum);
    }
    OPWELD_UNROLL
    for (int v = 0; v < kLast; ++v) store(result[r] + v * kLanes, sums[r][v]);
    store(result[r] + kLast * kLanes, sums[r][kLast], last_lanes);
  }
}

using TileFunction = void (*)(const Tile&);

template <int kRows, int kVectors>
TileFunction tile_of_width(int vectors) {
  if constexpr (kVectors > 1) {
    if (vectors < kVectors) return tile_of_width<kRows, kVectors - 1>(vectors);
  }
  return multiply_tile<kRows, kVectors>;
}

template <int kRows = kTileRows>
TileFunction tile_function(int rows, int vectors) {
  if constexpr (kRows == 1) {
    return tile_of_width<1, kSingleRowVectors>(vectors);
  } else {
    return rows == kRows ? tile_of_width<kRows, kTileVectors>(vectors)
                         : tile_function<kRows - 1>(rows, vectors);
  }
}

int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

ConstRows offset(ConstRows rows, int64_t row, int64_t column) {
  return rows.data ? ConstRows{rows[row] + column, rows.stride} : rows;
}

void multiply_block(ConstRows left, int64_t rows, const PackedMatrix& right, int64_t first_k,
                    ConstRows addend, Rows result, Activation activation) {
  const int64_t width = (rows == 1 ? kSingleRowVectors : kTileVectors) * kLanes;
  Tile tile;
  tile.panel_stride = right.panel_stride();
  tile.depth = smaller(kBlockDepth, right.depth() - first_k);
  tile.activation = first_k + tile.depth == right.depth() ? activation : Activation::none;
  for (int64_t column = 0; column < right.columns(); column += width) {
    const int columns = smaller(width, right.columns() - column);
    const int vectors = ceil_div(columns, kLanes);
    tile.right = right.at(first_k, column);
    tile.last_lanes = columns - (vectors - 1) * kLanes;
    for (int64_t row = 0, height; row < rows; row += height) {
      // Two tiles of middling height are faster than a full one and a sliver.
      const int64_t rest = rows - row;
      height = rest <= kTileRows ? rest : smaller(kTileRows, (rest + 1) / 2);
      tile.left = offset(left, row, first_k);
      tile.addend = offset(addend, row, column);
      tile.result = {result[row] + column, result.stride};
      tile_function(height, vectors)(tile);
    }
  }
}

}  // namespace

template <>
void multiply<kIsa>(ConstRows left, int64_t rows, const PackedMatrix& right, ConstRows addend,
                    Rows result, Activation activation) {
  for (int64_t row = 0; row < rows; row += kBlockRows) {
    const Rows block{result[row], result.stride};
    for (int64_t k = 0; k == 0 || k < right.depth(); k += kBlockDepth) {
      multiply_block(offset(left, row, 0), smaller(kBlockRows, rows - row), right, k,
                     k == 0 ? offset(addend, row, 0) : ConstRows(block), block, activation);
    }
  }
}

}  // namespace opweld
