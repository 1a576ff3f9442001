// The gated delta rule over the blocks of a prefill, a token at a time, with delta_step.h's bits.
//
// A thread takes a strip of one head's values through every block. It holds that part of the
// recurrent state transposed, with a SIMD lane for each value, so no sum runs across lanes. Where
// `Dot` has a lane for each partial sum, this has a whole strip.

#include "call.h"

namespace {

constexpr int kStripVectors = 2;
constexpr int64_t kStrip = kStripVectors * kLanes;
using Strip = Floats[kStripVectors];

// Where column `i` of the state is held. The columns that one lane of `Dot` sums lie together.
inline int64_t Place(int64_t i, int64_t length) {
  return i % kLanes * (length / kLanes) + i / kLanes;
}

// Adds up the partial sums in the order of `AddLanes`.
inline void AddStrips(Strip (&parts)[kLanes], Strip& total) {
  for (int half = kLanes / 2; half; half /= 2)
    for (int i = 0; i < half; ++i)
      for (int s = 0; s < kStripVectors; ++s) parts[i][s] += parts[i + half][s];
  std::copy_n(parts[0], kStripVectors, total);
}

// Applies `state <- decay state + update written^T`, then reads the state with a key and a query.
// If it `Rounds`, the state loses the lowest `dropped` bits of its mantissas in between.
template <bool Rounds>
void WriteAndRead(Strip* state, int64_t length, float decay, const Strip& update,
                  const float* written, const float* key, const float* query, Strip& predicted,
                  Strip& read, int dropped) {
  const uint32_t kept = ~0u << dropped, half = ~kept / 2 + 1;
  Strip key_parts[kLanes], query_parts[kLanes], change;
  std::copy_n(update, kStripVectors, change);
#pragma GCC unroll 1
  for (int lane = 0; lane < kLanes; ++lane) {
    Strip by_key[2] = {}, by_query[2] = {};
    for (int64_t step = lane; step < length; step += kStep, state += 2)
      for (int odd = 0; odd < 2; ++odd) {
        const int64_t i = step + odd * kLanes;
        const Floats w = Broadcast(written[i]), k = Broadcast(key[i]), q = Broadcast(query[i]);
        for (int s = 0; s < kStripVectors; ++s) {
          Floats held = MULTIPLY_ADD(change[s], w, decay * state[odd][s]);
          if (Rounds) held = (Floats)(((Pairs)held + half) & kept);
          state[odd][s] = held;
          by_key[odd][s] = MULTIPLY_ADD(held, k, by_key[odd][s]);
          by_query[odd][s] = MULTIPLY_ADD(held, q, by_query[odd][s]);
        }
      }
    for (int s = 0; s < kStripVectors; ++s) {
      key_parts[lane][s] = by_key[0][s] + by_key[1][s];
      query_parts[lane][s] = by_query[0][s] + by_query[1][s];
    }
  }
  AddStrips(key_parts, predicted);
  AddStrips(query_parts, read);
}

// With `Imitates`, it rounds the state as another engine would after each token that it decodes.
template <bool Imitates>
void DeltaScan(Call& call) {
  call.Floats(5);  // The state, which the first result overwrites.
  const int64_t layer = call.Integer();
  const auto slots = call.Integers(1), starts = call.Integers(1), lengths = call.Integers(1);
  const auto snapshots = call.Integers(1);
  const auto q = call.Floats(4), k = call.Floats(4), v = call.Floats(4);
  const auto decay = call.Floats(3), beta = call.Floats(3);
  // How many bits of the state are dropped after each token.
  const auto dropped = Imitates ? call.Integers(2) : lengths;
  const auto state = call.Result(5), out = call.Result(4);
  const int64_t blocks = out.shape[0], key_heads = k.shape[2], layers = state.shape[1];
  const int64_t heads = state.shape[2], lines = state.shape[3], length = state.shape[4];
  Require(length % kStep == 0 && length <= kLongestKey && out.shape[1] == kBlock &&
              (!Imitates || dropped.size == blocks * kBlock),
          "the shapes of a delta rule do not fit");
  Require(IsIndex(layer, layers), "the layer of a delta rule is out of range");
  for (int64_t block = 0; block < blocks; ++block)
    Require(IsIndex(slots[block], state.shape[0]) && IsIndex(snapshots[block], state.shape[0]) &&
                IsIndex(lengths[block], kBlock + 1),
            "an index of a delta rule is out of range");

  const int64_t strips = (lines + kStrip - 1) / kStrip;
  call.InParallel(heads * strips, out.size * length, [&](int64_t item) {
    const int64_t head = item / strips, line = item % strips * kStrip;
    const int64_t height = std::min(kStrip, lines - line);
    auto of_head = [&](int64_t token) { return token * heads + head; };
    auto of_value = [&](int64_t token) { return of_head(token) * lines + line; };
    auto of_key = [&](int64_t token) {
      return (token * key_heads + head / (heads / key_heads)) * length;
    };
    auto stored = [&](int64_t row) { return &state[of_value(row * layers + layer) * length]; };
    auto* held = reinterpret_cast<Strip*>(Scratch(length * kStripVectors));
    auto column = [&](int64_t i) { return reinterpret_cast<Aliased*>(held[Place(i, length)]); };

    for (int64_t block = 0; block < blocks; ++block) {
      const int64_t first = block * kBlock, end = first + lengths[block];
      for (int64_t t = end; t < first + kBlock; ++t) std::fill_n(&out[of_value(t)], height, 0.0f);
      if (end == first) continue;
      float* own = stored(slots[block]);
      std::memset(held, 0, length * sizeof(Strip));
      if (starts[block])
        for (int64_t i = 0; i < length; ++i)
          for (int64_t j = 0; j < height; ++j) column(i)[j] = own[j * length + i];

      // Each token's write is put off until the next one's read, so that they share a pass. The
      // first write adds -0, which alone changes no number's bits.
      static const float kZeros[kLongestKey] = {};
      const float* written = kZeros;
      float last_decay = 1;
      Strip update, predicted, read, value = {}, result;
      std::fill_n(update, kStripVectors, Broadcast(-0.0f));
      auto write_and_read = [&](int64_t t, const float* key, const float* query) {
        const int bits = Imitates && t > first ? std::clamp<int>(dropped[t - 1], 0, 23) : 0;
        const auto run = bits ? WriteAndRead<Imitates> : WriteAndRead<false>;
        run(held, length, last_decay, update, written, key, query, predicted, read, bits);
      };
      for (int64_t t = first; t < end; ++t) {
        const float *key = &k[of_key(t)], *query = &q[of_key(t)];
        const int64_t coming = std::min(t + 2, blocks * kBlock - 1);
        Prefetch(&k[of_key(coming)], length);
        Prefetch(&q[of_key(coming)], length);
        Prefetch(&v[of_value(coming)], kStrip);
        Prefetch(&out[of_value(coming)], kStrip);
        std::memcpy(value, &v[of_value(t)], height * sizeof(float));
        write_and_read(t, key, query);
        written = key;
        last_decay = decay[of_head(t)];
        const float key_dot_query = Dot(key, query, length / kLanes);
        for (int s = 0; s < kStripVectors; ++s) {
          update[s] = beta[of_head(t)] * (value[s] - last_decay * predicted[s]);
          result[s] = last_decay * read[s] + update[s] * key_dot_query;
        }
        std::memcpy(&out[of_value(t)], result, height * sizeof(float));
      }
      write_and_read(end, written, written);

      for (int64_t j = 0; j < height; ++j)
        for (int64_t i = 0; i < length; ++i) own[j * length + i] = column(i)[j];
      if (snapshots[block])
        std::memmove(stored(snapshots[block]), own, height * length * sizeof(float));
    }
  });
}

}  // namespace
