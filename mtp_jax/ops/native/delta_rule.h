// The gated delta rule for decoding, as `delta_step.py` has it, in one pass over the memory.
//
// A head's memory has a line for each value, and no line depends on another. So a line replays the
// log, is stored, and then runs the whole window while it is in the first cache.

#include "common.h"

namespace {

using Unaligned = float __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));

constexpr int64_t kLongestKey = 256, kWidestWindow = 16;

// Replay and the window both come here, so they give the same bits.
void Apply(Floats* line, int64_t vectors, float decay, const float* key, float update) {
  const auto* along = reinterpret_cast<const Unaligned*>(key);
  for (int64_t i = 0; i < vectors; ++i) line[i] = decay * line[i] + update * along[i];
}

float Dot(const void* left, const float* right, int64_t vectors) {
  const auto* a = static_cast<const Unaligned*>(left);
  const auto* b = reinterpret_cast<const Unaligned*>(right);
  Floats even = {}, odd = {};
  for (int64_t i = 0; i < vectors; i += 2) {
    even = MULTIPLY_ADD(a[i], b[i], even);
    odd = MULTIPLY_ADD(a[i + 1], b[i + 1], odd);
  }
  return AddLanes(even + odd);
}

// The arguments are the memory, which is also the first result, and then the fields of `DeltaLog`,
// `DeltaRows` and `DeltaInputs`, with the decay in place of its logarithm.
ffi::Error DeltaRule(ffi::ThreadPool pool, ffi::RemainingArgs arguments,
                     ffi::ResultBufferR4<ffi::F32> memory, ffi::ResultBufferR4<ffi::F32> updates,
                     ffi::ResultBufferR4<ffi::F32> out) {
  auto given = [&](int at) { return arguments.get<ffi::AnyBuffer>(at).value(); };
  auto floats = [&](int at) { return given(at).typed_data<float>(); };
  auto integers = [&](int at) { return given(at).typed_data<int32_t>(); };
  const float *log_decay = floats(1), *log_key = floats(2), *log_update = floats(3);
  const int32_t *slots = integers(4), *pending = integers(5), *widths = integers(6);
  const float *q = floats(7), *k = floats(8), *v = floats(9);
  const float *decay = floats(10), *beta = floats(11);
  const int64_t rows = out->dimensions()[0], window = out->dimensions()[1];
  const int64_t heads = memory->dimensions()[1], lines = memory->dimensions()[2];
  const int64_t length = memory->dimensions()[3], vectors = length / kLanes;
  const int64_t entries = given(2).dimensions()[1], key_heads = given(2).dimensions()[2];
  if (length % (2 * kLanes) || length > kLongestKey || window > kWidestWindow)
    return ffi::Error::InvalidArgument("the shapes of a delta rule do not fit");
  for (int64_t row = 0; row < rows; ++row)
    if (widths[row] && (slots[row] < 0 || slots[row] >= given(2).dimensions()[0] ||
                        pending[row] > entries || widths[row] > window))
      return ffi::Error::InvalidArgument("an index of a delta rule is out of range");

  std::fill_n(updates->typed_data(), updates->element_count(), 0.0f);
  std::fill_n(out->typed_data(), out->element_count(), 0.0f);
  InParallel(pool, rows * heads, out->element_count() * length, [&](int64_t item) {
    const int64_t row = item / heads, head = item % heads, key_head = head / (heads / key_heads);
    if (!widths[row]) return;
    auto of_head = [&](int64_t token) { return token * heads + head; };
    auto of_key = [&](int64_t token) { return (token * key_heads + key_head) * length; };
    const int64_t logged = slots[row] * entries, first = row * window;
    float overlap[kWidestWindow];
    for (int64_t t = 0; t < widths[row]; ++t)
      overlap[t] = Dot(k + of_key(first + t), q + of_key(first + t), vectors);

    for (int64_t i = 0; i < lines; ++i) {
      float* stored = memory->typed_data() + (of_head(slots[row]) * lines + i) * length;
      Floats line[kLongestKey / kLanes];
      std::memcpy(line, stored, 4 * length);
      for (int64_t e = logged; e < logged + pending[row]; ++e)
        Apply(line, vectors, log_decay[of_head(e)], log_key + of_key(e),
              log_update[of_head(e) * lines + i]);
      std::memcpy(stored, line, 4 * length);
      for (int64_t t = first; t < first + widths[row]; ++t) {
        const int64_t at = of_head(t) * lines + i;
        const float fade = decay[of_head(t)], *key = k + of_key(t);
        const float update = beta[of_head(t)] * (v[at] - fade * Dot(line, key, vectors));
        updates->typed_data()[at] = update;
        const float answer = fade * Dot(line, q + of_key(t), vectors);
        out->typed_data()[at] = answer + update * overlap[t - first];
        if (t + 1 < first + widths[row]) Apply(line, vectors, fade, key, update);
      }
    }
  });
  return ffi::Error::Success();
}

}  // namespace
