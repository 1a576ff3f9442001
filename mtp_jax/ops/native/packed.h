// The matmul for many tokens on a processor that multiplies pairs of bfloat16 values.
//
// It has the bits of tile.h, since it adds the same terms in the same order. There a vector's lanes
// are an output's partial sums, and adding them up takes a fifth of the time. Here its lanes are
// outputs, and the partial sums come one after another. Both operands are first packed for that.

#pragma once

#include "tile.h"

#if defined(__AVX512BF16__)
namespace {
namespace packed {

constexpr int kVectors = 3, kTileTokens = 8;  // A tile fills the vector registers.
constexpr int64_t kRowsAtOnce = kVectors * kLanes;
constexpr int64_t kFewestTokens = 96;  // With fewer, packing costs more than it saves.
constexpr int64_t kSteps = kSpan<Rounded> / kStep;

// The lanes in the order in which `AddLanes` brings them together.
constexpr int kOrder[kLanes] = {0, 8, 4, 12, 2, 10, 6, 14, 1, 9, 5, 13, 3, 11, 7, 15};

// Packs a span of kLanes rows, of which `pairs(row, step)` gives kStep inputs. Each vector of the
// result has one pair from every row. They lie `apart`, in order of partial sum and then of step.
template <typename Source>
void Pack(Source pairs, int64_t steps, Floats* out, int64_t apart) {
  const __m512i low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
  const __m512i high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
  for (int64_t step = 0; step < steps; ++step) {
    Floats square[2][kLanes];
#pragma GCC unroll 16
    for (int row = 0; row < kLanes; ++row) square[0][row] = pairs(row, step);
#pragma GCC unroll 4
    for (int round = 0; round < 4; ++round)  // Four perfect shuffles make a transpose.
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i)
        square[1 - round % 2][i] = _mm512_permutex2var_ps(
            square[round % 2][i / 2], i % 2 ? high : low, square[round % 2][i / 2 + kLanes / 2]);
#pragma GCC unroll 16
    for (int sum = 0; sum < kLanes; ++sum)
      out[(sum * steps + step) * apart] = square[0][kOrder[sum]];
  }
}

// Packs up to kLanes tokens into `inputs / 2` vectors.
void PackTokens(const float* x, int64_t tokens, int64_t inputs, Floats* out) {
  for (int64_t from = 0; from < inputs; from += kSpan<Rounded>) {
    auto pairs = [&](int64_t token, int64_t step) {
      Floats rounded;
      Rounded::Arrange(x + std::min(token, tokens - 1) * inputs + from + step * kStep, &rounded);
      return rounded;
    };
    Pack(pairs, std::min(kSteps, (inputs - from) / kStep), out + from / 2, 1);
  }
}

// Adds one span to the outputs of a tile, whose first token is `token`.
void Tile(const Product& p, int64_t token, int64_t from, const Floats* w, Ahead& ahead) {
  const int64_t steps = std::min(kSteps, (p.inputs - from) / kStep);
  const int64_t tokens = std::min<int64_t>(kTileTokens, p.tokens - token);
  auto* x = (const Aliased*)(p.x + (token / kLanes * p.inputs + from) / 2) + token % kLanes;
  float* out = p.out + token * p.outputs;
  Floats waiting[5][kTileTokens][kVectors];  // The totals of 1, 2, 4, 8 and all 16 partial sums.
  uintptr_t next = ahead.next;
  for (int sum = 0; sum < kLanes; ++sum) {
    for (int64_t row = 0; sum < tokens && row <= p.rows; row += kLanes)
      __builtin_prefetch(out + sum * p.outputs + row, 1);
    for (int64_t line = 0; line < ahead.pace; ++line, next += sizeof(Floats))
      __builtin_prefetch(reinterpret_cast<const void*>(next), 0, 2);
    Floats sums[kTileTokens][kVectors] = {};
#pragma GCC unroll 2
    for (int64_t step = 0; step < steps; ++step, x += kLanes, w += kVectors) {
      __builtin_prefetch(x + 32 * kLanes);
      for (int v = 0; v < kVectors; ++v) __builtin_prefetch(w + v + 8 * kVectors);
      Floats weights[kVectors];
      for (int v = 0; v < kVectors; ++v) weights[v] = InRegister(w[v]);
#pragma GCC unroll 8
      for (int t = 0; t < kTileTokens; ++t) {
        const Floats pair = InRegister(_mm512_set1_ps(x[t]));
        for (int v = 0; v < kVectors; ++v) sums[t][v] = Rounded::Add(pair, weights[v], sums[t][v]);
      }
    }
    int level = 0;
    for (; sum >> level & 1; ++level)
#pragma GCC unroll 8
      for (int t = 0; t < kTileTokens; ++t)
        for (int v = 0; v < kVectors; ++v) sums[t][v] += waiting[level][t][v];
#pragma GCC unroll 8
    for (int t = 0; t < kTileTokens; ++t)
      for (int v = 0; v < kVectors; ++v) waiting[level][t][v] = sums[t][v];
  }
  ahead.next = next;
  const uint64_t rows = (uint64_t{1} << p.rows) - 1;
  for (int t = 0; t < tokens; ++t)
    for (int v = 0; v < kVectors; ++v) {
      float* some = out + t * p.outputs + v * kLanes;
      const __mmask16 mask = rows >> v * kLanes;
      const Floats total = waiting[4][t][v];
      _mm512_mask_storeu_ps(some, mask, from ? _mm512_maskz_loadu_ps(mask, some) + total : total);
    }
}

// Multiplies packed tokens by at most kRowsAtOnce rows, and prefetches the rows that follow.
void Panel(const Product& p) {
  thread_local std::vector<Floats> packed(kSteps * kLanes * kVectors);
  const auto* weight = static_cast<const uint16_t*>(p.weight);
  const int64_t tiles = (p.tokens + kTileTokens - 1) / kTileTokens;
  Ahead ahead{reinterpret_cast<uintptr_t>(weight + p.rows * p.inputs)};
  for (int64_t from = 0; from < p.inputs; from += kSpan<Rounded>) {
    const int64_t steps = std::min(kSteps, (p.inputs - from) / kStep);
    for (int v = 0; v < kVectors; ++v) {
      auto pairs = [&](int64_t row, int64_t step) {
        return Load(weight + std::min(v * kLanes + row, p.rows - 1) * p.inputs + from, step);
      };
      Pack(pairs, steps, packed.data() + v, kVectors);
    }
    ahead.pace = (kVectors * steps + tiles - 1) / tiles;
    for (int64_t token = 0; token < p.tokens; token += kTileTokens)
      Tile(p, token, from, packed.data(), ahead);
  }
}

}  // namespace packed
}  // namespace
#endif
