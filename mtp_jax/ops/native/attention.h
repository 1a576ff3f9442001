// Causal attention over pages of bfloat16, as `attention.py` has it.
//
// A query takes its pages in order, and in a page its keys in order. It meets no key that it may
// not see, so its bits do not depend on the queries that share its reads.

#include <cmath>

#include "tile.h"

namespace {

constexpr int64_t kQueries = 48;  // The most that go over the pages together.

// To each query's `mixed`, add the values from `from` to `to` times its weights for them.
template <int Queries>
void Mix(const float* weights, const uint16_t* values, int64_t width, int64_t from, int64_t to,
         Floats* mixed, Ahead& ahead) {
  const int64_t steps = width / kStep;
  const auto* pairs = reinterpret_cast<const Pairs*>(values);
  for (int64_t step = 0; step < steps; ++step) {
    Floats sums[Queries][2];
    for (int q = 0; q < Queries; ++q)
      for (int odd = 0; odd < 2; ++odd) sums[q][odd] = mixed[2 * (q * steps + step) + odd];
    for (int64_t at = from; at < to; ++at, ahead.next += ahead.pace) {
      __builtin_prefetch(reinterpret_cast<const void*>(ahead.next), 0, 2);
      const Pairs pair = pairs[at * steps + step];
      const Floats value[2] = {Exact::Part(pair, 0), Exact::Part(pair, 1)};
#pragma GCC unroll 8
      for (int q = 0; q < Queries; ++q)
        for (int odd = 0; odd < 2; ++odd)
          sums[q][odd] = MULTIPLY_ADD(Spread(weights[q * kBlock + at]), value[odd], sums[q][odd]);
    }
    for (int q = 0; q < Queries; ++q)
      for (int odd = 0; odd < 2; ++odd) mixed[2 * (q * steps + step) + odd] = sums[q][odd];
  }
}

// The softmax of one query so far.
struct Softmax {
  float top = -1e30f, mass = 0;

