// Rows of float32 times bfloat16 weights.
//
// An output's sum has one order, whatever the other rows are and whichever thread takes it. The
// inputs go in spans of kSpan. In a span, lane i adds up pair i of every kStep inputs, by fused
// multiply-adds; the lanes are added by halving; and the spans are added from first to last.

#include <vector>

#include "common.h"

namespace {

using Pairs = uint32_t __attribute__((vector_size(4 * kLanes), aligned(2), may_alias));

// A tile of kRows weight rows by kTokens tokens fills the vector registers.
constexpr int kRows = kLanes == 16 ? 4 : 3, kTokens = kLanes == 16 ? 6 : 4;
constexpr int64_t kStep = 2 * kLanes;
constexpr int64_t kSpan = 1024;  // A tile's tokens stay in the first cache for a span.
constexpr int64_t kPanel = 96;   // Weight rows that a thread takes at a time.

// Consecutive tokens that meet one matrix.
struct Product {
  const Floats* x;
  const uint16_t* weight;
  float* out;
  int64_t tokens, outputs;
};

struct Shape {
  int64_t inputs, x_stride, out_stride;
};

// One span of a tile. Its rows lie `apart`, since memory serves a few long streams best.
// Meanwhile it fetches the weights from `ahead` on, `pace` bytes at a time.
template <int Tokens>
void Tile(const Product& p, const Shape& shape, int64_t token, int64_t top, int64_t apart,
          int64_t from, uintptr_t& ahead, int64_t pace) {
  const Pairs* rows[kRows];
  for (int r = 0; r < kRows; ++r) {
    int64_t row = std::min(top + r * apart, p.outputs - 1);
    rows[r] = reinterpret_cast<const Pairs*>(p.weight + row * shape.inputs + from);
  }
  const Floats* x = p.x + token * shape.x_stride + from / kLanes;
  const int64_t steps = std::min(kSpan, shape.inputs - from) / kStep, stride = shape.x_stride;
  Floats sums[Tokens][kRows] = {};
  uintptr_t next = ahead;
  for (int64_t i = 0; i < steps; ++i) {
#pragma GCC unroll 2
    for (int odd = 0; odd < 2; ++odd) {
      Floats w[kRows];
      static const volatile uint32_t kUpperHalf = 0xffff0000;  // No register is free to hold it.
      const uint32_t mask = odd ? kUpperHalf : 0;
#pragma GCC unroll 8
      for (int r = 0; r < kRows; ++r)
        w[r] = (Floats)(odd ? rows[r][i] & mask : rows[r][i] << 16);
#pragma GCC unroll 8
      for (int t = 0; t < Tokens; ++t) {
        Floats value = x[t * stride + 2 * i + odd];
        asm("" : "+v"(value));  // One load for all the rows.
#pragma GCC unroll 8
        for (int r = 0; r < kRows; ++r) sums[t][r] = MULTIPLY_ADD(value, w[r], sums[t][r]);
      }
#pragma GCC unroll 8
      for (int line = 0; line < kLanes / 8; ++line, next += pace)
        __builtin_prefetch(reinterpret_cast<const void*>(next), 0, 2);
      // Or the compiler keeps the pairs for the odd half, in registers that the sums need.
      asm volatile("" ::: "memory");
    }
  }
  ahead = next;
#pragma GCC unroll 8
  for (int t = 0; t < Tokens; ++t) {
    float* out = p.out + (token + t) * shape.out_stride + top;
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r)
      if (top + r * apart < p.outputs)
        out[r * apart] = (from ? out[r * apart] : 0.0f) + AddLanes(sums[t][r]);
  }
}

template <int Tokens = kTokens, typename... Arguments>
void TileOf(int64_t tokens, Arguments&&... arguments) {
  if (tokens == Tokens) return Tile<Tokens>(arguments...);
  if constexpr (Tokens > 1) TileOf<Tokens - 1>(tokens, arguments...);
}

// All tokens times a panel. Few tokens take its rows in memory's order. Many go over it several
// times from the cache, and fetch the next panel as they do.
void Panel(const Product& p, const Shape& shape, int64_t first) {
  const int64_t apart = (std::min(kPanel, p.outputs - first) + kRows - 1) / kRows;
  const int64_t tiles = (p.tokens + kTokens - 1) / kTokens, group = tiles > 1 ? apart : 1;
  const int64_t pace = tiles > 1 ? (16 * kRows + tiles - 1) / tiles : 0;
  auto ahead = reinterpret_cast<uintptr_t>(p.weight) + 2 * (first + kPanel) * shape.inputs;
  for (int64_t start = first; start < first + apart; start += group)
    for (int64_t tile = 0; tile < tiles; ++tile) {
      int64_t token = tile * p.tokens / tiles, count = (tile + 1) * p.tokens / tiles - token;
      for (int64_t from = 0; from < shape.inputs; from += kSpan)
        for (int64_t top = start; top < start + group; ++top)
          TileOf(count, p, shape, token, top, apart, from, ahead, pace);
    }
}

// A token's inputs in the order that the lanes take them: of each step, the even and then the odd.
void Arrange(const float* x, int64_t inputs, Floats* arranged) {
  for (int64_t step = 0; step < inputs / kStep; ++step, x += kStep, arranged += 2)
    for (int i = 0; i < kLanes; ++i) arranged[0][i] = x[2 * i], arranged[1][i] = x[2 * i + 1];
}

// Row t of `x` times the first rows of matrix `chosen[t]`; or zeros, if there is no such matrix.
// The stack is of bfloat16 or of its bits, and may be a single matrix.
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

  // The spare line keeps the tokens out of each other's sets in the cache.
  const Shape shape{inputs, (inputs + 16) / kLanes, outputs};
  thread_local std::vector<Floats> arranged;
  arranged.resize(std::max<size_t>(arranged.size(), tokens * shape.x_stride));
  std::vector<Product> products;
  const int32_t* matrices = chosen.typed_data();
  for (int64_t t = 0; t < tokens; ++t) {
    float* row = out->typed_data() + t * outputs;
    if (matrices[t] < 0 || matrices[t] >= count) {
      std::fill_n(row, outputs, 0.0f);
      continue;
    }
    Floats* own = &arranged[t * shape.x_stride];
    Arrange(x.typed_data() + t * inputs, inputs, own);
    if (!t || matrices[t] != matrices[t - 1])
      products.push_back({own, weights + matrices[t] * each, row, 0, outputs});
    ++products.back().tokens;
  }

  const int64_t panels = (outputs + kPanel - 1) / kPanel, items = panels * products.size();
  const int64_t passes = std::max<int64_t>(products.size(), tokens / kTokens);
  InParallel(pool, items, passes * outputs * inputs, [&](int64_t item) {
    Panel(products[item / panels], shape, item % panels * kPanel);
  });
  return ffi::Error::Success();
}

}  // namespace
