// The SIMD vectors and the sums that the kernels share.
//
// The build forbids the compiler to fuse or reorder arithmetic, so the source decides every bit.

#pragma once

#include <immintrin.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <vector>

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#define MULTIPLY_ADD _mm512_fmadd_ps
#else
constexpr int kLanes = 8;
#define MULTIPLY_ADD _mm256_fmadd_ps
#endif

constexpr int64_t kStep = 2 * kLanes;  // The number of bfloat16 values in a vector.
constexpr int64_t kBlock = 64;  // `BLOCK` in limits.py.
constexpr int64_t kLongestKey = 256;  // Of the delta rule. `_MAX_KEY_DIM` in backend.py.
constexpr int64_t kLead = 1024;  // How many bytes prefetching runs ahead of a stream.
constexpr int64_t kCachedBytes = 3 << 17;  // What the L2 cache keeps while weights stream through.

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

// Adds up the lanes of a vector, as a binary tree: the upper half to the lower, again and again.
inline float AddLanes(Floats sum) {
  Four parts[kLanes / 4];
  std::memcpy(parts, &sum, sizeof(sum));
  for (int half = kLanes / 8; half; half /= 2)
    for (int i = 0; i < half; ++i) parts[i] += parts[i + half];
  return (parts[0][0] + parts[0][2]) + (parts[0][1] + parts[0][3]);
}

// The same for a vector of 256 bits, whatever the processor's widest is.
inline float AddEightLanes(__m256 sum) {
  const __m128 four = _mm256_castps256_ps128(sum) + _mm256_extractf128_ps(sum, 1);
  return (four[0] + four[2]) + (four[1] + four[3]);
}

// The value of an E4M3 code, by way of float16. The code for NaN gives a number.
inline float FromE4m3(uint8_t code) { return 256 * _cvtsh_ss(int8_t(code) * 128 & 0xbfff); }

// A dot product. The number of `vectors` must be even. delta_scan.h sums in this order too.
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
