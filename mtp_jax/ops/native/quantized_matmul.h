// Multiplies float32 rows by FP8 or 4-bit weights, which are unpacked here, a few rows at a time.
//
// Each output is summed in one order, whatever the other rows and tokens are. The inputs are cut
// into spans. Within a span each SIMD lane adds up its own products, and the lanes are then added
// as a tree. One token takes the weights from registers, and several from a buffer of floats, which
// holds the same values. The vectors have 256 bits on every processor.

#include <array>
#include <cmath>

#include "call.h"
#include "tile.h"

namespace {
namespace quantized {

constexpr int kWidth = 8, kPair = 2 * kWidth;  // The inputs in a vector, and in one unpacking.
constexpr int kRows = 3, kTokens = 4;
constexpr int64_t kSpan = 1024, kPanel = 48, kCachedInputs = 1 << 16;

// These two follow `_CODES` and `_SCALE_DTYPES` in backend.py.
enum Code { kE4m3, kInt4, kE2m1 };
enum ScaleType { kFloat32, kBfloat16, kFloat16, kFloat8 };

// A stack of matrices as one list of rows. `zeros` and `factors` may be null.
struct Weight {
  const uint8_t *codes, *scales, *zeros;
  const float* factors;
  int64_t scale_type, inputs, row_bytes;
  int64_t rows_per_scale, groups;
  int group_shift;  // An input's group is its index shifted by this.
  int64_t half;  // The inputs in half a run of 4-bit codes.
};

// Placed so in a float16, an E4M3 value is divided by 256. The loader refuses its code for NaN.
inline __m256i E4m3AsFloat16(__m128i codes) {
  return _mm256_slli_epi16(_mm256_cvtepi8_epi16(codes), 7) & _mm256_set1_epi16(~0x4000);
}

inline float ScaleAt(const Weight& w, int64_t index) {
  if (w.scale_type == kFloat32) return reinterpret_cast<const float*>(w.scales)[index];
  if (w.scale_type == kFloat8) return FromE4m3(w.scales[index]);
  const uint16_t bits = reinterpret_cast<const uint16_t*>(w.scales)[index];
  return w.scale_type == kFloat16 ? _cvtsh_ss(bits) : __builtin_bit_cast(float, bits * 65536u);
}

// One span of a row. A weight is `code * scale + offset`, with those of its group.
template <Code kCode>
struct RowSpan {
  const uint8_t* codes;
  float scales[kSpan / kWidth], offsets[kSpan / kWidth];

  void Set(const Weight& w, int64_t row, int64_t from, int64_t count) {
    codes = w.codes + row * w.row_bytes + (kCode == kE4m3 ? from : from / 2);
    const int64_t first = (kCode == kE4m3 ? row / w.rows_per_scale : row) * w.groups;
    const float factor = kCode == kE4m3 ? 256 : w.factors ? w.factors[row] : 1;
    for (int64_t g = 0; g <= (count - 1) >> w.group_shift; ++g) {
      const int64_t index = first + (from >> w.group_shift) + g;
      scales[g] = ScaleAt(w, index) * factor;
      if (kCode == kInt4) offsets[g] = -scales[g] * (w.zeros ? w.zeros[index] : 8);
    }
  }

  // Unpacks the `pair`th two vectors, which belong to the groups `a` and `b`.
  void Unpack(int64_t pair, int64_t a, int64_t b, __m256& first, __m256& second) const {
    const uint8_t* at = codes + pair * (kCode == kE4m3 ? kPair : kWidth);
    if (kCode == kE4m3) {
      const __m256i halves = E4m3AsFloat16(_mm_loadu_si128(reinterpret_cast<const __m128i*>(at)));
      first = _mm256_cvtph_ps(_mm256_castsi256_si128(halves)) * scales[a];
      second = _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1)) * scales[b];
      return;
    }
    const __m128i bytes = _mm_loadl_epi64(reinterpret_cast<const __m128i*>(at));
    const __m256i both = _mm256_cvtepu8_epi32(bytes);
    first = Value(kCode == kInt4 ? both & _mm256_set1_epi32(15) : both, a);
    second = Value(_mm256_srli_epi32(both, 4), b);
  }

  __m256 Value(__m256i code, int64_t g) const {
    const __m256 scale = _mm256_set1_ps(scales[g]);
    if (kCode == kInt4)
      return _mm256_fmadd_ps(_mm256_cvtepi32_ps(code), scale, _mm256_set1_ps(offsets[g]));
    const __m256 size = _mm256_permutevar8x32_ps(__m256{0, 0.5, 1, 1.5, 2, 3, 4, 6}, code);
    const __m256 sign = _mm256_and_ps((__m256)_mm256_slli_epi32(code, 28), _mm256_set1_ps(-0.0f));
    return _mm256_xor_ps(size, sign) * scale;
  }
};

