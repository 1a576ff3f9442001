// Logits for drafting, from a 4-bit copy of the output matrix. `rough_logits.py` has the format.
//
// A token's inputs are rounded to 8 bits, and the products are summed as integers. The largest
// logits are then computed again from the matrix itself. No token's logits depend on another's.

#include <cmath>

#include "call.h"

namespace {

constexpr int64_t kGroup = 64;  // The weights of a row that share a scale. `GROUP` in Python.
constexpr size_t kRescored = 256;
constexpr int64_t kRoughPanel = 256;

// A group of a token's inputs.
struct RoughInputs {
  __m256i low, high;  // The integers that meet the codes in the low and in the high four bits.
  __m256i offset;  // What each lane's sum would be if all of its weights were zero.
  float scale;
};

// Returns twice the sum of `code * input`, in eight parts.
inline __m256i TwiceProducts(__m256i low, __m256i high, const RoughInputs& x) {
  const __m256i pairs =
      _mm256_add_epi16(_mm256_maddubs_epi16(low, x.low), _mm256_maddubs_epi16(high, x.high));
  return _mm256_madd_epi16(pairs, _mm256_set1_epi16(2));
}

RoughInputs RoundGroup(const float* x) {
  float largest = 1e-30f;
  for (int i = 0; i < kGroup; ++i) largest = std::max(largest, std::abs(x[i]));
  int8_t rounded[kGroup];
  for (int i = 0; i < kGroup; ++i) rounded[i] = _mm_cvt_ss2si(_mm_set_ss(x[i] * (127 / largest)));
  RoughInputs group;
  std::memcpy(&group.low, rounded, kGroup / 2);
  std::memcpy(&group.high, rounded + kGroup / 2, kGroup / 2);
  const __m256i fifteen = _mm256_set1_epi8(15);
  group.offset = _mm256_srai_epi32(TwiceProducts(fifteen, fifteen, group), 1);
  group.scale = largest / 127 / 2;
  return group;
}

float RoughDot(const uint8_t* codes, const float* scales, const RoughInputs* x, int64_t groups) {
  const __m256i mask = _mm256_set1_epi8(15);
  __m256 sum = {};
  for (int64_t g = 0; g < groups; ++g, codes += kGroup / 2) {
    __builtin_prefetch(codes + 2 * kLead);
    const __m256i both = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(codes));
    const __m256i twice = TwiceProducts(both & mask, _mm256_srli_epi16(both, 4) & mask, x[g]);
    const __m256 centred = _mm256_cvtepi32_ps(_mm256_sub_epi32(twice, x[g].offset));
    sum = _mm256_fmadd_ps(centred, _mm256_set1_ps(scales[g] * x[g].scale), sum);
  }
  return AddEightLanes(sum);
}

// Replaces the largest of `count` logits by the products of `x` with their rows of `weight`.
void Rescore(const float* x, const uint16_t* weight, int64_t inputs, float* logits, int64_t count) {
  // Candidates pile up, and whenever there are twice too many the better half is kept.
  std::vector<std::pair<float, int64_t>> negated;
  float least = -INFINITY;
  auto keep_the_best = [&] {
    if (negated.size() <= kRescored) return;
    std::nth_element(negated.begin(), negated.begin() + kRescored - 1, negated.end());
    negated.resize(kRescored);
    least = -negated.back().first;
  };
  for (int64_t id = 0; id < count; ++id) {
    if (!(logits[id] > least)) continue;
    negated.emplace_back(-logits[id], id);
    if (negated.size() == 2 * kRescored) keep_the_best();
  }
  keep_the_best();
  for (size_t at = 0; at < negated.size(); ++at) {
    const uint16_t* row = weight + negated[at].second * inputs;
    const uint16_t* coming = weight + negated[std::min(at + 4, negated.size() - 1)].second * inputs;
    __m256 sums = {};
    for (int64_t i = 0; i < inputs; i += 8) {
      if (i % 32 == 0) __builtin_prefetch(coming + i);
      const __m128i halves = _mm_loadu_si128(reinterpret_cast<const __m128i*>(row + i));
      sums += _mm256_loadu_ps(x + i) * (__m256)_mm256_slli_epi32(_mm256_cvtepu16_epi32(halves), 16);
    }
    logits[negated[at].second] = AddEightLanes(sums);
  }
}

// Gives token t the logits of the first `counts[t]` ids, and minus infinity for the others.
void RoughLogits(Call& call) {
  const auto x = call.Floats(2);
  const auto counts = call.Integers(1);
  const auto weight = call.Bfloat16s(2);
  const auto codes = call.Bytes(3);
  const auto scales = call.Floats(2), mean = call.Floats(1);
  const auto out = call.Result(2);
  const int64_t tokens = x.shape[0], inputs = x.shape[1], vocab = weight.shape[0];
  const int64_t groups = inputs / kGroup;
  Require(inputs % kGroup == 0 && weight.shape[1] == inputs && counts.size == tokens &&
              2 * codes.size == weight.size && scales.size == vocab * groups &&
              mean.size == inputs && out.size == tokens * vocab,
          "the shapes of the rough logits do not fit");
  std::vector<RoughInputs> rounded;
  std::vector<float> of_mean(tokens);
  int64_t most = 0;
  for (int64_t t = 0; t < tokens; ++t) {
    Require(IsIndex(counts[t], vocab + 1), "a count of rough logits is out of range");
    for (int64_t g = 0; g < groups; ++g) rounded.push_back(RoundGroup(&x[t * inputs + g * kGroup]));
    for (int64_t i = 0; i < inputs; ++i) of_mean[t] += x[t * inputs + i] * mean[i];
    most = std::max<int64_t>(most, counts[t]);
  }
  call.InParallel((most + kRoughPanel - 1) / kRoughPanel, most * inputs, [&](int64_t panel) {
    for (int64_t t = 0; t < tokens; ++t) {
      const int64_t end = std::min<int64_t>((panel + 1) * kRoughPanel, counts[t]);
      for (int64_t id = panel * kRoughPanel; id < end; ++id)
        out[t * vocab + id] = of_mean[t] + RoughDot(&codes[id * inputs / 2], &scales[id * groups],
                                                    &rounded[t * groups], groups);
    }
  });
  call.InParallel(tokens, tokens * vocab, [&](int64_t t) {
    std::fill_n(&out[t * vocab] + counts[t], vocab - counts[t], -INFINITY);
    Rescore(&x[t * inputs], weight.data, inputs, &out[t * vocab], counts[t]);
  });
}

}  // namespace
