// Gives a CPU build of torch a device of the type "cuda", whose memory is host memory.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>
#include <unistd.h>

#include <map>
#include <mutex>

using namespace c10;
using at::Tensor;
using std::optional;

// The current device. As in CUDA, a new thread starts on the first.

static thread_local DeviceIndex current = 0;
static DeviceIndex device_count() { return atoi(getenv("SIMULATED_GPUS")); }

struct Guard final : impl::DeviceGuardImplInterface {
  DeviceType type() const override { return kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return device_count(); }
  Device getDevice() const override { return {kCUDA, current}; }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) current = device.index();
  }
  void setDevice(Device device) const override {
    TORCH_CHECK(device.index() < device_count(), "CUDA error: invalid device ordinal");
    uncheckedSetDevice(device);
  }
  Device exchangeDevice(Device device) const override {
    Device before = getDevice();
    setDevice(device);
    return before;
  }
  // Autograd sees one stream. streams.py has the others.
  Stream getStream(Device device) const override { return Stream(Stream::DEFAULT, device); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const override { return stream; }
  void record(void**, const Stream&, const DeviceIndex, const EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeStream(const Stream&) const override {}
};
C10_REGISTER_GUARD_IMPL(CUDA, Guard);

// Memory: of the devices if `type` is kCUDA, and pinned if it is kCPU.

static pid_t initialized_in = 0;

template <DeviceType type>
struct Memory final : Allocator {
  static inline std::mutex& mutex = *new std::mutex;  // Never destroyed, as tensors may outlive them at exit.
  static inline auto& sizes = *new std::map<const char*, size_t>;
  static inline int64_t allocated = 0, peak = 0;

  DataPtr allocate(size_t size) override {
    TORCH_CHECK(!initialized_in || initialized_in == getpid(), "Cannot re-initialize CUDA in forked subprocess");
    initialized_in = getpid();
    char* data = static_cast<char*>(alloc_cpu(size));
    if (size) {
      memset(data, 0xFF, size);  // NaN in every dtype, so that a read of uninitialized memory shows
      std::lock_guard lock(mutex);
      sizes[data] = size;
      allocated += size;
      peak = std::max(peak, allocated);
    }
    return {data, data, &release, type == kCUDA ? Device(kCUDA, current) : Device(kCPU)};
  }
  static void release(void* data) {
    std::lock_guard lock(mutex);
    if (auto block = sizes.extract(static_cast<char*>(data))) allocated -= block.mapped();
    free_cpu(data);
  }
  static bool contains(const char* data) {
    std::lock_guard lock(mutex);
    auto next = sizes.upper_bound(data);
    return next != sizes.begin() && data < std::prev(next)->first + std::prev(next)->second;
  }
  void copy_data(void* to, const void* from, size_t size) const override { memcpy(to, from, size); }
};
static Memory<kCUDA> device_memory;
static Memory<kCPU> pinned_memory;
REGISTER_ALLOCATOR(kCUDA, &device_memory)

namespace at {
struct CUDAHooks final : CUDAHooksInterface {
  CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return device_count(); }
  DeviceIndex getCurrentDevice() const override { return current; }
  Generator getNewGenerator(DeviceIndex) const override { return detail::createCPUGenerator(); }
  Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory; }
  bool isPinnedPtr(const void* data) const override { return pinned_memory.contains(static_cast<const char*>(data)); }
};
REGISTER_CUDA_HOOKS(CUDAHooks);
}  // namespace at

// The operators that allocate or make views. kernels.py has all the others.

static Tensor empty(IntArrayRef size, optional<ScalarType> dtype, optional<Layout>, optional<Device> device,
                    optional<bool> pin_memory, optional<MemoryFormat> format) {
  TORCH_CHECK(!pin_memory.value_or(false), "Only dense CPU tensors can be pinned");
  OptionalDeviceGuard guard(device);
  DispatchKeySet keys(DispatchKey::CUDA);
  return at::detail::empty_generic(size, &device_memory, keys, dtype_or_default(dtype), format);
}

static Tensor empty_strided(IntArrayRef size, IntArrayRef stride, optional<ScalarType> dtype, optional<Layout>,
                            optional<Device> device, optional<bool>) {
  OptionalDeviceGuard guard(device);
  DispatchKeySet keys(DispatchKey::CUDA);
  return at::detail::empty_strided_generic(size, stride, &device_memory, keys, dtype_or_default(dtype));
}

static void resize_storage(Storage storage, int64_t size) {
  DeviceGuard guard(storage.device());
  DataPtr fresh = device_memory.allocate(size);
  if (size_t kept = std::min<size_t>(size, storage.nbytes())) memcpy(fresh.get(), storage.data(), kept);
  storage.set_data_ptr_noswap(std::move(fresh));
  storage.set_nbytes(size);
}

static size_t bytes_needed(const Tensor& tensor) {
  return at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(), tensor.storage_offset());
}

static const Tensor& resize(const Tensor& tensor, IntArrayRef size, optional<MemoryFormat>) {
  if (tensor.sizes() != size) {
    tensor.unsafeGetTensorImpl()->set_sizes_contiguous(size);
    if (bytes_needed(tensor) > tensor.storage().nbytes()) resize_storage(tensor.storage(), bytes_needed(tensor));
  }
  return tensor;
}

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("empty.memory_format", &empty);
  library.impl("empty_strided", &empty_strided);
  library.impl("resize_", &resize);
  library.impl("as_strided", &at::native::as_strided_tensorimpl);
  library.impl("view", &at::native::view);
  library.impl("_reshape_alias", &at::native::_reshape_alias);
  library.impl("unfold", &at::native::unfold);
}

// What the Python side calls, as torch.ops.simulated_cuda.

// A CPU tensor in the same memory, which it keeps alive.
static Tensor on_host(const Tensor& tensor) {
  const Storage& original = tensor.storage();
  TORCH_CHECK(bytes_needed(tensor) <= original.nbytes(), "CUDA error: an illegal memory access, to a freed storage");
  DataPtr data(original.mutable_data(), new Storage(original), [](void* held) { delete (Storage*)held; }, kCPU);
  Storage storage(Storage::use_byte_size_t(), original.nbytes(), std::move(data), GetAllocator(kCPU), true);
  auto alias = at::detail::make_tensor<TensorImpl>(std::move(storage), DispatchKeySet(DispatchKey::CPU), tensor.dtype());
  alias.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  return alias;
}

TORCH_LIBRARY(simulated_cuda, library) {
  library.def("on_host", &on_host);
  library.def("resize_storage", &resize_storage);
  library.def("current_device", []() -> int64_t { return current; });
  library.def("set_device", [](int64_t index) { Guard().setDevice(Device(kCUDA, index)); });
  library.def("memory_allocated", [] { return device_memory.allocated; });
  library.def("max_memory_allocated", [] { return device_memory.peak; });
  library.def("reset_peak_memory_stats", [] { device_memory.peak = device_memory.allocated; });
}
