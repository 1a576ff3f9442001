// Multiplies by integer weights in panels.
//
// Each block of a token's inputs is scaled to 16-bit integers. A group's sum of products is then
// exact, and has no order. The groups, and then the blocks, are scaled and added from first to last.
// So an output has the same bits in any batch, and on any instruction set.

#include <cmath>

#include "matmul.h"
#include "panels.h"

namespace {
namespace panels {

// A few tokens take the values from registers. More take them from a buffer, a tile at a time.
constexpr int kFewTokens = kLanes == 16 ? 4 : 2, kFewVectors = 4;
constexpr int kManyTokens = kLanes == 16 ? 12 : 5, kManyVectors = 2;
constexpr int64_t kMostTerms = 192;

// One block of one term. A token is one term, or two if float32's precision is wanted.
struct alignas(64) Term {
  int32_t pairs[kLongestBlock / 2];  // In the order of a `Quad`.
  int32_t starts[kMostUnits];  // For each group, the sum of its inputs times minus the bias.
  float negated_sums[kMostUnits];
  float scale;
};

// Rounds a block of inputs to `count` terms. Each holds what the ones before it have left over.
void Round(const Layout& layout, const float* x, int count, Term* terms) {
  using Eight = int32_t __attribute__((vector_size(32), aligned(4), may_alias));
  Eight largest = {};
  for (int i = 0; i < layout.block / 8; ++i) {
    const Eight size = reinterpret_cast<const Eight*>(x)[i] & 0x7fffffff;
    largest = size > largest ? size : largest;
  }
  int exponent = 40;  // No scale is then subnormal.
  for (int lane = 0; lane < 8; ++lane) exponent = std::max(exponent, largest[lane] >> 23);
  // The scales are powers of two, so that scaling is exact.
  auto power = [](int biased) { return __builtin_bit_cast(float, biased << 23); };
  const float up = power(2 * 127 + 14 - exponent);
  for (int t = 0; t < count; ++t)
    terms[t].scale = exponent == 255 ? NAN : power(exponent - 14 * (t + 1));

  const int group = layout.block / layout.groups;
  for (int g = 0; g < layout.groups; ++g) {
    __m128i sums[2] = {};
    for (int i = g * group; i < (g + 1) * group; i += 8) {
      __m256 left = _mm256_loadu_ps(x + i) * up;
      for (int t = 0; t < count; ++t) {
        const __m256i whole = _mm256_min_epi32(_mm256_cvtps_epi32(left), _mm256_set1_epi32(32767));
        left = (left - _mm256_cvtepi32_ps(whole)) * 16384;
        const __m256i paired = _mm256_shuffle_epi32(whole, 0xd8);
        const __m128i shorts =
            _mm_packs_epi32(_mm256_castsi256_si128(paired), _mm256_extracti128_si256(paired, 1));
        _mm_store_si128(reinterpret_cast<__m128i*>(terms[t].pairs + i / 2), shorts);
        sums[t] = _mm_add_epi32(sums[t], _mm_madd_epi16(shorts, _mm_set1_epi16(1)));
      }
    }
    for (int t = 0; t < count; ++t) {
      const __v4si four = (__v4si)sums[t];
      const int32_t sum = four[0] + four[1] + four[2] + four[3];
      terms[t].starts[g] = -layout.bias * sum;
      terms[t].negated_sums[g] = -sum;
    }
  }
}

// Adds the two products of 16-bit integers in each lane. Sums may wrap around before their end.
inline void AddProducts(Ints& sum, Ints w, Ints x) {
#if defined(__AVX512VNNI__)
  asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(w), "v"(x));  // The intrinsic makes GCC copy `sum`.
#elif defined(__AVX512F__)
  sum = (Ints)_mm512_add_epi32((__m512i)sum, _mm512_madd_epi16((__m512i)w, (__m512i)x));
  asm("" : "+v"(sum));  // Otherwise the compiler regroups the sums, and runs out of registers.
#elif defined(__AVXVNNI__)
  asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(w), "x"(x));
#else
  sum = (Ints)_mm256_add_epi32((__m256i)sum, _mm256_madd_epi16((__m256i)w, (__m256i)x));
  asm("" : "+x"(sum));
#endif
}

