// Transposes a matrix, which backward passes do to most of theirs. XLA's own takes 10 times as long.

#pragma once

#include "call.h"

namespace {

// A float is rounded to the nearest bfloat16, with ties to even. NaN stays NaN.
template <typename To, typename From>
To Converted(From value) {
  if constexpr (sizeof(To) == sizeof(From)) return value;
  uint32_t bits = 0;
  std::memcpy(&bits, &value, sizeof(value));
  return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

template <typename From, typename To>
void Transpose(Call& call, Array<From> x, Array<To> out) {
  const int64_t rows = x.shape[0], columns = x.shape[1];
  Require(out.shape[0] == columns && out.shape[1] == rows, "the shapes of a transpose do not fit");
  // Rows that lie a power of two apart share a cache set, so each square goes through a buffer.
  constexpr int64_t kSide = 64;
  const int64_t down = (rows + kSide - 1) / kSide, across = (columns + kSide - 1) / kSide;
  call.InParallel(down * across, x.size, [&](int64_t item) {
    const int64_t row = item % down * kSide, column = item / down * kSide;
    const int64_t height = std::min(kSide, rows - row), width = std::min(kSide, columns - column);
    To square[kSide][kSide] = {}, turned[kSide][kSide];
    for (int64_t i = 0; i < height; ++i)
      for (int64_t j = 0; j < width; ++j)
        square[i][j] = Converted<To>(x[(row + i) * columns + column + j]);
    for (int64_t j = 0; j < kSide; ++j)
      for (int64_t i = 0; i < kSide; ++i) turned[j][i] = square[i][j];
    for (int64_t j = 0; j < width; ++j)
      std::copy_n(turned[j], height, &out[(column + j) * rows + row]);
  });
}

void TransposeFloats(Call& call) { Transpose(call, call.Floats(2), call.Result(2)); }
void RoundAndTranspose(Call& call) { Transpose(call, call.Floats(2), call.BitsResult(2)); }
void TransposeBits(Call& call) { Transpose(call, call.Bfloat16s(2), call.BitsResult(2)); }

}  // namespace