  // Turn more scores into weights, and give the factor by which the earlier ones fade.
  float Take(float* scores, int64_t from, int64_t to) {
    const float before = top;
    for (int64_t at = from; at < to; ++at) top = std::max(top, scores[at]);
    for (int64_t at = from; at < to; ++at) scores[at] = std::exp(scores[at] - top);
    const float fade = std::exp(before - top);
    float added = 0;
    for (int64_t at = from; at < to; ++at) added += scores[at];
    mass = mass * fade + added;
    return fade;
  }
};

// Consecutive queries of one request and one KV head.
struct Queries {
  int64_t count, width, first;  // No query sees a key before `first`,
  int64_t ends[kQueries];       // nor one from its own end on.
  int64_t offsets[kQueries];    // In the input and in the output.
};

template <typename PageOffset>
void Attend(const Queries& queries, const float* in, const uint16_t* keys, const uint16_t* values,
            PageOffset offset_of, float* out) {
  const int64_t count = queries.count, width = queries.width, vectors = width / kLanes;
  const int64_t stride = Stride<Exact>(width), last = (queries.ends[count - 1] - 1) / kBlock;
  Floats *arranged = Scratch(count * (stride + vectors)), *mixed = arranged + count * stride;
  std::fill_n(mixed, count * vectors, Floats{});
  for (int64_t q = 0; q < count; ++q)
    Arrange<Exact>(in + queries.offsets[q], width, arranged + q * stride);
  Softmax softmax[kQueries];
  float scores[kQueries * kBlock];

  for (int64_t page = 0; page <= last; ++page) {
    const int64_t here = offset_of(page), next = offset_of(std::min(page + 1, last));
    const int64_t from = std::max<int64_t>(queries.first - page * kBlock, 0);
    auto to = [&](int64_t q) { return std::clamp(queries.ends[q] - page * kBlock, from, kBlock); };
    const Product product{arranged, keys + here, scores, count, width, kBlock};
    Panel<Exact>(product, 0, kBlock, reinterpret_cast<uintptr_t>(keys + next));
    for (int64_t q = 0; q < count; ++q) {
      const float fade = softmax[q].Take(scores + q * kBlock, from, to(q));
      for (int64_t i = 0; i < vectors; ++i) mixed[q * vectors + i] *= fade;
    }
    const int64_t tiles = (count + kTokens - 1) / kTokens;
    Ahead ahead{reinterpret_cast<uintptr_t>(values + next), (2 * kStep + tiles - 1) / tiles};
    for (int64_t tile = 0; tile < tiles; ++tile) {
      const int64_t top = tile * count / tiles, end = (tile + 1) * count / tiles;
      WithConstant<kTokens>(end - top, [&](auto together) {
        Mix<together>(scores + top * kBlock, values + here, width, from, to(top),
                      mixed + top * vectors, ahead);
      });
      for (int64_t q = top + 1; q < end; ++q)
        if (to(q) > to(top))
          Mix<1>(scores + q * kBlock, values + here, width, to(top), to(q), mixed + q * vectors,
                 ahead);
    }
  }
  for (int64_t q = 0; q < count; ++q)
    for (int64_t i = 0; i < vectors; ++i) {
      const Floats part =
          softmax[q].mass == 0 ? Floats{} : mixed[q * vectors + i] / softmax[q].mass;
      float* step = out + queries.offsets[q] + i / 2 * kStep + i % 2;
      for (int lane = 0; lane < kLanes; ++lane) step[2 * lane] = part[lane];
    }
}

ffi::Error Attention(ffi::ThreadPool pool, ffi::BufferR4<ffi::F32> q, ffi::BufferR4<ffi::U16> keys,
                     ffi::BufferR4<ffi::U16> values, ffi::BufferR2<ffi::S32> tables,
                     ffi::BufferR1<ffi::S32> starts, ffi::BufferR1<ffi::S32> lengths, int64_t first,
                     ffi::ResultBufferR4<ffi::F32> out) {
  const int64_t rows = q.dimensions()[0], window = q.dimensions()[1], heads = q.dimensions()[2];
  const int64_t width = q.dimensions()[3], kv_heads = keys.dimensions()[1];
  const int64_t group = heads / kv_heads, table_length = tables.dimensions()[1];
  if (width % kStep || width != keys.dimensions()[3] || keys.dimensions()[2] != kBlock)
    return ffi::Error::InvalidArgument("the shapes of an attention do not fit");
  const int32_t *start = starts.typed_data(), *length = lengths.typed_data();
  int64_t live = 0, reads = 0;
  for (int64_t row = 0; row < rows; ++row)
    if (length[row])
      ++live, reads += (int64_t{start[row]} + length[row]) * length[row] * heads * width;

  // Queries share their reads, unless that would leave threads idle.
  const int64_t wanted = pool.num_threads() / std::max<int64_t>(live * kv_heads, 1);
  const int64_t shares = std::max((window * group + kQueries - 1) / kQueries, wanted);
  std::fill_n(out->typed_data(), out->element_count(), 0.0f);
  InParallel(pool, rows * kv_heads * shares, reads, [&](int64_t item) {
    // The last rows come first, since in a prefill they see the most.
    const int64_t row = rows - 1 - item / (kv_heads * shares), kv_head = item / shares % kv_heads;
    const int64_t all = std::min<int64_t>(length[row], window) * group, share = item % shares;
    Queries queries{0, width, first};
    for (int64_t i = share * all / shares; i < (share + 1) * all / shares; ++i, ++queries.count) {
      queries.ends[queries.count] = start[row] + i / group + 1;
      queries.offsets[queries.count] =
          ((row * window + i / group) * heads + kv_head * group + i % group) * width;
    }
    // An index that is out of range is clamped, as XLA does.
    auto offset_of = [&](int64_t index) {
      const int64_t page =
          tables.typed_data()[row * table_length + std::min(index, table_length - 1)];
      return (std::clamp<int64_t>(page, 0, keys.dimensions()[0] - 1) * kv_heads + kv_head) *
             kBlock * width;
    };
    if (queries.count)
      Attend(queries, q.typed_data(), keys.typed_data(), values.typed_data(), offset_of,
             out->typed_data());
  });
  return ffi::Error::Success();
}

}  // namespace
