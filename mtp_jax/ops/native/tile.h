// The matmul's microkernel: a few rows of bfloat16 weights times a few tokens.
//
// Each output is summed in one order, whatever the other rows and tokens are. The inputs are cut
// into spans of a fixed length. Within a span, SIMD lane i adds up pair i of every kStep inputs.
// Then the lanes are added as a binary tree, and the spans are added from first to last.

#pragma once

#include "simd.h"

namespace {

// A tile of kRows weight rows by kTokens tokens fills the vector registers.
constexpr int kRows = kLanes == 16 ? 4 : 3, kTokens = kLanes == 16 ? 6 : 4;

// A precision says how a token's inputs are held and multiplied. `Arrange` turns kStep inputs into
// kParts vectors, each of which is multiplied by the matching `Part` of a vector of weights.
// Precisions with the same `Multiplier` share its code. This one keeps the inputs in float32.
struct Exact {
  using Multiplier = Exact;
  using Step = Pairs;  // kStep weights.
  static constexpr int kParts = 2;

  static void Arrange(const float* x, Floats* parts) {
    for (int i = 0; i < kLanes; ++i) {
      parts[0][i] = x[2 * i];
      parts[1][i] = x[2 * i + 1];
    }
  }
  static Floats Part(Pairs pairs, int odd) {
    static const volatile uint32_t kUpperHalf = 0xffff0000;  // No register is free to hold it.
    return (Floats)(odd ? pairs & kUpperHalf : pairs << 16);
  }
  static Floats Add(Floats x, Floats w, Floats sum) { return MULTIPLY_ADD(x, w, sum); }
};

// This precision rounds the inputs to bfloat16, which some processors multiply a pair at a time.
#if defined(__AVX512BF16__)
struct Rounded {
  using Multiplier = Rounded;
  using Step = Pairs;
  static constexpr int kParts = 1;

