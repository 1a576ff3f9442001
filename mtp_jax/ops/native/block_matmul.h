// The matmul for prefill, on processors with AVX-512 BF16.
//
// Each SIMD lane belongs to one token and adds up its inputs from first to last, whatever the other
// lanes hold. The tokens stay in the L1 cache while the weights stream past, which for whole blocks
// is faster than `tile.h`.

#include "tile.h"

namespace {

constexpr int kBlockVectors = kBlock / kLanes, kBlockRows = 6;
constexpr int64_t kBlockPanel = 96, kBlockSpan = 128;  // Rows, and pairs of inputs.

using Pair = uint32_t __attribute__((aligned(2), may_alias));

// For each pair of inputs `x` has kBlockVectors vectors, of which the first `Vectors` hold tokens.
template <int Vectors>
void BlockPanel(const Floats* x, const Pair* weight, int64_t height, int64_t pairs,
                Floats (*totals)[kBlockVectors], Ahead& ahead) {
  auto [next, pace] = ahead;
  for (int64_t from = 0; from < pairs; from += kBlockSpan)
    for (int64_t top = 0; top < height; top += kBlockRows) {
      const Pair* rows[kBlockRows];
      Floats sums[kBlockRows][Vectors];
      for (int r = 0; r < kBlockRows; ++r) {
        rows[r] = weight + std::min(top + r, height - 1) * pairs;
        for (int v = 0; v < Vectors; ++v) sums[r][v] = from ? totals[top + r][v] : Floats{};
      }
      for (int64_t i = from, end = std::min(from + kBlockSpan, pairs); i < end; ++i, next += pace) {
        __builtin_prefetch(reinterpret_cast<const void*>(next), 0, 2);
        Floats tokens[Vectors];
        for (int v = 0; v < Vectors; ++v) tokens[v] = InRegister(x[i * kBlockVectors + v]);
#pragma GCC unroll 8
        for (int r = 0; r < kBlockRows; ++r) {
          const Floats w = InRegister((Floats)(Pairs{} + rows[r][i]));
          for (int v = 0; v < Vectors; ++v) sums[r][v] = Rounded::Add(tokens[v], w, sums[r][v]);
        }
      }
#pragma GCC unroll 8
      for (int r = 0; r < kBlockRows; ++r)
        for (int v = 0; v < Vectors; ++v) totals[top + r][v] = sums[r][v];
    }
  ahead.next = next;
}

// Multiplies `x`, rounded to bfloat16, by the first rows of the weight.
ffi::Error MultiplyBlocks(ffi::ThreadPool pool, ffi::BufferR2<ffi::F32> x, ffi::AnyBuffer weight,
                          ffi::ResultBufferR2<ffi::F32> out) {
  const int64_t tokens = x.dimensions()[0], inputs = x.dimensions()[1], pairs = inputs / 2;
  const int64_t outputs = out->dimensions()[1], blocks = (tokens + kBlock - 1) / kBlock;
  const auto sizes = weight.dimensions();
  if (sizes.size() != 2 || ffi::ByteWidth(weight.element_type()) != 2 || inputs % kStep ||
      inputs != sizes[1] || outputs > sizes[0] || out->dimensions()[0] != tokens)
    return ffi::Error::InvalidArgument("the shapes of a matmul do not fit");

  Floats* columns = Scratch(blocks * pairs * kBlockVectors);
  InParallel(pool, (tokens + kLanes - 1) / kLanes, tokens * inputs, [&](int64_t item) {
    Floats* own = columns + item / kBlockVectors * pairs * kBlockVectors + item % kBlockVectors;
    for (int64_t step = 0; step < inputs / kStep; ++step) {
      Floats square[kLanes];
      for (int lane = 0; lane < kLanes; ++lane) {
        const int64_t token = std::min(item * kLanes + lane, tokens - 1);
        Rounded::Arrange(x.typed_data() + token * inputs + step * kStep, square + lane);
      }
      for (int i = 0; i < kLanes; ++i)
        for (int lane = 0; lane < kLanes; ++lane)
          own[(step * kLanes + i) * kBlockVectors][lane] = square[lane][i];
    }
  });

  const int64_t panels = (outputs + kBlockPanel - 1) / kBlockPanel;
  InParallel(pool, panels, blocks * outputs * inputs, [&](int64_t panel) {
    const int64_t first = panel * kBlockPanel, height = std::min(kBlockPanel, outputs - first);
    const Pair* rows = static_cast<const Pair*>(weight.untyped_data()) + first * pairs;
    Ahead ahead{reinterpret_cast<uintptr_t>(rows + height * pairs),
                (4 * kBlockRows + blocks - 1) / blocks};
    for (int64_t block = 0; block < blocks; ++block) {
      const int64_t count = std::min(kBlock, tokens - block * kBlock);
      Floats totals[kBlockPanel][kBlockVectors];
      float* results = out->typed_data() + block * kBlock * outputs + first;
      for (int64_t t = 0; t < count; ++t) Prefetch(results + t * outputs, height);
      WithConstant<kBlockVectors>((count + kLanes - 1) / kLanes, [&](auto vectors) {
        const Floats* own = columns + block * pairs * kBlockVectors;
        BlockPanel<vectors>(own, rows, height, pairs, totals, ahead);
      });
      for (int64_t t = 0; t < count; ++t)
        for (int64_t r = 0; r < height; ++r)
          results[t * outputs + r] = totals[r][t / kLanes][t % kLanes];
    }
  });
  return ffi::Error::Success();
}

}  // namespace
