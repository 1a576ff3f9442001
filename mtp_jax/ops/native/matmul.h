// Multiplies float32 rows by bfloat16 weights. Each thread takes a panel of weight rows at a time.

#include "call.h"
#include "tile.h"

namespace {

constexpr int64_t kPanel = 96;

// Multiplies row t of `x` by the first rows of a layer's matrix `chosen[t]`, or gives zeros if it
// has no such matrix. The stack's leading axes, if any, run over layers of `count` matrices each.
template <typename Precision>
void Multiply(Call& call) {
  const auto x = call.Floats(3);  // A token's inputs take up the last two axes.
  const auto stack = call.Bfloat16s(kAnyRank);
  const int64_t layer = call.Integer(), count = call.Integer();
  const auto chosen = call.Integers(1);
  const auto out = call.Result(1);
  const int64_t tokens = x.shape[0], inputs = x.shape[1] * x.shape[2];
  const int64_t outputs = out.size / std::max<int64_t>(tokens, 1);
  const size_t rank = stack.shape.size();
  Require(rank >= 2 && stack.size && count > 0 && inputs % kStep == 0 &&
              inputs == stack.shape[rank - 1] && outputs <= stack.shape[rank - 2] &&
              chosen.size == tokens && out.size == tokens * outputs,
          "the shapes of a matmul do not fit");
  const int64_t each = stack.shape[rank - 2] * inputs;
  Require(IsIndex(layer, stack.size / each / count), "the layer of a matmul is out of range");
  const uint16_t* weights = &stack[layer * count * each];

  const int64_t stride = Stride<Precision>(inputs);
  Floats* arranged = Scratch(tokens * stride);
  std::vector<Product> products;
  for (int64_t t = 0; t < tokens; ++t) {
    float* row = &out[t * outputs];
    if (!IsIndex(chosen[t], count)) {
      std::fill_n(row, outputs, 0.0f);
      continue;
    }
    if (!t || chosen[t] != chosen[t - 1])
      products.push_back(
          {arranged + t * stride, weights + chosen[t] * each, row, 0, inputs, outputs});
    ++products.back().tokens;
  }
  call.InParallel(tokens, tokens * inputs, [&](int64_t t) {
    Arrange<Precision>(&x[t * inputs], inputs, arranged + t * stride);
  });

  const int64_t panels = (outputs + kPanel - 1) / kPanel, items = panels * products.size();
  const int64_t passes = std::max<int64_t>(products.size(), tokens / kTokens);
  call.InParallel(items, passes * outputs * inputs, [&](int64_t item) {
    const Product& p = products[item / panels];
    const int64_t first = item % panels * kPanel;
    const auto next = reinterpret_cast<uintptr_t>(p.weight) + 2 * (first + kPanel) * inputs;
    Panel<typename Precision::Multiplier>(p, first, kPanel, p.tokens > kTokens ? next : 0);
  });
}

}  // namespace
