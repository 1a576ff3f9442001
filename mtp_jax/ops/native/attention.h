// Causal attention over pages of bfloat16 or FP8, with attention.py as its reference.
//
// A query takes its pages in order, and in a page its keys in order. Keys that it may not see never
// enter its sums, so its bits do not depend on the queries that share its reads.

#include <array>
#include <cmath>

#include "call.h"
#include "tile.h"

namespace {

constexpr int64_t kQueries = 48;  // The most queries that read the pages together.

// Adds the weighted values at positions `from` to `to` of a page to each query's accumulator.
template <int Queries>
void Mix(const float* weights, const uint16_t* values, int64_t width, int64_t from, int64_t to,
         Floats* accum, Ahead& ahead) {
  const int64_t steps = width / kStep;
  const auto* pairs = reinterpret_cast<const Pairs*>(values);
  for (int64_t step = 0; step < steps; ++step) {
    Floats sums[Queries][2];
    for (int q = 0; q < Queries; ++q)
      for (int odd = 0; odd < 2; ++odd) sums[q][odd] = accum[2 * (q * steps + step) + odd];
    for (int64_t at = from; at < to; ++at, ahead.next += ahead.pace) {
      __builtin_prefetch(reinterpret_cast<const void*>(ahead.next), 0, 2);
      const Pairs pair = pairs[at * steps + step];
      const Floats value[2] = {Exact::Part(pair, 0), Exact::Part(pair, 1)};
#pragma GCC unroll 8
      for (int q = 0; q < Queries; ++q)
        for (int odd = 0; odd < 2; ++odd)
          sums[q][odd] =
              MULTIPLY_ADD(Broadcast(weights[q * kBlock + at]), value[odd], sums[q][odd]);
    }
    for (int q = 0; q < Queries; ++q)
      for (int odd = 0; odd < 2; ++odd) accum[2 * (q * steps + step) + odd] = sums[q][odd];
  }
}

// The online softmax of one query.
struct Softmax {
  float maximum = -1e30f;
  float denominator = 0;

  // Turns more scores into weights, and returns the factor that rescales the earlier weights.
  float Take(float* scores, int64_t from, int64_t to) {
    const float before = maximum;
    for (int64_t at = from; at < to; ++at) maximum = std::max(maximum, scores[at]);
    for (int64_t at = from; at < to; ++at) scores[at] = std::exp(scores[at] - maximum);
    const float rescale = std::exp(before - maximum);
    float added = 0;
    for (int64_t at = from; at < to; ++at) added += scores[at];
    denominator = denominator * rescale + added;
    return rescale;
  }
};

// Consecutive queries of one sequence and one KV head.
struct Queries {
  int64_t count, width, first;  // No query sees a key before position `first`.
  int64_t begins[kQueries];     // The position at which a sliding window starts.
  int64_t ends[kQueries];       // The position after the last key that each query sees.
  int64_t offsets[kQueries];    // Where each query is in the input, and in the output.
};

// The bfloat16 bits of each E4M3 value.
const auto kWidened = [] {
  std::array<uint16_t, 256> table;
  for (int code = 0; code < 256; ++code) {
    const float value = FromE4m3(code);
    table[code] = code % 128 == 127 ? 0x7fc0 : __builtin_bit_cast(uint32_t, value) >> 16;
  }
  return table;
}();

// The keys or the values of all pages.
struct Pool {
  const uint8_t* data;
  int64_t entry_bytes;  // 2 for bfloat16, and 1 for E4M3.

  uintptr_t Address(int64_t offset) const { return uintptr_t(data + offset * entry_bytes); }