// The index of the first input of the `vector`th vector that `Unpack` gives.
inline int64_t InputAt(int64_t vector, int64_t half) {
  const int64_t along = vector / 2 * kWidth;
  return (along & -half) * 2 + (along & (half - 1)) + vector % 2 * half;
}

// Consecutive tokens that are multiplied by the same matrix. `x` is in the order of `InputAt`.
struct Product {
  const __m256* x;
  float* out;
  int64_t first_row, tokens, stride, outputs;

  void Add(int64_t token, int64_t row, int64_t from, __m256 sum) const {
    if (row >= outputs) return;
    float& result = out[token * outputs + row];
    result = from ? result + AddEightLanes(sum) : AddEightLanes(sum);
  }
};

using Unpacked = __m256[kSpan / kWidth][kRows];

template <int Tokens>
void Tile(const Product& p, const Unpacked& weights, int64_t token, int64_t top, int64_t apart,
          int64_t from, int64_t count) {
  const __m256* x = p.x + token * p.stride + from / kWidth;
  __m256 sums[Tokens][kRows] = {};
  for (int64_t i = 0; i < count / kWidth; ++i)
#pragma GCC unroll 4
    for (int t = 0; t < Tokens; ++t) {
      __m256 value = x[t * p.stride + i];
      asm("" : "+x"(value));  // Otherwise it would be loaded again for each row.
#pragma GCC unroll 4
      for (int r = 0; r < kRows; ++r)
        sums[t][r] = _mm256_fmadd_ps(value, weights[i][r], sums[t][r]);
    }
#pragma GCC unroll 4
  for (int t = 0; t < Tokens; ++t)
#pragma GCC unroll 4
    for (int r = 0; r < kRows; ++r) p.Add(token + t, top + r * apart, from, sums[t][r]);
}

// Multiplies the tokens from `begin` to `end` by a span of the rows `top`, `top + apart` and so on.
template <Code kCode>
void SomeRows(const Weight& w, const Product& p, int64_t begin, int64_t end, int64_t top,
              int64_t apart, int64_t from) {
  const int64_t count = std::min(kSpan, w.inputs - from), half = w.half;
  const int shift = w.group_shift;
  RowSpan<kCode> rows[kRows];
  for (int r = 0; r < kRows; ++r) {
    rows[r].Set(w, p.first_row + std::min(top + r * apart, p.outputs - 1), from, count);
    for (int64_t byte = 0; byte < (kCode == kE4m3 ? count : count / 2); byte += 64)
      __builtin_prefetch(rows[r].codes + kLead + byte);
  }
  auto unpack = [&](auto use) {
    for (int64_t pair = 0; pair < count / kPair; ++pair) {
      const int64_t input = InputAt(2 * pair, half);
#pragma GCC unroll 4
      for (int r = 0; r < kRows; ++r) {
        __m256 first, second;
        rows[r].Unpack(pair, input >> shift, (input + half) >> shift, first, second);
        use(2 * pair, r, first);
        use(2 * pair + 1, r, second);
      }
    }
  };
  if (end - begin == 1) {
    const __m256* x = p.x + begin * p.stride + from / kWidth;
    __m256 sums[kRows] = {};
    unpack([&](int64_t i, int r, __m256 value) {
      sums[r] = _mm256_fmadd_ps(x[i], value, sums[r]);
    });
#pragma GCC unroll 4
    for (int r = 0; r < kRows; ++r) p.Add(begin, top + r * apart, from, sums[r]);
    return;
  }
  Unpacked weights;
  unpack([&](int64_t i, int r, __m256 value) { weights[i][r] = value; });
  for (int64_t token = begin; token < end; token += kTokens)
    WithConstant<kTokens>(std::min<int64_t>(end - token, kTokens), [&](auto tokens) {
      Tile<tokens>(p, weights, token, top, apart, from, count);
    });
}

