// The row-wise operators' part of the C ABI.
#include "api/abi.hpp"
#include "cuda/rowwise/call.hpp"

namespace anyattn {
namespace {

rowwise::Problem read_call(const anyattn_rowwise* call, bool has_data) {
  return rowwise::validate(read_struct("call", call), has_data);
}

}  // namespace
}  // namespace anyattn

using namespace anyattn;

anyattn_status anyattn_rowwise_run(const anyattn_rowwise* call, const anyattn_context* context) {
  return guarded([&] { cuda::run_rows(read_call(call, true), {read_struct("context", context), false}); });
}

anyattn_status anyattn_rowwise_workspace(const anyattn_rowwise* call, size_t* bytes) {
  return guarded([&] { required("bytes", bytes) = cuda::run_rows(read_call(call, false), {{}, true}); });
}

anyattn_status anyattn_rowwise_compile(const anyattn_rowwise* call, int32_t architecture, const char** report) {
  return guarded([&] {
    last_text() = cuda::compile_rows(read_call(call, false), architecture);
    required("report", report) = last_text().c_str();
  });
}
