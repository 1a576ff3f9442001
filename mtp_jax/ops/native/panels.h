// Reads integer weights in panels, whose layout `quant/panels.py` defines.
//
// A vector's lanes are rows of the weight, so every row is decoded alike and without a shuffle.

#pragma once

#include "call.h"

namespace {
namespace panels {

constexpr int kPanelRows = 16;
constexpr int kUnit = 16;  // The inputs of the smallest group.
constexpr int kLongestBlock = 256, kMostUnits = kLongestBlock / kUnit;

using Ints = int32_t __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));
using Shorts = uint16_t __attribute__((vector_size(4 * kLanes)));

// These follow `_FIELD_DTYPES` and `_panel_settings` in backend.py.
enum FieldType { kFloat32, kBfloat16, kFloat16, kInt8, kE4m3 };
struct Field {
  int32_t type, offset, entries;
};
struct Layout {
  int32_t bits, has_table, bias, block, groups, header_words, block_words;
  Field scale, subscale, minimum, subminimum;
  uint8_t table[16];
};

// One block of kLanes rows.
struct Block {
  const uint32_t* words;

  Pairs operator[](int64_t word) const {
    return *reinterpret_cast<const Pairs*>(words + word * kPanelRows);
  }
};

// The float16 in the lower half of each lane.
inline Floats FromFloat16(Pairs words) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps(_mm512_cvtepi32_epi16((__m512i)words));
#else
  const __m256i halves = (__m256i)(words & 0xffff);
  const __m128i upper = _mm256_extracti128_si256(halves, 1);
  return _mm256_cvtph_ps(_mm_packus_epi32(_mm256_castsi256_si128(halves), upper));
#endif
}

inline Floats Entry(Block block, const Field& field, int index) {
  if (field.type == kFloat32) return (Floats)block[field.offset / 4 + index];
  const unsigned byte = field.offset + 2 * index;
  const Pairs lowered = block[byte / 4] >> byte % 4 * 8;
  return field.type == kFloat16 ? FromFloat16(lowered) : (Floats)(lowered << 16);
}

inline Floats SmallEntry(Block block, const Field& field, int index) {
  const unsigned byte = field.offset + index;
  const Ints value = (Ints)(block[byte / 4] << (24 - byte % 4 * 8)) >> 24;
  if (field.type == kInt8) return __builtin_convertvector(value, Floats);
  return 256 * FromFloat16((Pairs)value << 7 & 0xbfff);
}

// Gives each group the product of its entries of a field and of the `small` one, if there is one.
template <int Vectors>
void ByGroup(const Block* blocks, Field field, Field small, Floats (*products)[Vectors]) {
  const int repeats = small.entries / field.entries;
  for (int index = 0; index < field.entries; ++index) {
    Floats shared[Vectors];
    for (int v = 0; v < Vectors; ++v) shared[v] = Entry(blocks[v], field, index);
    if (!repeats) std::copy_n(shared, Vectors, products[index]);
    for (int g = index * repeats; g < (index + 1) * repeats; ++g)
      for (int v = 0; v < Vectors; ++v)
        products[g][v] = shared[v] * SmallEntry(blocks[v], small, g);
  }
}

// In one block, a weight is `scale * (value - bias) - minimum`, with those of its group.
template <int Vectors>
struct Scales {
  Floats scales[kMostUnits][Vectors], minimums[kMostUnits][Vectors];

  void Read(const Layout& layout, const Block* blocks) {
    ByGroup(blocks, layout.scale, layout.subscale, scales);
    if (layout.minimum.entries) ByGroup(blocks, layout.minimum, layout.subminimum, minimums);
  }
};

// The values of four inputs as 16-bit integers: the first and third, and the second and fourth.
struct Quad {
  Ints even, odd;
};

// A source of values. `Get` gives one of the four quads of a unit, for one vector of rows.
template <int Bits, bool HasTable = false>
struct Packed {
  static constexpr int kLinesPerUnit = Bits / 2 + 1;
  const Block* blocks;
  int64_t header_words;
  Pairs table;