// Adds one block's products to the `results` of a few terms. Meanwhile it prefetches what lies
// `lead` bytes after the blocks.
template <int Terms, int Vectors, typename Source>
__attribute__((noinline)) void Tile(const Layout& layout, const Block* blocks, int64_t lead,
                                    const Source& source, const Scales<Vectors>& by_group,
                                    const Term* x, Floats (*results)[Vectors]) {
  const int64_t groups = layout.groups, units = layout.block / kUnit, each = units / groups;
  const int64_t pace = (4 * kPanelRows * layout.block_words - 1) / units + 1;
  const bool has_minimums = layout.minimum.entries;
  Floats totals[Terms][Vectors];
#pragma GCC unroll 12
  for (int t = 0; t < Terms; ++t)
    for (int v = 0; v < Vectors; ++v) totals[t][v] = Floats{};
  for (int64_t g = 0, unit = 0; g < groups; ++g) {
    Ints sums[Terms][Vectors];
#pragma GCC unroll 12
    for (int t = 0; t < Terms; ++t)
      for (int v = 0; v < Vectors; ++v) sums[t][v] = Ints{} + x[t].starts[g];
    const int64_t end = unit + each;
    do {
      for (int v = 0; v < Vectors; v += kPanelRows / kLanes)
        for (int line = 0; line < Source::kLinesPerUnit; ++line)
          __builtin_prefetch((const char*)blocks[v].words + lead + unit * pace + 64 * line);
#pragma GCC unroll 4
      for (int quad = 0; quad < 4; ++quad) {
        Quad w[Vectors];
        for (int v = 0; v < Vectors; ++v) w[v] = source.Get(v, unit, quad);
#pragma GCC unroll 2
        for (int odd = 0; odd < 2; ++odd)
#pragma GCC unroll 12
          for (int t = 0; t < Terms; ++t) {
            const Ints pair = Ints{} + x[t].pairs[8 * unit + 2 * quad + odd];
            for (int v = 0; v < Vectors; ++v)
              AddProducts(sums[t][v], odd ? w[v].odd : w[v].even, pair);
          }
      }
    } while (++unit < end);
#pragma GCC unroll 12
    for (int t = 0; t < Terms; ++t)
      for (int v = 0; v < Vectors; ++v) {
        const Floats sum = __builtin_convertvector(sums[t][v], Floats);
        totals[t][v] = MULTIPLY_ADD(sum, by_group.scales[g][v], totals[t][v]);
      }
  }
  for (int64_t g = 0; has_minimums && g < groups; ++g)
#pragma GCC unroll 12
    for (int t = 0; t < Terms; ++t)
      for (int v = 0; v < Vectors; ++v)
        totals[t][v] =
            MULTIPLY_ADD(Broadcast(x[t].negated_sums[g]), by_group.minimums[g][v], totals[t][v]);
#pragma GCC unroll 12
  for (int t = 0; t < Terms; ++t)
    for (int v = 0; v < Vectors; ++v)
      results[t][v] = MULTIPLY_ADD(totals[t][v], Broadcast(x[t].scale), results[t][v]);
}

// Consecutive tokens times the first `outputs` rows of one matrix.
struct Product {
  const Layout& layout;
  const Term* x;  // By block, and then by term.
  const uint32_t* words;
  float* out;
  int64_t tokens, terms_each, x_stride, blocks, outputs;
};

constexpr int kHalves = kPanelRows / kLanes;  // The vectors in a panel.

// A strip is the panels of so many vectors. They lie far apart, and each is followed by one of the
// next strip's, because memory serves a few long streams best.
inline int64_t Strips(int64_t outputs, int vectors) { return (outputs - 1) / (vectors * kLanes) + 1; }

// Calls `add_block(blocks, scales, x, results)` for each block of a strip.
template <int Vectors, typename AddBlock>
void Strip(const Product& p, int64_t strip, AddBlock add_block) {
  const int64_t block_size = p.layout.block_words * kPanelRows;
  const int64_t strips = Strips(p.outputs, Vectors), last = (p.outputs - 1) / kPanelRows;
  auto panel_of = [&](int v) { return strip + v / kHalves * strips; };
  Block blocks[Vectors];
  for (int v = 0; v < Vectors; ++v)
    blocks[v] = {p.words + std::min(panel_of(v), last) * p.blocks * block_size +
                 v % kHalves * kLanes};
  Floats results[kMostTerms][Vectors];
  std::memset(results, 0, p.tokens * p.terms_each * sizeof(results[0]));
  for (int64_t block = 0; block < p.blocks; ++block) {
    Scales<Vectors> scales;
    scales.Read(p.layout, blocks);
    add_block(blocks, scales, p.x + block * p.x_stride, results);
    for (Block& one : blocks) one.words += block_size;
  }
  for (int v = 0; v < Vectors; ++v) {
    const int64_t row = panel_of(v) * kPanelRows + v % kHalves * kLanes;
    for (int64_t t = 0; t < p.tokens; ++t) {
      const Floats sum =
          p.terms_each == 2 ? results[2 * t][v] + results[2 * t + 1][v] : results[t][v];
      float* out = p.out + t * p.outputs + row;
      if (row + kLanes <= p.outputs)
        *reinterpret_cast<Unaligned*>(out) = sum;
      else if (row < p.outputs)
        std::memcpy(out, &sum, (p.outputs - row) * sizeof(float));
    }
  }
}

