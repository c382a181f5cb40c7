#include <map>

#include "check.h"
#include "core/columns/hashing.h"
#include "core/columns/plan.h"
#include "core/columns/vocabulary.h"

using namespace opweld;
using namespace opweld::columns;
using Integers = std::vector<int64_t>;

// TensorFlow's is not linked here. This one collides often, which suits the vocabulary's test.
uint64_t util::Fingerprint64(const char* text, size_t length) {
  return length ? uint8_t(text[0]) % 5 : 0;
}

void expect(const char* what, bool condition) { expect_close(what, 0, condition, true, 0, 0); }

struct Text {
  Integers integers;
  Floats reals;
  std::vector<std::string> words;
};

// Two outputs of one column over `ids[B, K]`, less negative ids: beside `x[B, 2]`, and added to
// `x * matrix` and a bias. The inputs are the ids, the table, x and the weights.
Text plan_for(int64_t rows, int64_t width, const char* combiner, bool weighted) {
  Text text{{4, /*dense*/ 0, 1, /*feature*/ 0, /*literal*/ 0, /*>=*/1, 2, /*groups*/ 2},
            {},
            {"dense", "feature", "literal", "GreaterEqual"}};
  const auto add = [&](Integers more) {
    text.integers.insert(text.integers.end(), more.begin(), more.end());
  };
  const auto add_column = [&] {
    add({width, 1, /*slots*/ 0, 1, 3, weighted ? 3 : -1, /*default*/ -1, 1, 0, 0, 0, 0, 1});
    add({width, 0, /*shards*/ 1, 1, 0, rows});
    text.words.insert(text.words.end(), {combiner, "any"});
    text.reals.insert(text.reals.end(), {0, 0});
  };
  add({0, 1, 1, width + 2, 0, 2});
  add_column();
  add({2, 0, 2, 0});
  add({1, 1, 1, width, width, 2});
  text.reals.insert(text.reals.end(), width, 0.5);
  add_column();
  add({width, 0, 2, 2 * width});
  text.reals.insert(text.reals.end(), 2 * width, 3);
  return text;
}

struct Case {
  int64_t batch, per_row, rows, width;
  Integers ids = Integers(batch * per_row);
  Floats table = random_floats(rows * width), x = random_floats(batch * 2);
  Floats weights = random_floats(batch * per_row);

  Case(int64_t batch, int64_t per_row, int64_t rows, int64_t width)
      : batch(batch), per_row(per_row), rows(rows), width(width) {
    const Floats draws = random_floats(ids.size());
    for (size_t i = 0; i < ids.size(); ++i)
      ids[i] = std::floor((draws[i] + 1) / 2 * (rows + 2)) - 2;
    for (float& weight : weights) weight += 2;
  }

  std::map<int, Floats> run(Isa isa, const Text& text) const {
    const int64_t id_dims[] = {batch, per_row}, table_dims[] = {rows, width}, x_dims[] = {batch, 2};
    Request request;
    request.inputs = {{Type::int64, ids.data(), id_dims, 2, batch * per_row},
                      {Type::float32, table.data(), table_dims, 2, rows * width},
                      {Type::float32, x.data(), x_dims, 2, batch * 2},
                      {Type::float32, weights.data(), id_dims, 2, batch * per_row}};
    std::map<int, Floats> outputs;
    Plan({text.integers, text.reals, text.words})
        .run(isa, request, [&](int at, const Integers& shape) {
          return (outputs[at] = Floats(product_of(shape.data(), shape.size()), NAN)).data();
        });
    return outputs;
  }

  bool is_rejected(Isa isa, const Text& text) const try {
    run(isa, text);
    return false;
  } catch (const std::invalid_argument&) {
    return true;
  }

  double combined(int64_t row, int64_t column, std::string_view combiner, bool weighted) const {
    double sum = 0, total = 0, squares = 0;
    for (int64_t i = row * per_row; i < (row + 1) * per_row; ++i) {
      if (ids[i] < 0) continue;
      const double weight = weighted ? weights[i] : 1;
      sum += weight * table[ids[i] * width + column], total += weight, squares += weight * weight;
    }
    if (combiner == "sum" || total == 0) return sum;
    return sum / (combiner == "mean" ? total : std::sqrt(squares));
  }
};