  // Returns `count` entries as bfloat16. If they must be widened, that is done in `spare`.
  const uint16_t* Read(int64_t offset, int64_t count, std::vector<uint16_t>& spare) const {
    if (entry_bytes == 2) return reinterpret_cast<const uint16_t*>(data) + offset;
    spare.resize(count);
    for (int64_t i = 0; i < count; ++i) spare[i] = kWidened[data[offset + i]];
    return spare.data();
  }
};

template <typename PageOffset>
void Attend(const Queries& queries, const float* in, Pool keys, Pool values, PageOffset offset_of,
            float* out) {
  const int64_t count = queries.count, width = queries.width, vectors = width / kLanes;
  const int64_t stride = Stride<Exact>(width), last = (queries.ends[count - 1] - 1) / kBlock;
  Floats *arranged = Scratch(count * (stride + vectors)), *accum = arranged + count * stride;
  std::fill_n(accum, count * vectors, Floats{});
  for (int64_t q = 0; q < count; ++q)
    Arrange<Exact>(in + queries.offsets[q], width, arranged + q * stride);
  Softmax softmax[kQueries];
  float scores[kQueries * kBlock];
  std::vector<uint16_t> spare;

  for (int64_t page = 0; page <= last; ++page) {
    const int64_t here = offset_of(page), next = offset_of(std::min(page + 1, last));
    const int64_t from = std::max<int64_t>(queries.first - page * kBlock, 0);
    auto to = [&](int64_t q) { return std::clamp(queries.ends[q] - page * kBlock, from, kBlock); };
    const uint16_t* page_keys = keys.Read(here, kBlock * width, spare);
    const Product product{arranged, page_keys, scores, count, width, kBlock, kBlock};
    Panel<Exact>(product, keys.Address(next));
    for (int64_t q = 0; q < count; ++q) {
      const int64_t begin = std::clamp(queries.begins[q] - page * kBlock, from, to(q));
      std::fill(scores + q * kBlock + from, scores + q * kBlock + begin, 0.0f);
      const float rescale = softmax[q].Take(scores + q * kBlock, begin, to(q));
      for (int64_t i = 0; i < vectors; ++i) accum[q * vectors + i] *= rescale;
    }
    const int64_t tiles = (count + kTokens - 1) / kTokens;
    const uint16_t* page_values = values.Read(here, kBlock * width, spare);
    Ahead ahead{values.Address(next), (2 * kStep + tiles - 1) / tiles};
    for (int64_t tile = 0; tile < tiles; ++tile) {
      const int64_t top = tile * count / tiles, end = (tile + 1) * count / tiles;
      WithConstant<kTokens>(end - top, [&](auto together) {
        Mix<together>(scores + top * kBlock, page_values, width, from, to(top),
                      accum + top * vectors, ahead);
      });
      for (int64_t q = top + 1; q < end; ++q)
        if (to(q) > to(top))
          Mix<1>(scores + q * kBlock, page_values, width, to(top), to(q), accum + q * vectors,
                 ahead);
    }
  }
  for (int64_t q = 0; q < count; ++q)
    for (int64_t i = 0; i < vectors; ++i) {
      const Floats part =
          softmax[q].denominator == 0 ? Floats{} : accum[q * vectors + i] / softmax[q].denominator;
      float* step = out + queries.offsets[q] + i / 2 * kStep + i % 2;
      for (int lane = 0; lane < kLanes; ++lane) step[2 * lane] = part[lane];
    }
}

void Attention(Call& call) {
  const auto q = call.Floats(4);
  const auto keys = call.AsBytes(), values = call.AsBytes();
  Require(keys.shape.size() == 5 && keys.size == values.size, "the pools of an attention differ");
  const int64_t layer = call.Integer();
  const auto tables = call.Integers(2), start = call.Integers(1), length = call.Integers(1);
  const auto limits = call.Integers(1);
  const int64_t first = limits[0], behind = limits[1], ahead = limits[2];
  const auto out = call.Result(4);
  const int64_t rows = q.shape[0], window = q.shape[1], heads = q.shape[2], width = q.shape[3];
  const int64_t layers = keys.shape[1], kv_heads = keys.shape[2];
  const int64_t group = heads / kv_heads, table_length = tables.shape[1];
  const int64_t entry_bytes = keys.size / (keys.shape[0] * layers * kv_heads * kBlock * width);
  Require(width % kStep == 0 && width == keys.shape[4] && keys.shape[3] == kBlock &&
              (entry_bytes == 1 || entry_bytes == 2),
          "the shapes of an attention do not fit");
  Require(IsIndex(layer, layers), "the layer of an attention is out of range");
  int64_t live = 0, reads = 0;
  for (int64_t row = 0; row < rows; ++row)
    if (length[row]) {
      ++live;
      reads += (int64_t{start[row]} + length[row]) * length[row] * heads * width;
    }

  // A row's queries are cut into as few chunks as keep the threads busy. A chunk shares its reads.
  const int64_t wanted = call.Threads() / std::max<int64_t>(live * kv_heads, 1);
  const int64_t chunks = std::max((window * group + kQueries - 1) / kQueries, wanted);
  std::fill_n(out.data, out.size, 0.0f);
  call.InParallel(rows * kv_heads * chunks, reads, [&](int64_t item) {
    // The last rows come first, since in a prefill they see the most.
    const int64_t row = rows - 1 - item / (kv_heads * chunks), kv_head = item / chunks % kv_heads;
    const int64_t all = std::min<int64_t>(length[row], window) * group, chunk = item % chunks;
    Queries queries{0, width, first};
    for (int64_t i = chunk * all / chunks; i < (chunk + 1) * all / chunks; ++i, ++queries.count) {
      queries.begins[queries.count] = start[row] + i / group - behind;
      queries.ends[queries.count] =
          start[row] + std::min<int64_t>(i / group + 1 + ahead, length[row]);
      queries.offsets[queries.count] =
          ((row * window + i / group) * heads + kv_head * group + i % group) * width;
    }
    // An index that is out of range is clamped, as XLA does.
    auto offset_of = [&](int64_t index) {
      const int64_t named = tables[row * table_length + std::min(index, table_length - 1)];
      const int64_t page = std::clamp<int64_t>(named, 0, keys.shape[0] - 1);
      return ((page * layers + layer) * kv_heads + kv_head) * kBlock * width;
    };
    if (queries.count)
      Attend(queries, q.data, {keys.data, entry_bytes}, {values.data, entry_bytes}, offset_of,
             out.data);
  });
}

}  // namespace
