// A device with torch's real CUDA or MPS dispatch key, whose memory and kernels are the CPU's.
#include <ATen/EmptyTensor.h>
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/detail/MPSHooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/view_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>
#include <ATen/Context.h>
#include <ATen/ops/flip.h>
#include <atomic>
#include <map>
#include <random>
#include <set>
using namespace at;
static DeviceType T; static DispatchKey K; static long waits = 0; static int strict = 0;
static Device dev() { return Device(T, 0); }
static void wait_() { waits++; TORCH_CHECK(!strict, "called a synchronizing CUDA operation"); }
// After a kernel's assertion has failed, CUDA refuses all further work in the process.
static std::atomic<bool> asserted = false;
static void require_usable() { TORCH_CHECK(!asserted, "CUDA error: device-side assert triggered"); }
static bool is_device_assert(const std::string& op, const std::string& message) {
  if (T != kCUDA || message.find("Dimension out of range") != std::string::npos) return false;
  if (op.find("_assert_async") != std::string::npos) return true;
  bool checks_on_device = false;
  for (auto part : {"index", "embedding", "gather", "scatter", "take", "put", "_loss", "binary_cross_entropy"})
    checks_on_device |= op.find(part) != std::string::npos;
  // The CPU's words for a bad value. A bad shape is found on the host, and does no harm.
  for (auto words : {"out of range", "out of bounds", "between 0 and 1", "valid range", "idx < num_embeddings"})
    if (checks_on_device && message.find(words) != std::string::npos) return true;
  return false;
}
static auto& blocks = *new std::map<void*, size_t>; static auto& block_lock = *new std::mutex;
static long in_use = 0, peak = 0; static bool has_room_for_cublas = true;
struct Alloc : c10::Allocator {
  static void release(void* p) { std::lock_guard g(block_lock); in_use -= blocks[p]; blocks.erase(p); free(p); }
  DataPtr allocate(size_t n) override {
    require_usable();
    void* p = n ? malloc(n) : nullptr;
    std::lock_guard g(block_lock); blocks[p] = n; in_use += n; peak = std::max(peak, in_use);
    return {p, p, &release, dev()};
  }
  void copy_data(void* d, const void* s, size_t n) const override { memcpy(d, s, n); }
} alloc;
static std::set<const void*> pins; static std::mutex pin_lock;
struct Pinned : Alloc {
  static void drop(void* p) { std::lock_guard g(pin_lock); pins.erase(p); free(p); }
  DataPtr allocate(size_t n) override { void* p = malloc(n + 1); std::lock_guard g(pin_lock); pins.insert(p); return {p, p, &drop, kCPU}; }
} pinned;
struct Gen : c10::GeneratorImpl {
  mutable Generator cpu = at::detail::createCPUGenerator(1);
  Gen() : GeneratorImpl(dev(), DispatchKeySet(K)) {}
  void set_current_seed(uint64_t s) override { cpu.set_current_seed(s); }
  void set_offset(uint64_t) override {}
  uint64_t get_offset() const override { return 0; }
  uint64_t current_seed() const override { return cpu.current_seed(); }
  uint64_t seed() override { return cpu.seed(); }
  void set_state(const c10::TensorImpl& s) override { cpu.unsafeGetGeneratorImpl()->set_state(s); }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override { return cpu.unsafeGetGeneratorImpl()->get_state(); }
  Gen* clone_impl() const override { auto g = new Gen; g->cpu = cpu.clone(); return g; }
};
static Generator& default_gen() { static auto g = make_generator<Gen>(); return g; }
template <class Base> struct Hooks : Base {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return 1; }
  DeviceIndex getCurrentDevice() const override { return 0; }
  const Generator& getDefaultGenerator(DeviceIndex) const override { return default_gen(); }
  Generator getNewGenerator(DeviceIndex) const override { return make_generator<Gen>(); }
  bool isPinnedPtr(const void* p) const override { std::lock_guard g(pin_lock); return pins.count(p); }
  Allocator* getPinnedMemoryAllocator() const override { return &pinned; }
};
struct Cuda : Hooks<CUDAHooksInterface> { bool hasCUDA() const override { return true; } };
struct Mps : Hooks<MPSHooksInterface> { bool hasMPS() const override { return true; } };
struct Guard : c10::impl::DeviceGuardImplInterface {
  DeviceType type() const override { return T; }
  Device exchangeDevice(Device) const override { return dev(); }
  Device getDevice() const override { return dev(); }
  void setDevice(Device) const override {}
  void uncheckedSetDevice(Device) const noexcept override {}
  Stream getStream(Device) const override { return Stream(Stream::DEFAULT, dev()); }
  Stream getDefaultStream(Device d) const override { return getStream(d); }
  Stream exchangeStream(Stream) const override { return getStream(dev()); }
  DeviceIndex deviceCount() const noexcept override { return 1; }
  void record(void**, const Stream&, const DeviceIndex, const c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeStream(const Stream&) const override {}
  void synchronizeDevice(const DeviceIndex) const override { wait_(); }
};
static ScalarType checked(std::optional<ScalarType> t) {
  auto s = c10::dtype_or_default(t);
  TORCH_CHECK_TYPE(T != kMPS || s != kDouble, "Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't support float64.");
  return s;
}
static Tensor host(const Tensor& t) {
  if (t.is_cpu()) return t;
  auto h = at::from_blob(const_cast<void*>(t.const_data_ptr()), t.sizes(), t.strides(), TensorOptions().dtype(t.dtype()));
  h._set_conj(t.is_conj()); h._set_neg(t.is_neg()); return h;
}
static thread_local int inside = 0;
struct Inside { Inside() { inside++; } ~Inside() { inside--; } };
static Tensor& copy(Tensor& to, const Tensor& from, bool non_blocking) {
  require_usable();
  if (!inside && !non_blocking && to.is_cpu() != from.is_cpu()) wait_();
  if (to.numel()) host(to).copy_(host(from));
  return to;
}
static void grow(const Tensor& t) {
  auto need = at::detail::computeStorageNbytes(t.sizes(), t.strides(), t.itemsize(), t.storage_offset());
  auto s = t.storage().unsafeGetStorageImpl();
  if (!t.numel() || need <= s->nbytes()) return;
  auto p = alloc.allocate(need);
  if (s->nbytes()) memcpy(p.get(), s->data(), s->nbytes());
  s->set_data_ptr_noswap(std::move(p)); s->set_nbytes(need);
}
static const Tensor& resize(const Tensor& t, IntArrayRef size, std::optional<MemoryFormat> f) {
  if (t.sizes() != size) t.unsafeGetTensorImpl()->set_sizes_contiguous(size);
  if (f) t.unsafeGetTensorImpl()->empty_tensor_restride(*f);
  grow(t); return t;
}
static Tensor& set(Tensor& t, Storage s, int64_t offset, IntArrayRef size, IntArrayRef stride) {
  TORCH_CHECK(s.device() == t.device(), "Attempted to set the storage of a tensor on another device");
  auto i = t.unsafeGetTensorImpl(); i->set_storage_keep_dtype(s); i->set_storage_offset(offset);
  if (stride.empty()) i->set_sizes_contiguous(size); else i->set_sizes_and_strides(size, stride);
  grow(t); return t;
}
static void fallback(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  auto& args = op.schema().arguments(); auto& name = op.schema().name();
  require_usable();
  // cuBLAS takes its memory past torch's allocator, so its lack is no torch.OutOfMemoryError.
  TORCH_CHECK(has_room_for_cublas || !name.ends_with("mm"), "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`");
  bool fused = name.starts_with("aten::_fused_");
  for (size_t i = 0; i < args.size(); i++) {
    auto& v = (*stack)[stack->size() - args.size() + i];
    auto check = [&](const Tensor& t, bool scalar_ok) {
      bool written = args[i].alias_info() && args[i].alias_info()->isWrite();
      TORCH_CHECK(!t.defined() || !t.is_cpu() || (scalar_ok && !t.dim() && !written), "Expected all tensors to be on the same device, but found ", dev(), " and cpu (argument ", args[i].name(), " of ", name, ")");
    };
    if (v.isTensor()) check(v.toTensor(), !fused || args[i].name() == "lr");
    else if (v.isTensorList()) for (const Tensor& t : v.toTensorVector()) check(t, false);
    else if (v.isGenerator()) {
      TORCH_CHECK(v.toGenerator().device().type() == T, "Expected a '", T, "' device type for generator but found 'cpu'");
      v = v.toGenerator().get<Gen>()->cpu;
    } else if (v.isNone() && args[i].name() == "generator") v = default_gen().get<Gen>()->cpu;
    if (name.starts_with("aten::index") && args[i].name() == "self" && v.isTensor())
      TORCH_CHECK(!v.toTensor().is_cpu(), "indices should be either on cpu or on the same device as the indexed tensor (cpu)");
  }
  if (name == "aten::_local_scalar_dense" || name == "aten::nonzero" || name == "aten::equal") wait_();
  Inside in;
  // CUDA's index_add, which is the backward pass of index_select, adds in no fixed order.
  static std::mt19937 order;
  if (T == kCUDA && name.starts_with("aten::index_add") && !globalContext().deterministicAlgorithms() && order() % 2) {
    auto* given = &(*stack)[stack->size() - args.size()];  // self, dim, index, source
    given[2] = at::flip(given[2].toTensor(), {0});
    given[3] = at::flip(given[3].toTensor(), {given[1].toInt()});
  }
  try {
    at::native::cpu_fallback(op, stack);
  } catch (const std::exception& error) {
    auto* own = dynamic_cast<const c10::Error*>(&error);
    if (is_device_assert(name, own ? own->msg() : error.what())) asserted = true;
    require_usable();
    throw;
  }
}
extern "C" int sim_asserted() { return asserted; }
extern "C" void sim_reset() { asserted = false; }
extern "C" void sim_room_for_cublas(int has) { has_room_for_cublas = has; }
extern "C" long sim_take_peak() { std::lock_guard g(block_lock); long most = peak; peak = in_use; return most; }
extern "C" void sim_use_generator(void* impl) { default_gen() = Generator(c10::intrusive_ptr<c10::GeneratorImpl>::reclaim_copy((c10::GeneratorImpl*)impl)); }
extern "C" long sim_waits() { return waits; }
extern "C" void sim_strict(int on) { strict = on; }
extern "C" void sim_install(int mps) {
  T = mps ? kMPS : kCUDA; K = mps ? DispatchKey::MPS : DispatchKey::CUDA;
  if (mps) MPSHooksRegistry()->Register("MPSHooks", []() { return std::unique_ptr<MPSHooksInterface>(new Mps); });
  else CUDAHooksRegistry()->Register("CUDAHooks", [](CUDAHooksArgs) { return std::unique_ptr<CUDAHooksInterface>(new Cuda); });
  c10::SetAllocator(T, &alloc); c10::impl::DeviceGuardImplRegistrar(T, new Guard);
  (new torch::Library(torch::Library::IMPL, "_", K, __FILE__, 0))->fallback(torch::CppFunction::makeFromBoxedFunction<&fallback>());
  auto& m = *new torch::Library(torch::Library::IMPL, "aten", K, __FILE__, 0);
  using O = std::optional<ScalarType>; using L = std::optional<Layout>; using D = std::optional<Device>; using B = std::optional<bool>;
  m.impl("empty.memory_format", +[](IntArrayRef s, O t, L, D, B, std::optional<MemoryFormat> f) -> Tensor { return at::detail::empty_generic(s, &alloc, DispatchKeySet(K), checked(t), f); });
  m.impl("empty_strided", +[](IntArrayRef s, IntArrayRef st, O t, L, D, B) -> Tensor { return at::detail::empty_strided_generic(s, st, &alloc, DispatchKeySet(K), checked(t)); });
  m.impl("copy_", copy); m.impl("resize_", resize); m.impl("set_.source_Storage_storage_offset", set);
  m.impl("set_.source_Storage", +[](Tensor& t, Storage s) -> Tensor& { return set(t, s, 0, {int64_t(s.nbytes() / t.itemsize())}, {}); });
  m.impl("_copy_from", +[](const Tensor& from, const Tensor& to, bool b) -> Tensor { return copy(const_cast<Tensor&>(to), from, b); });
  m.impl("_copy_from_and_resize", +[](const Tensor& from, const Tensor& to) -> Tensor { resize(to, from.sizes(), {}); return copy(const_cast<Tensor&>(to), from, false); });
  m.impl("as_strided", native::as_strided_tensorimpl); m.impl("view", native::view); m.impl("unfold", native::unfold);
  m.impl("_reshape_alias", native::_reshape_alias); m.impl("view_as_real", native::view_as_real); m.impl("view_as_complex", native::view_as_complex);
}
