// Helpers that the kernels share: SIMD vectors, and parallel loops on XLA's thread pool.

#pragma once

#include <immintrin.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstring>
#include <memory>
#include <thread>
#include <vector>

#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#define MULTIPLY_ADD _mm512_fmadd_ps
#else
constexpr int kLanes = 8;
#define MULTIPLY_ADD _mm256_fmadd_ps
#endif

constexpr int64_t kStep = 2 * kLanes;  // The number of bfloat16 values in a vector.
constexpr int64_t kBlock = 64;  // `BLOCK` in limits.py.
constexpr int64_t kLead = 1024;  // How many bytes prefetching runs ahead of a stream.

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Unaligned = float __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));
using Pairs = uint32_t __attribute__((vector_size(4 * kLanes), aligned(2), may_alias));
using Four = float __attribute__((vector_size(16)));
using Aliased = float __attribute__((may_alias));

inline Floats Broadcast(float value) { return value - Floats{}; }

inline Floats Load(const void* array, int64_t vector) {
  return static_cast<const Unaligned*>(array)[vector];
}

inline void Prefetch(const float* values, int64_t count) {
  for (int64_t i = 0; i < count; i += 16) __builtin_prefetch(values + i);
}

// Adds up the lanes of a vector, as a binary tree.
inline float AddLanes(Floats sum) {
  Four parts[kLanes / 4];
  std::memcpy(parts, &sum, sizeof(sum));
  for (int half = kLanes / 8; half; half /= 2)
    for (int i = 0; i < half; ++i) parts[i] += parts[i + half];
  return (parts[0][0] + parts[0][2]) + (parts[0][1] + parts[0][3]);
}

// A dot product. The number of `vectors` must be even.
template <typename Count>
inline float Dot(const void* left, const float* right, Count vectors) {
  Floats even = {}, odd = {};
  for (int i = 0; i < vectors; i += 2) {
    even = MULTIPLY_ADD(Load(left, i), Load(right, i), even);
    odd = MULTIPLY_ADD(Load(left, i + 1), Load(right, i + 1), odd);
  }
  return AddLanes(even + odd);
}

// Returns memory that belongs to this thread, and is valid until the thread calls this again.
static Floats* Scratch(size_t vectors) {
  thread_local std::vector<Floats> held;
  held.resize(std::max(held.size(), vectors));
  return held.data();
}

// Calls `work(item)` for each item. `size` is the number of values that all the work reads, which
// decides how many threads are worthwhile.
//
// Threads claim runs of items, shorter ones towards the end. The caller works too, and waits only
// for items that were claimed, so a pool whose threads are all busy cannot deadlock it.
template <typename Work>
static void InParallel(ffi::ThreadPool& pool, int64_t items, int64_t size, Work work) {
  constexpr int64_t kWorthAThread = 1 << 17;
  const int64_t threads =
      std::max<int64_t>(std::min({pool.num_threads(), items, size / kWorthAThread}), 1);
  struct Counts {
    std::atomic<int64_t> claimed{0}, done{0};
  };
  auto counts = std::make_shared<Counts>();
  auto claim = [=] {
    for (;;) {
      int64_t run = std::max<int64_t>((items - counts->claimed) / (2 * threads), 1);
      int64_t first = counts->claimed.fetch_add(run), last = std::min(first + run, items);
      if (first >= items) return;
      // Every thread must treat subnormal numbers alike: as zero, which XLA does too.
      const unsigned modes = _mm_getcsr();
      _mm_setcsr(modes | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON);
      for (int64_t item = first; item < last; ++item) work(item);
      _mm_setcsr(modes);
      counts->done += last - first;
    }
  };
  for (int64_t i = 1; i < threads; ++i) pool.Schedule(decltype(claim)(claim));
  claim();
  while (counts->done < items) std::this_thread::yield();
}
