// Multiplies by FP8 weights, which are widened to bfloat16 a few rows at a time.
//
// bfloat16 holds every FP8 value, but not its product with a scale. So the scales of a band of
// blocks multiply the inputs instead, and the scale of a whole row multiplies its output.

#include "matmul.h"

namespace {

constexpr int64_t kBand = 128;  // The rows of a published block, which a thread takes at a time.

// Codes are read by way of float16, in which they stand for 1/256 of their values. The loader
// refuses the code for NaN.
#if !defined(__AVX512F__)
// With AVX2, widening takes longer than one tile of tokens does, so such a tile reads the codes.
struct FromCodes : Exact {
  using Step = long long __attribute__((vector_size(kStep), aligned(1), may_alias));

  static Floats Part(Step codes, int odd) {
    const __m128i moved =
        odd ? _mm_srai_epi16(codes, 1) : _mm_maddubs_epi16(_mm_set1_epi16(128), codes);
    return _mm256_cvtph_ps(moved & _mm_set1_epi16(~0x407f));
  }
};
#endif

void Widen(const uint8_t* codes, int64_t count, uint16_t* wide) {
  for (int64_t i = 0; i < count; i += kStep) {
    __builtin_prefetch(codes + i + 4 * kLead);
#if defined(__AVX512F__)
    const __m512i bytes = _mm512_cvtepi8_epi16(_mm256_loadu_si256((const __m256i*)(codes + i)));
    const __m512i halves = _mm512_slli_epi16(bytes, 7) & _mm512_set1_epi16(~0x4000);
    const __m512i low = (__m512i)_mm512_cvtph_ps(_mm512_castsi512_si256(halves));
    const __m512i high = (__m512i)_mm512_cvtph_ps(_mm512_extracti64x4_epi64(halves, 1));
    static constexpr uint16_t kUpperHalves[] = {1,  3,  5,  7,  9,  11, 13, 15, 17, 19, 21,
                                                23, 25, 27, 29, 31, 33, 35, 37, 39, 41, 43,
                                                45, 47, 49, 51, 53, 55, 57, 59, 61, 63};
    const __m512i upper = _mm512_permutex2var_epi16(low, _mm512_loadu_si512(kUpperHalves), high);
    _mm512_storeu_si512(wide + i, upper);
#else
    const __m128i step = _mm_loadu_si128((const __m128i*)(codes + i));
    *(Pairs*)(wide + i) = (Pairs)FromCodes::Part(step, 0) >> 16 | (Pairs)FromCodes::Part(step, 1);
#endif
  }
}

// Multiplies by a panel of codes, with room for `rows` widened rows at `wide`.
template <typename Multiplier>
void PanelOfCodes(const Product& p, uint16_t* wide, int64_t rows) {
#if !defined(__AVX512F__)
  if (p.tokens <= kTokens) return Panel<FromCodes>(p, 0);
#endif
  for (int64_t top = 0; top < p.rows; top += rows) {
    const int64_t some = std::min(rows, p.rows - top);
    Widen(static_cast<const uint8_t*>(p.weight) + top * p.inputs, some * p.inputs, wide);
    Panel<Multiplier>({p.x, wide, p.out + top, p.tokens, p.inputs, p.outputs, some}, 0);
  }
}

template <typename Precision>
void MultiplyFp8(Call& call) {
  Matmul m(call);
  const auto stack = call.Bytes(kAnyRank);
  const auto scales = call.Floats(stack.shape.size());
  const size_t rank = stack.shape.size();
  const int64_t each = m.SizeOfEach(stack, 1, m.inputs), stride = Stride<Precision>(m.inputs);
  Require(scales.size, "an FP8 weight has no scales");
  const int64_t down = scales.shape[rank - 2], across = scales.shape[rank - 1];
  const int64_t height = stack.shape[rank - 2] / down, width = m.inputs / across;
  Require(width % kStep == 0 && width * across == m.inputs &&
              scales.size * height * width == stack.size,
          "the scales of an FP8 weight do not fit");
  const bool by_row = across == 1 && height == 1;
  const int64_t band = by_row ? kBand : height, bands = (m.outputs + band - 1) / band;
  m.LimitRuns(std::max<int64_t>(kCachedBytes / sizeof(Floats) / stride, 4 * kTokens));

  call.InParallel(bands * m.runs.size(), m.Size(), [&](int64_t item) {
    const auto [token, tokens, matrix] = m.runs[item / bands];
    const int64_t first = item % bands * band, end = std::min(first + band, m.outputs);
    const float* own = &scales[(matrix * down + first / height) * across];
    // One tile of tokens takes the rows from the L1 cache.
    const int64_t rows = tokens > kTokens ? 8 * kRows : kRows;
    Floats* arranged = Scratch(tokens * stride + rows * m.inputs / kStep);
    auto* wide = reinterpret_cast<uint16_t*>(arranged + tokens * stride);
    for (int64_t t = 0; t < tokens; ++t)
      for (int64_t block = 0; block < across; ++block)
        Arrange<Precision>(&m.x[(token + t) * m.inputs + block * width], width,
                           arranged + t * stride + block * width / kStep * Precision::kParts,
                           by_row ? 256 : 256 * own[block]);
    float* out = &m.out[token * m.outputs];
    const Product p{arranged, &stack[matrix * each + first * m.inputs], out + first, tokens,
                    m.inputs, m.outputs, end - first};
    PanelOfCodes<typename Precision::Multiplier>(p, wide, rows);
    for (int64_t t = 0; by_row && t < tokens; ++t)
      for (int64_t row = first; row < end; ++row) out[t * m.outputs + row] *= own[row - first];
  });
}

}  // namespace
