// Multiplies float32 rows by bfloat16 weights. Each thread takes a panel of weight rows at a time.

#include "tile.h"

namespace {

constexpr int64_t kPanel = 96;

// Multiplies row t of `x` by the first rows of matrix `chosen[t]`, or gives zeros if there is no
// such matrix. The stack holds bfloat16, or its bits as uint16, and may be a single matrix.
template <typename Precision>
ffi::Error Multiply(ffi::ThreadPool pool, ffi::BufferR2<ffi::F32> x, ffi::AnyBuffer stack,
                    ffi::BufferR1<ffi::S32> chosen, ffi::ResultBufferR2<ffi::F32> out) {
  const int64_t tokens = x.dimensions()[0], inputs = x.dimensions()[1];
  const int64_t outputs = out->dimensions()[1];
  const auto sizes = stack.dimensions();
  const size_t rank = sizes.size();
  if (rank < 2 || ffi::ByteWidth(stack.element_type()) != 2 || inputs % kStep ||
      inputs != sizes[rank - 1] || outputs > sizes[rank - 2] || chosen.dimensions()[0] != tokens ||
      out->dimensions()[0] != tokens)
    return ffi::Error::InvalidArgument("the shapes of a matmul do not fit");
  const auto* weights = static_cast<const uint16_t*>(stack.untyped_data());
  const int64_t each = sizes[rank - 2] * inputs, count = stack.element_count() / each;

  const int64_t stride = Stride<Precision>(inputs);
  Floats* arranged = Scratch(tokens * stride);
  std::vector<Product> products;
  const int32_t* matrices = chosen.typed_data();
  for (int64_t t = 0; t < tokens; ++t) {
    float* row = out->typed_data() + t * outputs;
    if (matrices[t] < 0 || matrices[t] >= count) {
      std::fill_n(row, outputs, 0.0f);
      continue;
    }
    if (!t || matrices[t] != matrices[t - 1])
      products.push_back(
          {arranged + t * stride, weights + matrices[t] * each, row, 0, inputs, outputs});
    ++products.back().tokens;
  }
  InParallel(pool, tokens, tokens * inputs, [&](int64_t t) {
    Arrange<Precision>(x.typed_data() + t * inputs, inputs, arranged + t * stride);
  });

  const int64_t panels = (outputs + kPanel - 1) / kPanel, items = panels * products.size();
  const int64_t passes = std::max<int64_t>(products.size(), tokens / kTokens);
  InParallel(pool, items, passes * outputs * inputs, [&](int64_t item) {
    const Product& p = products[item / panels];
    const int64_t first = item % panels * kPanel;
    const auto next = reinterpret_cast<uintptr_t>(p.weight) + 2 * (first + kPanel) * inputs;
    Panel<Precision>(p, first, kPanel, p.tokens > kTokens ? next : 0);
  });
  return ffi::Error::Success();
}

}  // namespace
