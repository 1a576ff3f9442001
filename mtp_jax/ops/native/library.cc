// Exports the kernels as handlers of XLA's foreign function interface (FFI).

#include "attention.h"
#include "delta_scan.h"
#include "delta_step.h"
#include "fp8_matmul.h"
#include "matmul.h"
#include "panel_matmul.h"
#include "rough_logits.h"
#include "transpose.h"

// All the handlers have this signature, because each signature takes long to compile.
template <void Kernel(Call&)>
static ffi::Error Run(ffi::ThreadPool pool, ffi::RemainingArgs arguments,
                      ffi::RemainingRets results) {
  Call call(pool, arguments, results);
  try {
    Kernel(call);
  } catch (const std::invalid_argument& error) {
    return ffi::Error::InvalidArgument(error.what());
  }
  return ffi::Error::Success();
}

static auto Binding() {
  return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().RemainingArgs().RemainingRets();
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(multiply, Run<Multiply<Exact>>, Binding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(round_and_multiply, Run<Multiply<Rounded>>, Binding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(multiply_fp8, Run<MultiplyFp8<Exact>>, Binding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(round_and_multiply_fp8, Run<MultiplyFp8<Rounded>>, Binding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(multiply_panels, Run<panels::Multiply<2>>, Binding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(round_and_multiply_panels, Run<panels::Multiply<1>>, Binding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(rough_logits, Run<RoughLogits>, Binding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(attention, Run<Attention>, Binding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(delta_scan, Run<DeltaScan<false>>, Binding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(rounded_delta_scan, Run<DeltaScan<true>>, Binding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(delta_rule, Run<DeltaRule>, Binding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(transpose, Run<TransposeFloats>, Binding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(round_and_transpose, Run<RoundAndTranspose>, Binding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(transpose_bits, Run<TransposeBits>, Binding());
