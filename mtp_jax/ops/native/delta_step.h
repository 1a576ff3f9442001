// The gated delta rule for decode, in one pass over the recurrent state. See delta_step.py.
//
// A head's state has a line for each value, and no line depends on another. So each line replays
// the log, is stored, and then runs the whole window before the next line is read.

#include "call.h"

namespace {

constexpr int64_t kWidestWindow = 16;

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

void DeltaRule(Call& call) {
  call.Floats(5);  // The state, which the first result overwrites.
  const auto log_decay = call.Floats(4), log_key = call.Floats(5), log_update = call.Floats(5);
  const int64_t layer = call.Integer();
  const auto slots = call.Integers(1), pending = call.Integers(1), widths = call.Integers(1);
  const auto snapshots = call.Integers(1), to_boundary = call.Integers(1);
  const auto q = call.Floats(4), k = call.Floats(4), v = call.Floats(4);
  const auto decay = call.Floats(3), beta = call.Floats(3);
  const auto state = call.Result(5), updates = call.Result(4), out = call.Result(4);
  const int64_t rows = out.shape[0], window = out.shape[1], layers = state.shape[1];
  const int64_t heads = state.shape[2], lines = state.shape[3], length = state.shape[4];
  const int64_t vectors = length / kLanes, entries = log_key.shape[2], key_heads = log_key.shape[3];
  Require(length % kStep == 0 && length <= kLongestKey && log_key.shape[1] == layers &&
              std::max(window, entries) <= kWidestWindow,
          "the shapes of a delta rule do not fit");
  Require(IsIndex(layer, layers), "the layer of a delta rule is out of range");
  for (int64_t row = 0; row < rows; ++row) {
    if (!widths[row]) continue;
    Require(IsIndex(slots[row], std::min(log_key.shape[0], state.shape[0])) &&
                pending[row] <= entries && IsIndex(widths[row], window + 1),
            "an index of a delta rule is out of range");
    Require(!snapshots[row] || (IsIndex(snapshots[row], state.shape[0]) &&
                                IsIndex(to_boundary[row] - 1, widths[row])),
            "the snapshot of a delta rule is out of range");
  }

  std::fill_n(updates.data, updates.size, 0.0f);
  std::fill_n(out.data, out.size, 0.0f);
  call.InParallel(rows * heads, out.size * length, [&](int64_t item) {
    const int64_t row = item / heads, head = item % heads, key_head = head / (heads / key_heads);
    if (!widths[row]) return;
    auto of_head = [&](int64_t token) { return token * heads + head; };
    auto of_key = [&](int64_t token) { return (token * key_heads + key_head) * length; };
    auto stored = [&](int64_t at) { return &state[of_head(at * layers + layer) * lines * length]; };
    Entry log[kWidestWindow];
    Token tokens[kWidestWindow];
    for (int64_t i = 0, e = (slots[row] * layers + layer) * entries; i < pending[row]; ++i, ++e)
      log[i] = {log_decay[of_head(e)], &log_key[of_key(e)], &log_update[of_head(e) * lines]};
    for (int64_t i = 0, t = row * window; i < widths[row]; ++i, ++t) {
      const float *key = &k[of_key(t)], *query = &q[of_key(t)];
      const int64_t at = of_head(t) * lines;
      tokens[i] = {{decay[of_head(t)], key, &updates[at]},
                   query,
                   &v[at],
                   beta[of_head(t)],
                   Dot(key, query, vectors),
                   &out[at]};
    }
    float* own = stored(slots[row]);
    if (length == 128)
      RunHead(own, lines, std::integral_constant<int, 128 / kLanes>(), log, pending[row], tokens,
              widths[row]);
    else
      RunHead(own, lines, vectors, log, pending[row], tokens, widths[row]);

    // A snapshot is a copy of the state, into which the window's first tokens are replayed.
    if (!snapshots[row]) return;
    float* snapshot = stored(snapshots[row]);
    std::memmove(snapshot, own, lines * length * sizeof(float));
    std::copy_n(tokens, to_boundary[row], log);
    RunHead(snapshot, lines, vectors, log, to_boundary[row], nullptr, 0);
  });
}

}  // namespace
