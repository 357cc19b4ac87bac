#include "backend/gpu/kernels/persistent/persistent.h"
#include "base/text.h"

namespace halfweight::gpu::persistent {
namespace {

/// Calls `body(Kernel<T, D>{})`.
template <typename Body>
void with_kernel(const ModelKernel& model, const Body& body) {
  if constexpr (is_built(KernelSet::kHopper)) {
    const auto with_size = [&]<DType T>() {
      model.heads.padded_dim() == 64 ? body(Kernel<T, 64>{}) : body(Kernel<T, 128>{});
    };
    model.dtype == DType::kBFloat16 ? with_size.template operator()<DType::kBFloat16>()
                                    : with_size.template operator()<DType::kFloat16>();
  }
}

}  // namespace

bool ModelKernel::exists(const DeviceInfo& device) const {
  return is_built(KernelSet::kHopper) && device.kernel_set == KernelSet::kHopper && heads.padded_dim() <= 128;
}

std::string ModelKernel::obstacle(Stream stream) const {
  // The parts of a norm wait for each other, so each needs a warp of its own.
  const int needed = ceil_div(norm_parts(), kPrologueWarps);
  if (const int sms = stream.device().multiprocessors; needed > sms) {
    return text("a hidden size of ", hidden_size, " needs ", needed, " multiprocessors, and the GPU has ", sms);
  }
  // A process may get fewer SMs than its GPU reports. CUDA then refuses the launch even without tasks.
  try {
    launch(*std::make_unique<Arguments>(), 0, stream);
  } catch (const OutOfMemory&) {
    throw;
  } catch (const Error& error) {
    return error.what();
  }
  return {};
}

bool ModelKernel::takes(const DeviceInfo& device, const PackedMatrix& matrix) const {
  bool taken = false;
  with_kernel(*this, [&](auto kernel) { taken = kernel.takes(device, matrix); });
  return taken;
}

void ModelKernel::launch(Arguments& args, int mean_tile, Stream stream) const {
  with_kernel(*this, [&](auto kernel) { kernel.launch(args, mean_tile, stream); });
}

}  // namespace halfweight::gpu::persistent
