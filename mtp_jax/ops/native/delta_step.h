// The gated delta rule for decode, in one pass over the recurrent state. See delta_step.py.
//
// A head's state has a line for each value, and no line depends on another. So each line replays
// the log, is stored, and then runs the whole window before the next line is read.

#include "common.h"

namespace {

constexpr int64_t kLongestKey = 256, kWidestWindow = 16;

// A token, or an entry of the log, as one head sees it.
struct Entry {
  float decay;
  const float* key;
  float* updates;
};

struct Token : Entry {
  const float *query, *values;
  float beta, key_dot_query;
  float* out;
};

// A line has `vectors` vectors. If that is a compile-time constant, the line stays in registers.
template <typename Count>
void RunHead(float* state, int64_t lines, Count vectors, const Entry* log, int64_t pending,
             const Token* window, int64_t width) {
  auto* stored = reinterpret_cast<Unaligned*>(state);
  for (int64_t i = 0; i < lines; ++i, stored += vectors) {
    Floats line[kLongestKey / kLanes];
    // Replay and the window both use this, so they give the same bits.
    auto apply = [&](const Entry& entry, float update) {
      for (int j = 0; j < vectors; ++j)
        line[j] = MULTIPLY_ADD(Broadcast(update), Load(entry.key, j), entry.decay * line[j]);
    };
    for (int j = 0; j < vectors; ++j) {
      __builtin_prefetch(stored + j + 2 * kLead / sizeof(Floats));
      line[j] = stored[j];
    }
    for (const Entry* entry = log; entry < log + pending; ++entry) apply(*entry, entry->updates[i]);
    for (int j = 0; j < vectors; ++j) stored[j] = line[j];
    for (const Token* t = window; t < window + width; ++t) {
      const float update = t->beta * (t->values[i] - t->decay * Dot(line, t->key, vectors));
      t->updates[i] = update;
      t->out[i] = t->decay * Dot(line, t->query, vectors) + update * t->key_dot_query;
      if (t + 1 < window + width) apply(*t, update);
    }
  }
}

// The arguments are the state, which is also the first result, and then the fields of `DeltaLog`,
// `DeltaRows` and `DeltaInputs`, with the decay in place of its logarithm.
ffi::Error DeltaRule(ffi::ThreadPool pool, ffi::RemainingArgs arguments,
                     ffi::ResultBufferR4<ffi::F32> state, ffi::ResultBufferR4<ffi::F32> updates,
                     ffi::ResultBufferR4<ffi::F32> out) {
  auto given = [&](int at) { return arguments.get<ffi::AnyBuffer>(at).value(); };
  auto floats = [&](int at) { return given(at).typed_data<float>(); };
  auto integers = [&](int at) { return given(at).typed_data<int32_t>(); };
  float *log_decay = floats(1), *log_key = floats(2), *log_update = floats(3);
  const int32_t *slots = integers(4), *pending = integers(5), *widths = integers(6);
  const float *q = floats(7), *k = floats(8), *v = floats(9);
  const float *decay = floats(10), *beta = floats(11);
  const int64_t rows = out->dimensions()[0], window = out->dimensions()[1];
  const int64_t heads = state->dimensions()[1], lines = state->dimensions()[2];
  const int64_t length = state->dimensions()[3], vectors = length / kLanes;
  const int64_t entries = given(2).dimensions()[1], key_heads = given(2).dimensions()[2];
  if (length % (2 * kLanes) || length > kLongestKey || std::max(window, entries) > kWidestWindow)
    return ffi::Error::InvalidArgument("the shapes of a delta rule do not fit");
  for (int64_t row = 0; row < rows; ++row)
    if (widths[row] && (slots[row] < 0 || slots[row] >= given(2).dimensions()[0] ||
                        pending[row] > entries || widths[row] > window))
      return ffi::Error::InvalidArgument("an index of a delta rule is out of range");

  std::fill_n(updates->typed_data(), updates->element_count(), 0.0f);
  std::fill_n(out->typed_data(), out->element_count(), 0.0f);
  InParallel(pool, rows * heads, out->element_count() * length, [&](int64_t item) {
    const int64_t row = item / heads, head = item % heads, key_head = head / (heads / key_heads);
    if (!widths[row]) return;
    auto of_head = [&](int64_t token) { return token * heads + head; };
    auto of_key = [&](int64_t token) { return (token * key_heads + key_head) * length; };
    Entry log[kWidestWindow];
    Token tokens[kWidestWindow];
    for (int64_t i = 0, e = slots[row] * entries; i < pending[row]; ++i, ++e)
      log[i] = {log_decay[of_head(e)], log_key + of_key(e), log_update + of_head(e) * lines};
    for (int64_t i = 0, t = row * window; i < widths[row]; ++i, ++t) {
      const float *key = k + of_key(t), *query = q + of_key(t);
      const int64_t at = of_head(t) * lines;
      tokens[i] = {{decay[of_head(t)], key, updates->typed_data() + at},
                   query,
                   v + at,
                   beta[of_head(t)],
                   Dot(key, query, vectors),
                   out->typed_data() + at};
    }
    auto run = [&](auto count) {
      float* own = state->typed_data() + of_head(slots[row]) * lines * length;
      RunHead(own, lines, count, log, pending[row], tokens, widths[row]);
    };
    if (length == 128)
      run(std::integral_constant<int, 128 / kLanes>());
    else
      run(vectors);
  });
  return ffi::Error::Success();
}

}  // namespace
