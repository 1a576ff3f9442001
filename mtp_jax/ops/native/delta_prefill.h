// The gated delta rule over the blocks of a prefill, a token at a time.
//
// A thread takes a strip of one head's values through every block. It holds that part of the
// memory transposed, a lane for each value, so no sum runs across lanes.

#include "common.h"

namespace {

constexpr int kStripVectors = 2;
constexpr int64_t kStrip = kStripVectors * kLanes;
using Strip = Floats[kStripVectors];

// `memory <- decay memory + update written^T`, and then what it has for a key and for a query.
inline void WriteAndRead(Strip* memory, int64_t length, float decay, const Strip& update,
                         const float* written, const float* key, const float* query,
                         Strip& recalled, Strip& answer) {
  Strip keyed[2] = {}, asked[2] = {}, change;
  std::copy_n(update, kStripVectors, change);
  for (int64_t i = 0; i < length; i += 2)
    for (int odd = 0; odd < 2; ++odd)
      for (int s = 0; s < kStripVectors; ++s) {
        const Floats held =
            MULTIPLY_ADD(Spread(written[i + odd]), change[s], decay * memory[i + odd][s]);
        memory[i + odd][s] = held;
        keyed[odd][s] = MULTIPLY_ADD(Spread(key[i + odd]), held, keyed[odd][s]);
        asked[odd][s] = MULTIPLY_ADD(Spread(query[i + odd]), held, asked[odd][s]);
      }
  for (int s = 0; s < kStripVectors; ++s)
    recalled[s] = keyed[0][s] + keyed[1][s], answer[s] = asked[0][s] + asked[1][s];
}

// The arguments are the memory, which is also the first result, and then the fields of
// `DeltaBlocks` and `DeltaInputs`, with the decay in place of its logarithm.
ffi::Error DeltaPrefill(ffi::ThreadPool pool, ffi::RemainingArgs arguments,
                        ffi::ResultBufferR4<ffi::F32> memory, ffi::ResultBufferR4<ffi::F32> out) {
  auto given = [&](int at) { return arguments.get<ffi::AnyBuffer>(at).value(); };
  auto floats = [&](int at) { return given(at).typed_data<float>(); };
  auto integers = [&](int at) { return given(at).typed_data<int32_t>(); };
  const int32_t *slots = integers(1), *starts = integers(2), *lengths = integers(3);
  const int32_t* snapshots = integers(4);
  const float *q = floats(5), *k = floats(6), *v = floats(7), *decay = floats(8), *beta = floats(9);
  const int64_t blocks = out->dimensions()[0], key_heads = given(6).dimensions()[2];
  const int64_t heads = memory->dimensions()[1], lines = memory->dimensions()[2];
  const int64_t length = memory->dimensions()[3], strips = lines / kStrip;
  if (lines % kStrip || length % kStep || out->dimensions()[1] != kBlock)
    return ffi::Error::InvalidArgument("the shapes of a delta rule do not fit");
  for (int64_t block = 0; block < blocks; ++block)
    for (int64_t row : {slots[block], snapshots[block]})
      if (row < 0 || row >= memory->dimensions()[0] || lengths[block] > kBlock)
        return ffi::Error::InvalidArgument("an index of a delta rule is out of range");

  InParallel(pool, heads * strips, out->element_count() * length, [&](int64_t item) {
    const int64_t head = item / strips, line = item % strips * kStrip;
    auto of_head = [&](int64_t token) { return token * heads + head; };
    auto of_key = [&](int64_t token) {
      return (token * key_heads + head / (heads / key_heads)) * length;
    };
    auto stored = [&](int64_t row) {
      return memory->typed_data() + (of_head(row) * lines + line) * length;
    };
    auto* held = reinterpret_cast<Strip*>(Scratch(length * kStripVectors));
    auto* flat = reinterpret_cast<Aliased*>(held);

    for (int64_t block = 0; block < blocks; ++block) {
      const int64_t first = block * kBlock, end = first + lengths[block];
      for (int64_t t = end; t < first + kBlock; ++t)
        std::fill_n(out->typed_data() + of_head(t) * lines + line, kStrip, 0.0f);
      if (end == first) continue;
      float* own = stored(slots[block]);
      for (int64_t i = 0; i < length; ++i)
        for (int64_t j = 0; j < kStrip; ++j)
          flat[i * kStrip + j] = starts[block] ? own[j * length + i] : 0;

      // Each token's write is put off until the next one's read, to share a pass.
      Strip update = {}, recalled, answer;
      const float* written = k + of_key(first);
      float fade = 1;
      for (int64_t t = first; t < end; ++t) {
        const float *key = k + of_key(t), *query = q + of_key(t);
        const int64_t coming = std::min(t + 2, blocks * kBlock - 1);
        Fetch(k + of_key(coming), length), Fetch(q + of_key(coming), length);
        Fetch(v + of_head(coming) * lines + line, kStrip);
        Fetch(out->typed_data() + of_head(coming) * lines + line, kStrip);
        WriteAndRead(held, length, fade, update, written, key, query, recalled, answer);
        written = key, fade = decay[of_head(t)];
        const float overlap = Dot(key, query, length / kLanes);
        const float* value = v + of_head(t) * lines + line;
        auto* result = reinterpret_cast<Unaligned*>(out->typed_data() + of_head(t) * lines + line);
        for (int s = 0; s < kStripVectors; ++s) {
          update[s] = beta[of_head(t)] * (Load(value, s) - fade * recalled[s]);
          result[s] = fade * answer[s] + overlap * update[s];
        }
      }
      WriteAndRead(held, length, fade, update, written, written, written, recalled, answer);

      for (int64_t j = 0; j < kStrip; ++j)
        for (int64_t i = 0; i < length; ++i) own[j * length + i] = flat[i * kStrip + j];
      if (snapshots[block]) std::memmove(stored(snapshots[block]), own, 4 * kStrip * length);
    }
  });
  return ffi::Error::Success();
}

}  // namespace
