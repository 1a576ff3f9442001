// Exports the kernels as handlers of XLA's foreign function interface (FFI).

#include "attention.h"
#include "delta_prefill.h"
#include "delta_step.h"
#include "matmul.h"

static auto Threaded() { return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>(); }

static auto MatmulBinding() {
  return Threaded()
      .Arg<ffi::BufferR2<ffi::F32>>()
      .Arg<ffi::AnyBuffer>()
      .Arg<ffi::BufferR1<ffi::S32>>()
      .Ret<ffi::BufferR2<ffi::F32>>();
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(multiply, Multiply<Exact>, MatmulBinding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(round_and_multiply, Multiply<Rounded>, MatmulBinding());

XLA_FFI_DEFINE_HANDLER_SYMBOL(attention, Attention,
                              Threaded()
                                  .Arg<ffi::BufferR4<ffi::F32>>()
                                  .Arg<ffi::BufferR4<ffi::U16>>()
                                  .Arg<ffi::BufferR4<ffi::U16>>()
                                  .Arg<ffi::BufferR2<ffi::S32>>()
                                  .Arg<ffi::BufferR1<ffi::S32>>()
                                  .Arg<ffi::BufferR1<ffi::S32>>()
                                  .Attr<int64_t>("first")
                                  .Ret<ffi::BufferR4<ffi::F32>>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    delta_prefill, DeltaPrefill,
    Threaded().RemainingArgs().Ret<ffi::BufferR4<ffi::F32>>().Ret<ffi::BufferR4<ffi::F32>>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(delta_rule, DeltaRule,
                              Threaded()
                                  .RemainingArgs()
                                  .Ret<ffi::BufferR4<ffi::F32>>()
                                  .Ret<ffi::BufferR4<ffi::F32>>()
                                  .Ret<ffi::BufferR4<ffi::F32>>());

#if defined(__AVX512BF16__)
#include "block_matmul.h"

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    multiply_blocks, MultiplyBlocks,
    Threaded().Arg<ffi::BufferR2<ffi::F32>>().Arg<ffi::AnyBuffer>().Ret<ffi::BufferR2<ffi::F32>>());
#endif
