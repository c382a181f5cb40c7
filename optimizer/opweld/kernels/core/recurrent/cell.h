// What all kinds of cell share. A kind is one file in `cells/`, which is listed nowhere:
//
//   struct Plain : Cell { explicit Plain(const Field& plan); PackedMatrix weights; };
//   template <> void advance<kIsa>(const Plain& cell, const Step& step) { ... }
//   const OfferCell<Plain, kIsa> plain("plain");
#pragma once

#include <vector>

#include "core/fields.h"
#include "core/matmul.h"

namespace opweld {

// One step of some rows. `projected` holds `x @ input_weights + bias`, and may be overwritten, as
// may `scratch`, which is as wide. `states` holds each row's states side by side.
struct Step {
  int64_t round, rows;
  Rows projected, states, scratch;
  // One for each row, if the cell `attends`.
  const float* scores;
};

struct Cell {
  explicit Cell(const Field& plan);
  virtual ~Cell() = default;
  virtual void run(Isa isa, const Step& step) const = 0;

  // The elements of a parameter, which must have this shape.
  static std::vector<float> floats(const Field& field, const Shape& shape);

  // The first state is the output. `columns` is the width of the projected input.
  std::vector<int64_t> states;
  int64_t state_width = 0, features, columns;
  // Without columns, the input is projected already.
  PackedMatrix input;
  std::vector<float> bias;
  // That of a hard sigmoid, or NaN if gates are sigmoids.
  float gate_slope;
  bool attends = false;
};

// The caller deletes it.
Cell* load_cell(const Field& plan);

struct CellKind {
  const char* name;
  Cell* (*build)(const Field& plan);
  const CellKind* next;
};
// Returns the kind that was offered before.
const CellKind* offer_cell(const CellKind* kind);

template <Isa, class Kind>
void advance(const Kind& cell, const Step& step);

// Only the scalar path runs on every CPU, so only it may have a static initializer.
template <class Kind, Isa>
struct OfferCell {
  constexpr explicit OfferCell(const char*) {}
};

template <class Kind>
struct OfferCell<Kind, Isa::scalar> : CellKind {
  struct Runnable final : Kind {
    using Kind::Kind;
    void run(Isa isa, const Step& step) const override {
      dispatch(isa, [&](auto path) { advance<path, Kind>(*this, step); });
    }
  };
  explicit OfferCell(const char* name)
      : CellKind{name, [](const Field& plan) -> Cell* { return new Runnable(plan); },
                 offer_cell(this)} {}
};

}  // namespace opweld
