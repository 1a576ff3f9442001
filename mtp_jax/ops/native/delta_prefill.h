// The gated delta rule over the blocks of a prefill, a token at a time.
//
// A thread takes a strip of one head's values through every block. It holds that part of the
// recurrent state transposed, with a SIMD lane for each value, so no sum runs across lanes.

#include "common.h"

namespace {

constexpr int kStripVectors = 2;
constexpr int64_t kStrip = kStripVectors * kLanes;
using Strip = Floats[kStripVectors];

// Applies `state <- decay state + update written^T`, then reads the state with a key and a query.
inline void WriteAndRead(Strip* state, int64_t length, float decay, const Strip& update,
                         const float* written, const float* key, const float* query,
                         Strip& predicted, Strip& read) {
  Strip by_key[2] = {}, by_query[2] = {}, change;
  std::copy_n(update, kStripVectors, change);
  for (int64_t i = 0; i < length; i += 2)
    for (int odd = 0; odd < 2; ++odd)
      for (int s = 0; s < kStripVectors; ++s) {
        const Floats held =
            MULTIPLY_ADD(Broadcast(written[i + odd]), change[s], decay * state[i + odd][s]);
        state[i + odd][s] = held;
        by_key[odd][s] = MULTIPLY_ADD(Broadcast(key[i + odd]), held, by_key[odd][s]);
        by_query[odd][s] = MULTIPLY_ADD(Broadcast(query[i + odd]), held, by_query[odd][s]);
      }
  for (int s = 0; s < kStripVectors; ++s) {
    predicted[s] = by_key[0][s] + by_key[1][s];
    read[s] = by_query[0][s] + by_query[1][s];
  }
}

// The arguments are the state, which is also the first result, and then the fields of
// `DeltaBlocks` and `DeltaInputs`, with the decay in place of its logarithm.
ffi::Error DeltaPrefill(ffi::ThreadPool pool, ffi::RemainingArgs arguments,
                        ffi::ResultBufferR4<ffi::F32> state, ffi::ResultBufferR4<ffi::F32> out) {
  auto given = [&](int at) { return arguments.get<ffi::AnyBuffer>(at).value(); };
  auto floats = [&](int at) { return given(at).typed_data<float>(); };
  auto integers = [&](int at) { return given(at).typed_data<int32_t>(); };
  const int32_t *slots = integers(1), *starts = integers(2), *lengths = integers(3);
  const int32_t* snapshots = integers(4);
  const float *q = floats(5), *k = floats(6), *v = floats(7), *decay = floats(8), *beta = floats(9);
  const int64_t blocks = out->dimensions()[0], key_heads = given(6).dimensions()[2];
  const int64_t heads = state->dimensions()[1], lines = state->dimensions()[2];
  const int64_t length = state->dimensions()[3], strips = lines / kStrip;
  if (lines % kStrip || length % kStep || out->dimensions()[1] != kBlock)
    return ffi::Error::InvalidArgument("the shapes of a delta rule do not fit");
  for (int64_t block = 0; block < blocks; ++block)
    for (int64_t row : {slots[block], snapshots[block]})
      if (row < 0 || row >= state->dimensions()[0] || lengths[block] > kBlock)
        return ffi::Error::InvalidArgument("an index of a delta rule is out of range");

  InParallel(pool, heads * strips, out->element_count() * length, [&](int64_t item) {
    const int64_t head = item / strips, line = item % strips * kStrip;
    auto of_head = [&](int64_t token) { return token * heads + head; };
    auto of_key = [&](int64_t token) {
      return (token * key_heads + head / (heads / key_heads)) * length;
    };
    auto stored = [&](int64_t row) {
      return state->typed_data() + (of_head(row) * lines + line) * length;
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

      // Each token's write is put off until the next one's read, so that they share a pass.
      Strip update = {}, predicted, read;
      const float* written = k + of_key(first);
      float last_decay = 1;
      for (int64_t t = first; t < end; ++t) {
        const float *key = k + of_key(t), *query = q + of_key(t);
        const int64_t coming = std::min(t + 2, blocks * kBlock - 1);
        Prefetch(k + of_key(coming), length);
        Prefetch(q + of_key(coming), length);
        Prefetch(v + of_head(coming) * lines + line, kStrip);
        Prefetch(out->typed_data() + of_head(coming) * lines + line, kStrip);
        WriteAndRead(held, length, last_decay, update, written, key, query, predicted, read);
        written = key;
        last_decay = decay[of_head(t)];
        const float key_dot_query = Dot(key, query, length / kLanes);
        const float* value = v + of_head(t) * lines + line;
        auto* result = reinterpret_cast<Unaligned*>(out->typed_data() + of_head(t) * lines + line);
        for (int s = 0; s < kStripVectors; ++s) {
          update[s] = beta[of_head(t)] * (Load(value, s) - last_decay * predicted[s]);
          result[s] = last_decay * read[s] + key_dot_query * update[s];
        }
      }
      WriteAndRead(held, length, last_decay, update, written, written, written, predicted, read);

      for (int64_t j = 0; j < kStrip; ++j)
        for (int64_t i = 0; i < length; ++i) own[j * length + i] = flat[i * kStrip + j];
      if (snapshots[block]) std::memmove(stored(snapshots[block]), own, 4 * kStrip * length);
    }
  });
  return ffi::Error::Success();
}

}  // namespace