// Multiplies one of `Strips(p.outputs, kFewVectors)` shares of the rows.
void MultiplyShare(const Product& p, int64_t share) {
  const Layout& layout = p.layout;
  const int64_t terms = p.tokens * p.terms_each;
  const int64_t lead = kLead + std::max<int64_t>(4 * kPanelRows * layout.block_words, 2 * kLead);
  if (terms <= kFewTokens)
    return Strip<kFewVectors>(p, share, [&](auto* blocks, auto& scales, auto* x, auto* results) {
      WithPacked(layout, blocks, [&](const auto& source) {
        WithConstant<kFewTokens>(terms, [&](auto count) {
          Tile<count>(layout, blocks, lead, source, scales, x, results);
        });
      });
    });
  const int64_t tiles = (terms + kManyTokens - 1) / kManyTokens, each = kFewVectors / kManyVectors;
  const int64_t end = std::min((share + 1) * each, Strips(p.outputs, kManyVectors));
  for (int64_t strip = share * each; strip < end; ++strip)
    Strip<kManyVectors>(p, strip, [&](auto* blocks, auto& scales, auto* x, auto* results) {
      Unpacked<kManyVectors> values;
      WithPacked(layout, blocks, [&](const auto& source) {
        values.Fill(source, layout.block / kUnit);
      });
      for (int64_t tile = 0; tile < tiles; ++tile) {
        const int64_t first = tile * terms / tiles;
        WithConstant<kManyTokens>((tile + 1) * terms / tiles - first, [&](auto count) {
          if constexpr (count > std::min(kFewTokens, kManyTokens / 2))
            Tile<count>(layout, blocks, lead, values, scales, x + first, results + first);
        });
      }
    });
}

template <int TermsEach>
void Multiply(Call& call) {
  Matmul m(call);
  const auto stack = call.Words(kAnyRank);
  const auto settings = call.Integers(1);
  Require(4 * settings.size == sizeof(Layout), "a weight in panels has the wrong settings");
  const Layout& layout = *reinterpret_cast<const Layout*>(settings.data);
  Check(layout, m.inputs);
  const int64_t blocks = m.inputs / layout.block, row_words = blocks * layout.block_words;
  const int64_t each = m.SizeOfEach(stack, kPanelRows, kPanelRows * row_words);
  const int64_t cached = kCachedBytes / sizeof(Term) / blocks / kManyTokens * kManyTokens;
  m.LimitRuns(std::clamp<int64_t>(cached, 4 * kManyTokens, kMostTerms) / TermsEach);

  const int64_t terms = m.tokens * TermsEach;
  void* memory = Scratch((terms * blocks + 1) * sizeof(Term) / sizeof(Floats));
  Term* x = reinterpret_cast<Term*>((reinterpret_cast<uintptr_t>(memory) + 63) & -64);
  call.InParallel(m.tokens, 4 * m.x.size, [&](int64_t t) {
    for (int64_t block = 0; block < blocks; ++block)
      Round(layout, &m.x[t * m.inputs + block * layout.block], TermsEach,
            x + block * terms + t * TermsEach);
  });

  const int64_t shares = Strips(m.outputs, kFewVectors);
  call.InParallel(shares * m.runs.size(), m.Size(), [&](int64_t item) {
    const auto [token, tokens, matrix] = m.runs[item / shares];
    MultiplyShare({layout, x + token * TermsEach, &stack[matrix * each], &m.out[token * m.outputs],
                   tokens, TermsEach, terms, blocks, m.outputs},
                  item % shares);
  });
}

}  // namespace panels
}  // namespace
