// What every matmul takes, and the one for bfloat16 weights.

#pragma once

#include "call.h"
#include "packed.h"
#include "tile.h"

namespace {

// Row t of `x` is to be multiplied by the first rows of a layer's matrix `chosen[t]`, or to give
// zeros if it has no such matrix. The weight's leading axes, if any, run over layers of `count`
// matrices each.
struct Matmul {
  // Consecutive tokens that are multiplied by the same matrix.
  struct Run {
    int64_t token, tokens, matrix;
  };

  explicit Matmul(Call& call) : x(call.Floats(3)), out(call.Result(1)) {
    const int64_t layer = call.Integer(), count = call.Integer();
    const auto chosen = call.Integers(1);
    tokens = x.shape[0];
    inputs = x.shape[1] * x.shape[2];  // A token's inputs take up the last two axes.
    outputs = out.size / std::max<int64_t>(tokens, 1);
    Require(count > 0 && inputs % 32 == 0 && chosen.size == tokens && out.size == tokens * outputs,
            "the shapes of a matmul do not fit");
    last_matrix = layer < 0 ? -1 : (layer + 1) * count - 1;
    for (int64_t t = 0; t < tokens; ++t) {
      if (!IsIndex(chosen[t], count)) {
        std::fill_n(&out[t * outputs], outputs, 0.0f);
        continue;
      }
      if (!t || chosen[t] != chosen[t - 1]) runs.push_back({t, 0, layer * count + chosen[t]});
      ++runs.back().tokens;
    }
  }

  // Checks the weight's array, in which `rows` outputs take up `width` elements, and returns the
  // number of elements in each matrix.
  template <typename T>
  int64_t SizeOfEach(const Array<T>& stack, int64_t rows, int64_t width) const {
    const size_t rank = stack.shape.size();
    Require(rank >= 2 && stack.size && stack.shape[rank - 1] == width &&
                outputs <= stack.shape[rank - 2] * rows,
            "the shapes of a matmul do not fit");
    const int64_t each = stack.shape[rank - 2] * width;
    Require(IsIndex(last_matrix, stack.size / each), "the layer of a matmul is out of range");
    return each;
  }

  // Cuts the runs evenly, into ones of at most `most` tokens.
  void LimitRuns(int64_t most) {
    std::vector<Run> shorter;
    for (const Run& run : runs)
      for (int64_t parts = (run.tokens + most - 1) / most, i = 0; i < parts; ++i) {
        const int64_t first = i * run.tokens / parts, end = (i + 1) * run.tokens / parts;
        shorter.push_back({run.token + first, end - first, run.matrix});
      }
    runs = shorter;
  }

  // The number of values that the work is worth, for `InParallel`.
  int64_t Size() const {
    return std::max<int64_t>(runs.size(), tokens / kTokens) * outputs * inputs;
  }

  Array<float> x, out;
  int64_t tokens, inputs, outputs, last_matrix;
  std::vector<Run> runs;
};

#if defined(__AVX512BF16__)
// Multiplies the runs that have many tokens, and leaves the others in `m`.
void MultiplyLongRuns(Call& call, Matmul& m, const uint16_t* stack, int64_t each) {
  using namespace packed;
  std::vector<Matmul::Run> short_runs;
  m.LimitRuns(512);  // Packed, so many tokens stay in the L3 cache.
  for (const Matmul::Run& run : m.runs) {
    if (run.tokens < kFewestTokens) {
      short_runs.push_back(run);
      continue;
    }
    const int64_t strips = (run.tokens + kLanes - 1) / kLanes;
    Floats* x = Scratch(strips * m.inputs / 2);
    call.InParallel(strips, run.tokens * m.inputs, [&](int64_t strip) {
      PackTokens(&m.x[(run.token + strip * kLanes) * m.inputs], run.tokens - strip * kLanes,
                 m.inputs, x + strip * m.inputs / 2);
    });
    const int64_t panels = (m.outputs + kRowsAtOnce - 1) / kRowsAtOnce;
    call.InParallel(panels, run.tokens / kTokens * m.outputs * m.inputs, [&](int64_t panel) {
      const int64_t first = panel * kRowsAtOnce;
      packed::Panel({x, &stack[run.matrix * each + first * m.inputs],
                     &m.out[run.token * m.outputs + first], run.tokens, m.inputs, m.outputs,
                     std::min(kRowsAtOnce, m.outputs - first)});
    });
  }
  m.runs = short_runs;
}
#endif

// Each thread takes so many rows of the weight at a time.
constexpr int64_t kPanel = 96;

template <typename Precision>
void Multiply(Call& call) {
  Matmul m(call);
  const auto stack = call.Bfloat16s(kAnyRank);
  const int64_t each = m.SizeOfEach(stack, 1, m.inputs), stride = Stride<Precision>(m.inputs);
#if defined(__AVX512BF16__)
  if (std::is_same_v<Precision, Rounded>) MultiplyLongRuns(call, m, stack.data, each);
  if (m.runs.empty()) return;
#endif
  Floats* arranged = Scratch(m.tokens * stride);
  call.InParallel(m.tokens, m.x.size, [&](int64_t t) {
    Arrange<Precision>(&m.x[t * m.inputs], m.inputs, arranged + t * stride);
  });

  const int64_t panels = (m.outputs + kPanel - 1) / kPanel;
  call.InParallel(panels * m.runs.size(), m.Size(), [&](int64_t item) {
    const auto [token, tokens, matrix] = m.runs[item / panels];
    const int64_t first = item % panels * kPanel;
    const Product p{arranged + token * stride, &stack[matrix * each + first * m.inputs],
                    &m.out[token * m.outputs + first], tokens, m.inputs, m.outputs,
                    std::min(kPanel, m.outputs - first)};
    const auto next = reinterpret_cast<uintptr_t>(p.weight) + 2 * kPanel * m.inputs;
    Panel<typename Precision::Multiplier>(p, tokens > kTokens ? next : 0);
  });
}

}  // namespace