void test_lookup(Isa isa, const Case& given, const char* combiner, bool weighted) {
  std::vector<double> joined, summed;
  for (int64_t row = 0; row < given.batch; ++row) {
    const float* x = &given.x[2 * row];
    for (int64_t column = 0; column < given.width; ++column) {
      joined.push_back(given.combined(row, column, combiner, weighted));
      summed.push_back(joined.back() + 3 * (x[0] + x[1]) + 0.5);
    }
    joined.insert(joined.end(), x, x + 2);
  }
  auto outputs = given.run(isa, plan_for(given.rows, given.width, combiner, weighted));
  expect_close("side by side", outputs[0], joined);
  expect_close("summed", outputs[1], summed);
}

void test_bad_requests(Isa isa) {
  for (int64_t per_row : {1, 3}) {
    Case given(4, per_row, 6, 5);
    expect("a table smaller than planned", given.is_rejected(isa, plan_for(7, 5, "sum", false)));
    for (int64_t id : {int64_t{6}, int64_t{1} << 32, INT64_MAX}) {
      given.ids.back() = id;
      expect("an id out of range", given.is_rejected(isa, plan_for(6, 5, "sum", false)));
    }
  }
}

// A plan comes from a model file. The sanitizers watch what a damaged one does.
void test_damaged_plans(Isa isa) {
  const Text good = plan_for(6, 5, "mean", true);
  const Case given(4, 3, 6, 5);
  int rejected = 0;
  for (size_t at = 0; at < good.integers.size(); ++at) {
    for (int64_t value : Integers{INT64_MIN, -1, 0, 1, 2, 3, 100, INT64_MAX}) {
      Text damaged = good;
      damaged.integers[at] = value;
      rejected += given.is_rejected(isa, damaged);
    }
    Text cut = good;
    cut.integers.resize(at);
    expect("a plan that is cut short", given.is_rejected(isa, cut));
  }
  expect("damaged plans", rejected > 200);
}

void test_hashing() {
  // The example in the appendix of the SipHash paper.
  const std::string_view message("\0\1\2\3\4\5\6\7\10\11\12\13\14\15\16", 15);
  expect("siphash", siphash(0x0706050403020100, 0x0f0e0d0c0b0a0908, message) == 0xa129ca6149be45e5);

  for (uint64_t divisor : Integers{1, 2, 3, 1000, 1 << 20, int64_t{1} << 32, INT64_MAX}) {
    const uint64_t top = ~uint64_t{0}, multiple = top / divisor * divisor;
    for (uint64_t x : {uint64_t{0}, divisor - 1, divisor, multiple - 1, multiple, top}) {
      expect("modulus", Modulus(divisor)(x) == x % divisor);
    }
  }

  std::vector<std::pair<std::string, int64_t>> entries;
  for (int id = 0; id < 100; ++id) entries.emplace_back(std::to_string(2 * id), id);
  const Vocabulary known(entries);
  for (int number = 0; number < 200; ++number) {
    const std::string word = std::to_string(number);
    expect("vocabulary", known.find(word, fingerprint(word), -1) == (number % 2 ? -1 : number / 2));
  }
}

void test(Isa isa) {
  for (int64_t width : {1, 2, 3, 4, 7, 8, 15, 16, 17, 31, 33, 70}) {
    for (int64_t batch : {0, 1, 19}) {
      for (int64_t per_row : {0, 1, 5}) {
        const Case given(batch, per_row, 9, width);
        for (const char* combiner : {"sum", "mean", "sqrtn"}) {
          for (bool weighted : {false, true}) test_lookup(isa, given, combiner, weighted);
        }
      }
    }
  }
  test_bad_requests(isa);
  test_damaged_plans(isa);
  test_hashing();
}