  Packed(const Layout& layout, const Block* own) : blocks(own), header_words(layout.header_words) {
    for (int i = 0; i < kLanes / 4; ++i) std::memcpy((char*)&table + 16 * i, layout.table, 16);
  }

  Quad Get(int v, int64_t unit, int quad) const {
    const Pairs bytes = Bytes(blocks[v], unit, quad);
    return {(Ints)(bytes & 0x00ff00ff), (Ints)((Shorts)bytes >> 8)};
  }

  Pairs Bytes(Block block, int64_t unit, int quad) const {
    const int64_t step = header_words + (unit >> 1) * Bits, half = unit & 1;
    if (Bits == 8) return block[step + 4 * half + quad];
    const Pairs codes = block[step + 2 * half + quad / 2] >> quad % 2 * 4 & 0x0f0f0f0f;
    if (Bits == 5) return codes | (block[step + 4] >> 4 * half << (4 - quad) & 0x10101010);
    if (Bits == 6) {
      const Pairs top = block[step + 4 + half];
      return codes | ((quad < 3 ? top << (4 - 2 * quad) : top >> 2) & 0x30303030);
    }
#if defined(__AVX512F__)
    return HasTable ? (Pairs)_mm512_shuffle_epi8((__m512i)table, (__m512i)codes) : codes;
#else
    return HasTable ? (Pairs)_mm256_shuffle_epi8((__m256i)table, (__m256i)codes) : codes;
#endif
  }
};

// The same values, decoded once for many tokens.
template <int Vectors>
struct Unpacked {
  static constexpr int kLinesPerUnit = 5;
  Quad quads[kMostUnits][4][Vectors];

  template <typename Source>
  void Fill(const Source& source, int64_t units) {
    for (int64_t unit = 0; unit < units; ++unit)
#pragma GCC unroll 4
      for (int quad = 0; quad < 4; ++quad)
        for (int v = 0; v < Vectors; ++v) quads[unit][quad][v] = source.Get(v, unit, quad);
  }

  Quad Get(int v, int64_t unit, int quad) const { return quads[unit][quad][v]; }
};

// Calls `work` with the source that reads these blocks.
template <typename Work>
void WithPacked(const Layout& layout, const Block* blocks, Work work) {
  if (layout.has_table) return work(Packed<4, true>(layout, blocks));
  if (layout.bits == 4) return work(Packed<4>(layout, blocks));
  if (layout.bits == 5) return work(Packed<5>(layout, blocks));
  if (layout.bits == 6) return work(Packed<6>(layout, blocks));
  work(Packed<8>(layout, blocks));
}

// Refuses a layout with which the code above would read or write out of bounds.
void Check(const Layout& layout, int64_t inputs) {
  auto fits = [&](const Field& field, const Field& small) {
    auto ends_in_header = [&](const Field& one, int size) {
      return one.offset >= 0 && one.offset + one.entries * size <= 4 * layout.header_words;
    };
    return field.entries > 0 && layout.groups % field.entries == 0 &&
           (small.entries ? small.entries : field.entries) == layout.groups &&
           ends_in_header(field, field.type == kFloat32 ? 4 : 2) && ends_in_header(small, 1);
  };
  const int bits = layout.bits, block = layout.block;
  Require((bits == 4 || (!layout.has_table && (bits == 5 || bits == 6 || bits == 8))) &&
              0 < block && block <= kLongestBlock && block % 32 == 0 && inputs % block == 0 &&
              layout.groups > 0 && block / kUnit % layout.groups == 0 &&
              layout.block_words == layout.header_words + block * bits / 32 &&
              fits(layout.scale, layout.subscale) &&
              (!layout.minimum.entries || fits(layout.minimum, layout.subminimum)),
          "the layout of a weight in panels does not fit");
}

}  // namespace panels
}  // namespace
