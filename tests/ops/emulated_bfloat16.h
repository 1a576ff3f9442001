// Stands in for the two AVX-512 BF16 instructions that the kernels use, so that the code that
// calls them can be tested on a processor with plain AVX-512.

#include <immintrin.h>

#include <cstdint>

namespace emulated {

using Bits = uint32_t __attribute__((vector_size(64)));
using Halves = uint16_t __attribute__((vector_size(64)));

inline __m512bh Narrow(__m512 upper, __m512 lower) {
  Halves out;
  for (int i = 0; i < 32; ++i) {
    const uint32_t bits = ((Bits)(i < 16 ? lower : upper))[i % 16];
    const bool nan = (bits & 0x7fffffff) > 0x7f800000;
    out[i] = (nan ? bits | 0x400000 : bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
  return (__m512bh)out;
}

inline __m512 AddPairs(__m512 sum, __m512bh a, __m512bh b) {
  sum = _mm512_fmadd_ps((__m512)((Bits)a & 0xffff0000), (__m512)((Bits)b & 0xffff0000), sum);
  return _mm512_fmadd_ps((__m512)((Bits)a << 16), (__m512)((Bits)b << 16), sum);
}

}  // namespace emulated

#define _mm512_cvtne2ps_pbh emulated::Narrow
#define _mm512_dpbf16_ps emulated::AddPairs
