// What XLA's foreign function interface (FFI) gives a kernel: its arrays, and a pool of threads.

#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <stdexcept>
#include <thread>

#include "simd.h"
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

namespace {

// Fails the call unless `condition` holds. The work of a parallel loop must not use this.
void Require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

bool IsIndex(int64_t index, int64_t size) { return 0 <= index && index < size; }

template <typename T>
struct Array {
  T* data;
  ffi::AnyBuffer::Dimensions shape;
  int64_t size;

  T& operator[](int64_t index) const { return data[index]; }
};

constexpr size_t kAnyRank = -1;

// One call of a kernel, which takes its arguments and its results in order.
class Call {
 public:
  Call(ffi::ThreadPool pool, ffi::RemainingArgs arguments, ffi::RemainingRets results)
      : pool_(pool), arguments_(arguments), results_(results) {}

  Array<float> Floats(size_t rank) { return View<float>(Argument(), ffi::F32, rank); }
  Array<uint8_t> Bytes(size_t rank) { return View<uint8_t>(Argument(), ffi::U8, rank); }
  Array<uint32_t> Words(size_t rank) { return View<uint32_t>(Argument(), ffi::U32, rank); }
  Array<int32_t> Integers(size_t rank) { return View<int32_t>(Argument(), ffi::S32, rank); }
  int64_t Integer() { return Integers(0)[0]; }

  // The array may have any dtype. Its shape is its own, but its size is in bytes.
  Array<uint8_t> AsBytes() {
    const ffi::AnyBuffer buffer = Argument();
    return {static_cast<uint8_t*>(buffer.untyped_data()), buffer.dimensions(),
            int64_t(buffer.size_bytes())};
  }

  // The array may hold bfloat16, or its bits as uint16.
  Array<uint16_t> Bfloat16s(size_t rank) {
    const ffi::AnyBuffer buffer = Argument();
    return View<uint16_t>(buffer, buffer.element_type() == ffi::U16 ? ffi::U16 : ffi::BF16, rank);
  }

  Array<float> Result(size_t rank) { return View<float>(NextResult(), ffi::F32, rank); }
  Array<uint16_t> BitsResult(size_t rank) { return View<uint16_t>(NextResult(), ffi::U16, rank); }

  int64_t Threads() const { return pool_.num_threads(); }

  // Calls `work(item)` for each item. `size` is the number of values that all the work reads, which
  // decides how many threads are worthwhile.
  //
  // Each thread works through a range of its own, so that its reads form long streams, and then
  // helps with the others. The caller works too, and waits only for items that were claimed, so a
  // pool whose threads are all busy cannot deadlock it.
  void InParallel(int64_t items, int64_t size, const std::function<void(int64_t)>& work) {
    constexpr int64_t kWorthAThread = 1 << 17;
    const int64_t threads =
        std::max<int64_t>(std::min({Threads(), items, size / kWorthAThread}), 1);
    struct alignas(64) Count {
      std::atomic<int64_t> value{0};
    };
    // The claimed items of each range, and then all that are done.
    const std::shared_ptr<Count[]> counts(new Count[threads + 1]);
    // A thread that starts after this has returned claims nothing, so it never touches `work`.
    auto claim = [=, &work](int64_t own) {
      // Every thread must treat subnormal numbers alike: as zero, which XLA does too.
      const unsigned modes = _mm_getcsr();
      _mm_setcsr(modes | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON);
      int64_t done = 0;
      for (int64_t i = 0; i < threads; ++i) {
        const int64_t range = (own + i) % threads;
        const int64_t first = range * items / threads, end = (range + 1) * items / threads;
        for (int64_t item; (item = first + counts[range].value++) < end; ++done) work(item);
      }
      _mm_setcsr(modes);
      counts[threads].value += done;
    };
    for (int64_t i = 1; i < threads; ++i) pool_.Schedule([claim, i] { claim(i); });
    claim(0);
    while (counts[threads].value < items) std::this_thread::yield();
  }

 private:
  ffi::AnyBuffer NextResult() {
    auto buffer = results_.get<ffi::AnyBuffer>(results_taken_++);
    Require(buffer.has_value(), "a kernel has too few results");
    return *buffer.value();
  }

  ffi::AnyBuffer Argument() {
    auto buffer = arguments_.get<ffi::AnyBuffer>(arguments_taken_++);
    Require(buffer.has_value(), "a kernel has too few arguments");
    return buffer.value();
  }

  template <typename T>
  static Array<T> View(ffi::AnyBuffer buffer, ffi::DataType type, size_t rank) {
    const auto shape = buffer.dimensions();
    Require(buffer.element_type() == type && (rank == kAnyRank || shape.size() == rank),
            "an array of a kernel has the wrong dtype or the wrong number of axes");
    return {static_cast<T*>(buffer.untyped_data()), shape, int64_t(buffer.element_count())};
  }

  ffi::ThreadPool pool_;
  ffi::RemainingArgs arguments_;
  ffi::RemainingRets results_;
  size_t arguments_taken_ = 0, results_taken_ = 0;
};

}  // namespace