// Rounds to bfloat16, as `Rounded::Arrange` does.
inline float Round(float x) {
  const uint32_t bits = __builtin_bit_cast(uint32_t, x);
  return x == x ? __builtin_bit_cast(float, (bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000) : x;
}

// Like `Multiply` in matmul.h. The zeros and the factors are empty if the weight has none.
void Multiply(Call& call) {
  const auto x = call.Floats(3);
  const auto codes = call.Bytes(kAnyRank), scales = call.AsBytes();
  const auto zeros = call.Bytes(kAnyRank);
  const auto factors = call.Floats(kAnyRank);
  const auto settings = call.Integers(1);
  const int64_t layer = call.Integer(), count = call.Integer();
  const auto chosen = call.Integers(1);
  const auto out = call.Result(1);
  const size_t rank = codes.shape.size();
  Require(settings.size == 4 && IsIndex(settings[0], 3) && IsIndex(settings[1], 4) && rank >= 2 &&
              scales.shape.size() == rank && codes.size && scales.size && count > 0,
          "the settings of a quantised matmul do not fit");
  const int64_t code = settings[0], half = settings[2] / 2, exact = settings[3];
  const int64_t tokens = x.shape[0], inputs = x.shape[1] * x.shape[2];
  const int64_t outputs = out.size / std::max<int64_t>(tokens, 1), height = codes.shape[rank - 2];
  const int64_t groups = scales.shape[rank - 1], group = inputs / groups;
  const int64_t row_bytes = codes.shape[rank - 1], rows = codes.size / row_bytes;
  const int64_t rows_per_scale = height / scales.shape[rank - 2];
  const int64_t scale_bytes = std::array{4, 2, 2, 1}[settings[1]];
  Require(half >= kWidth && !(half & (half - 1)) && half <= 64 && inputs % (2 * half) == 0 &&
              inputs == row_bytes * (code == kE4m3 ? 1 : 2) && group * groups == inputs &&
              (groups == 1 || (group >= kWidth && !(group & (group - 1)))) &&
              (code == kE4m3 ? half == kWidth : rows_per_scale == 1) &&
              scales.size * rows_per_scale == rows * groups * scale_bytes &&
              (!zeros.size || zeros.size == rows * groups) &&
              (!factors.size || factors.size == rows) && outputs <= height &&
              chosen.size == tokens && out.size == tokens * outputs,
          "the shapes of a quantised matmul do not fit");
  Require(IsIndex(layer, rows / height / count), "the layer of a matmul is out of range");
  const Weight w{codes.data, scales.data, zeros.size ? zeros.data : nullptr,
                 factors.size ? factors.data : nullptr, settings[1], inputs, row_bytes,
                 rows_per_scale, groups, groups == 1 ? 62 : __builtin_ctzll(group), half};

  const int64_t stride = inputs / kWidth + 2;  // A spare cache line, as in `Stride`.
  auto* arranged = reinterpret_cast<__m256*>(Scratch(tokens * stride));
  std::vector<Product> products;
  for (int64_t t = 0; t < tokens; ++t) {
    if (!IsIndex(chosen[t], count)) {
      std::fill_n(&out[t * outputs], outputs, 0.0f);
      continue;
    }
    const int64_t first_row = (layer * count + chosen[t]) * height;
    if (!t || chosen[t] != chosen[t - 1])
      products.push_back({arranged + t * stride, &out[t * outputs], first_row, 0, stride, outputs});
    ++products.back().tokens;
  }
  call.InParallel(tokens, tokens * inputs, [&](int64_t t) {
    for (int64_t i = 0; i < inputs / kWidth; ++i) {
      const float* some = &x[t * inputs + InputAt(i, half)];
      float values[kWidth];
      for (int lane = 0; lane < kWidth; ++lane)
        values[lane] = exact ? some[lane] : Round(some[lane]);
      arranged[t * stride + i] = _mm256_loadu_ps(values);
    }
  });

  const auto some_rows = std::array{SomeRows<kE4m3>, SomeRows<kInt4>, SomeRows<kE2m1>}[code];
  const int64_t panels = (outputs + kPanel - 1) / kPanel;
  const int64_t batch = std::max<int64_t>(kCachedInputs / inputs / kTokens, 4) * kTokens;
  call.InParallel(panels * products.size(), tokens * outputs * inputs, [&](int64_t item) {
    const Product& p = products[item / panels];
    const int64_t first = item % panels * kPanel;
    // A tile's rows lie far apart, because memory serves a few long streams best.
    const int64_t apart = (std::min(kPanel, outputs - first) + kRows - 1) / kRows;
    for (int64_t begin = 0; begin < p.tokens; begin += batch)
      for (int64_t top = first; top < first + apart; ++top)
        for (int64_t from = 0; from < inputs; from += kSpan)
          some_rows(w, p, begin, std::min(begin + batch, p.tokens), top, apart, from);
  });
}

}  // namespace quantized
}  // namespace