  static void Arrange(const float* x, Floats* parts) {
    *parts = (Floats)_mm512_cvtne2ps_pbh(_mm512_loadu_ps(x + kLanes), _mm512_loadu_ps(x));
  }
  static Floats Part(Pairs pairs, int) { return (Floats)pairs; }
  static Floats Add(Floats x, Floats w, Floats sum) {
    return _mm512_dpbf16_ps(sum, (__m512bh)x, (__m512bh)w);
  }
};
#else
struct Rounded : Exact {
  static void Arrange(const float* x, Floats* parts) {
    Exact::Arrange(x, parts);
    for (int odd = 0; odd < 2; ++odd) {
      const Pairs bits = (Pairs)parts[odd];
      const Pairs nearest = (bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000;
      parts[odd] = parts[odd] == parts[odd] ? (Floats)nearest : parts[odd];
    }
  }
};
#endif

// The number of inputs for which a tile's tokens fit in the L1 cache.
template <typename Precision>
constexpr int64_t kSpan = 2048 / Precision::kParts;

// The distance between tokens, in vectors. A spare cache line keeps them in different cache sets.
template <typename Precision>
int64_t Stride(int64_t inputs) {
  return inputs / kStep * Precision::kParts + 16 / kLanes;
}

template <typename Precision>
void Arrange(const float* x, int64_t inputs, Floats* arranged, float scale = 1) {
  for (int64_t step = 0; step < inputs / kStep; ++step) {
    const Floats scaled[] = {Load(x, 2 * step) * scale, Load(x, 2 * step + 1) * scale};
    Precision::Arrange((const Aliased*)scaled, arranged + step * Precision::kParts);
  }
}

// Consecutive tokens times a panel of `rows` rows. Their results lie `outputs` apart.
struct Product {
  const Floats* x;
  const void* weight;
  float* out;
  int64_t tokens, inputs, outputs, rows;
};

// Memory to prefetch during a loop: from `next` onwards, `pace` bytes at a time.
struct Ahead {
  uintptr_t next;
  int64_t pace;
};

// Makes the compiler load a value once, rather than in each instruction that uses it.
inline Floats InRegister(Floats value) {
  asm("" : "+v"(value));
  return value;
}

// Returns `AddLanes` of each row's vector.
inline Four AddLanesOfRows(const Floats (&sums)[kRows]) {
#if defined(__AVX512F__)
  auto halve = [](Floats a, Floats b) -> Floats {
    return _mm512_shuffle_f32x4(a, b, 0x44) + _mm512_shuffle_f32x4(a, b, 0xee);
  };
  const Floats first = halve(sums[0], sums[1]), second = halve(sums[2], sums[3]);
  Floats all =
      _mm512_shuffle_f32x4(first, second, 0x88) + _mm512_shuffle_f32x4(first, second, 0xdd);
  all += _mm512_permute_ps(all, 0x4e);
  all += _mm512_permute_ps(all, 0xb1);
  return _mm512_castps512_ps128(_mm512_permutexvar_ps(_mm512_set4_epi32(12, 8, 4, 0), all));
#else
  return Four{AddLanes(sums[0]), AddLanes(sums[1]), AddLanes(sums[2])};
#endif
}

// Adds the span of inputs that starts at `from` to the outputs of rows `top`, `top + apart` and so
// on. If it is `Streaming` it prefetches further along those rows, and otherwise from `ahead`.
template <typename Precision, int Tokens, bool Streaming>
void Tile(const Product& p, int64_t token, int64_t top, int64_t apart, int64_t from, Ahead& ahead) {
  using Step = typename Precision::Step;
  const Step* rows[kRows];
  for (int r = 0; r < kRows; ++r) {
    int64_t row = std::min(top + r * apart, p.rows - 1);
    rows[r] = static_cast<const Step*>(p.weight) + (row * p.inputs + from) / kStep;
  }
  const int64_t steps = std::min(kSpan<Precision>, p.inputs - from) / kStep;
  const int64_t stride = Stride<Precision>(p.inputs);
  const Floats* x = p.x + token * stride + from / kStep * Precision::kParts;
  Floats sums[Tokens][kRows] = {};
  auto [next, pace] = ahead;
  for (int64_t i = 0; i < steps; ++i) {
#pragma GCC unroll 2
    for (int part = 0; part < Precision::kParts; ++part) {
      Floats w[kRows];
#pragma GCC unroll 8
      for (int r = 0; r < kRows; ++r) w[r] = InRegister(Precision::Part(rows[r][i], part));
#pragma GCC unroll 8
      for (int t = 0; t < Tokens; ++t) {
        const Floats value = InRegister(x[t * stride + Precision::kParts * i + part]);
#pragma GCC unroll 8
        for (int r = 0; r < kRows; ++r) sums[t][r] = Precision::Add(value, w[r], sums[t][r]);
      }
      if (Streaming && !part)
        for (int r = 0; r < kRows; ++r) __builtin_prefetch(rows[r] + i + kLead / sizeof(Step));
      for (int line = 0; !Streaming && line < kLanes / 4 / Precision::kParts; ++line, next += pace)
        __builtin_prefetch(reinterpret_cast<const void*>(next), 0, 2);
      // Otherwise the compiler keeps the pairs for the odd half in registers that the sums need.
      asm volatile("" ::: "memory");
    }
  }
  ahead.next = next;
#pragma GCC unroll 8
  for (int t = 0; t < Tokens; ++t) {
    float* out = p.out + (token + t) * p.outputs + top;
    const Four totals = AddLanesOfRows(sums[t]);
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r)
      if (top + r * apart < p.rows)
        out[r * apart] = from ? out[r * apart] + totals[r] : totals[r];
  }
}

// Calls `work` with `count`, which is at most `Most`, as a compile-time constant.
template <int Most, typename Work>
void WithConstant(int64_t count, Work work) {
  if (count == Most) return work(std::integral_constant<int, Most>());
  if constexpr (Most > 1) WithConstant<Most - 1>(count, work);
}

// Multiplies all tokens by a panel. Meanwhile it prefetches the weights at `coming`, if that is not
// zero.
//
// A tile's rows lie far apart, because memory serves a few long streams best. A single tile of
// tokens reads the rows in the order of their addresses. Further tiles reread them from the cache.
template <typename Precision>
void Panel(const Product& p, uintptr_t coming) {
  const int64_t apart = (p.rows + kRows - 1) / kRows;
  const int64_t tiles = (p.tokens + kTokens - 1) / kTokens, group = tiles > 1 ? apart : 1;
  Ahead ahead{coming, (16 * kRows + tiles - 1) / tiles};
  for (int64_t tile = 0; tile < tiles; ++tile) {
    const int64_t token = tile * p.tokens / tiles;
    WithConstant<kTokens>((tile + 1) * p.tokens / tiles - token, [&](auto tokens) {
      for (int64_t start = 0; start < apart; start += group)
        for (int64_t from = 0; from < p.inputs; from += kSpan<Precision>)
          for (int64_t top = start; top < start + group; ++top)
            if (coming)
              Tile<Precision, tokens, false>(p, token, top, apart, from, ahead);
            else
              Tile<Precision, tokens, true>(p, token, top, apart, from, ahead);
    });
  }
}

}  // namespace
