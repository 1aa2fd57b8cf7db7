// Hybrid mode: CUDA memory and streams, which Python made and still owns.
#include <sys/prctl.h>

#include <algorithm>
#include <atomic>
#include <optional>
#include <thread>
#include <utility>

#include "cudla/cuda_abi.h"
#include "cudla/fault.h"
#include "cudla/loaded_handle.h"

namespace dla::cudla {
namespace {

// Sleeping on an event takes an interrupt and wakes two more threads. For a task this short, naps cost less.
constexpr auto kShortTask = std::chrono::microseconds(200);
constexpr auto kShortestNap = std::chrono::microseconds(12);

#define DLA_CUDA_CALL(function, ...) check_cuda(cuda::driver().function(__VA_ARGS__), #function)

void check_cuda(cuda::Status status, const char* call) {
  if (status != cuda::kSuccess) throw Fault(Fault::Kind::kCuda, call, static_cast<std::uint32_t>(status));
}

cuda::Stream stream_of(Handle handle) { return reinterpret_cast<cuda::Stream>(handle); }
cuda::Event event_of(Handle handle) { return reinterpret_cast<cuda::Event>(handle); }

bool has_happened(Handle event) {
  const cuda::Status status = cuda::driver().cuEventQuery(event_of(event));
  if (status != cuda::kNotReady) check_cuda(status, "cuEventQuery");
  return status == cuda::kSuccess;
}

// Sleeps without the 50 us that Linux adds to a thread's sleeps by default.
void nap_until(Time time) {
  const int slack = prctl(PR_GET_TIMERSLACK);
  prctl(PR_SET_TIMERSLACK, 1);
  std::this_thread::sleep_until(time);
  prctl(PR_SET_TIMERSLACK, slack);
}

bool is_staged(const Buffer& buffer) { return reinterpret_cast<Handle>(buffer.host) != buffer.device; }

// Our context, with calls that leave alone any graph that another thread is capturing.
class Scope {
 public:
  explicit Scope(Handle context) : context_(reinterpret_cast<cuda::Context>(context)) { swap_capture_mode(); }
  ~Scope() { swap_capture_mode(); }

 private:
  void swap_capture_mode() { cuda::driver().cuThreadExchangeStreamCaptureMode(&capture_mode_); }

  cuda::ContextScope context_;
  int capture_mode_ = cuda::kCaptureModeRelaxed;
};

struct Slot : HybridSlot {
  explicit Slot(HybridSlot handles) : HybridSlot(std::move(handles)) {}

  std::vector<Registration> registrations;
  std::vector<std::uint64_t*> pointers;
  abi::Task task{};
  std::optional<Fault> fault;
  Time launched;
  bool rings_alarm = false;  // Whether its task ends with `alarm`, in place of `done`.
  bool is_bridged = false;   // Whether its next task has yet to wait for `bridge`.
};

class Hybrid final : public LoadedHandle {
 public:
  Hybrid(std::shared_ptr<const Module> loaded, std::shared_ptr<const Memory> buffers, HybridSetup setup)
      : LoadedHandle(std::move(loaded), std::move(buffers)),
        context_(setup.context),
        task_stream_(stream_of(setup.task_stream)),
        upload_stream_(stream_of(setup.upload_stream)),
        may_queue_(setup.may_queue) {
    for (HybridSlot& handles : setup.slots) {
      Slot& slot = slots_.emplace_back(std::move(handles));
      for (std::size_t tensor = 0; tensor < slot.device.size(); ++tensor) {
        slot.registrations.push_back(module().register_cuda_memory(tensor, slot.device[tensor]));
        slot.pointers.push_back(slot.registrations.back().get());
      }
      slot.task = module().task_over(slot.pointers);
    }
  }

  bool may_queue() const override { return may_queue_; }

  // cuDLA sees only our own stream: whether it takes the NULL stream, which PyTorch uses, is not documented.
  void launch(std::size_t index, const Request& request) override {
    const Scope scope(context_);
    Slot& slot = slots_[index];
    if (request.transfers) upload(index);
    cross_bridge(slot, task_stream_);
    try {
      module().submit(slot.task, task_stream_);
    } catch (const Fault&) {
      has_happened(slot.done);  // Throws if the reason is a CUDA error, which is permanent.
      throw;
    }
    ++unfinished_;
    slot.rings_alarm = !wait_keeps_deadline();
    try {
      download(index, module().input_count() + (request.transfers || request.downloads ? 0 : module().output_count()));
      DLA_CUDA_CALL(cuEventRecord, event_of(done_event(index)), task_stream_);
    } catch (const Fault& fault) {
      slot.fault = fault;  // The task is on its way all the same, so whoever waits for it is told.
    }
    slot.launched = Clock::now();
  }

  bool poll(std::size_t slot) override {
    const Scope scope(context_);
    return has_happened(done_event(slot));
  }

  bool is_done(std::size_t slot) override {
    last_task_took_ = Clock::duration::zero();  // A watcher that spins needs no alarm.
    return poll(slot);
  }

  bool wait(std::size_t slot, Time deadline) override {
    const Scope scope(context_);
    const bool done = wait_keeps_deadline() ? nap_through(slot) : sleep_through(slot, deadline);
    last_task_took_ = Clock::now() - slots_[slot].launched;
    return done;
  }

  // NVIDIA promises a DLA's fault to the next synchronization, not to a query. This one returns at once.
  void finish(std::size_t slot, const Request& /*request*/) override {
    const Scope scope(context_);
    --unfinished_;
    DLA_CUDA_CALL(cuEventSynchronize, event_of(done_event(slot)));
    check_last_task();
  }

  abi::Status last_error() const override {
    const Scope scope(context_);
    return module().last_error();
  }

  bool wait_keeps_deadline() const override { return last_task_took_.load() < kShortTask; }

  void reuse_after(std::size_t index, Handle stream) override {
    const Scope scope(context_);
    bridge_from(slots_[index], stream_of(stream));
  }

  void resume_after(std::size_t slot, Handle stream) override {
    const Scope scope(context_);
    DLA_CUDA_CALL(cuStreamWaitEvent, stream_of(stream), event_of(done_event(slot)), 0);
  }

 private:
  // Polls for a short task's end, and gives up once it proves long. The first nap ends early, so the guess can shrink.
  bool nap_through(std::size_t slot) const {
    const Time launched = slots_[slot].launched;
    for (Time next = launched + last_task_took_.load() * 3 / 4;; next = Clock::now() + kShortestNap) {
      if (has_happened(done_event(slot))) return true;
      if (Clock::now() - launched >= kShortTask) return false;
      nap_until(next);
    }
  }

  // A task that was expected to be short has no alarm, and one recorded now would ring only after later tasks.
  bool sleep_through(std::size_t index, Time deadline) const {
    const Slot& slot = slots_[index];
    while (!has_happened(done_event(index))) {
      if (slot.rings_alarm) {
        DLA_CUDA_CALL(cuEventSynchronize, event_of(slot.alarm));
        break;
      }
      const Time now = Clock::now();
      if (now >= deadline) return false;
      nap_until(std::min(deadline, now + (now - slot.launched) / 16));
    }
    return true;
  }

  // Only the slot's own next task waits for this work. Were the task stream to wait now, so would the other slots'.
  static void bridge_from(Slot& slot, cuda::Stream stream) {
    cross_bridge(slot, stream);
    DLA_CUDA_CALL(cuEventRecord, event_of(slot.bridge), stream);
    slot.is_bridged = true;
  }

  static void cross_bridge(Slot& slot, cuda::Stream stream) {
    if (std::exchange(slot.is_bridged, false)) DLA_CUDA_CALL(cuStreamWaitEvent, stream, event_of(slot.bridge), 0);
  }

  // An event that could not be recorded would pass for one that has happened.
  Handle done_event(std::size_t slot) const {
    if (slots_[slot].fault) throw *slots_[slot].fault;
    return slots_[slot].rings_alarm ? slots_[slot].alarm : slots_[slot].done;
  }

  void upload(std::size_t slot) {
    const std::vector<Buffer>& buffers = memory()->slots[slot];
    if (!is_staged(buffers.front())) return;
    const cuda::Stream stream = unfinished_ ? upload_stream_ : task_stream_;
    cross_bridge(slots_[slot], stream);
    for (std::size_t tensor = 0; tensor < module().input_count(); ++tensor) {
      DLA_CUDA_CALL(cuMemcpyHtoDAsync, buffers[tensor].device, buffers[tensor].host, buffers[tensor].size, stream);
    }
    if (stream != task_stream_) bridge_from(slots_[slot], stream);
  }

  void download(std::size_t slot, std::size_t first_tensor) const {
    for (std::size_t tensor = first_tensor; tensor < module().tensors().size(); ++tensor) {
      const Buffer& buffer = memory()->slots[slot][tensor];
      if (!is_staged(buffer)) continue;
      DLA_CUDA_CALL(cuMemcpyDtoHAsync, buffer.host, buffer.device, buffer.size, task_stream_);
    }
  }

  const Handle context_;
  const cuda::Stream task_stream_, upload_stream_;
  const bool may_queue_;
  std::size_t unfinished_ = 0;
  std::vector<Slot> slots_;
  std::atomic<Clock::duration> last_task_took_{kShortTask};
};

}  // namespace

LoadedHandles open_hybrid(std::shared_ptr<const Module> module, HybridSetup setup, std::shared_ptr<void> owner) {
  try {
    cuda::driver();
  } catch (const cuda::DriverMissing& missing) {
    throw Fault(Fault::Kind::kLibrary, missing.what());
  }
  Memory memory{{}, std::move(owner)};
  for (const HybridSlot& slot : setup.slots) {
    std::vector<Buffer>& buffers = memory.slots.emplace_back();
    for (const abi::TensorDescriptor& tensor : module->tensors()) {
      const std::size_t index = buffers.size();
      buffers.push_back({reinterpret_cast<std::uint8_t*>(slot.host.at(index)), slot.device.at(index), tensor.size});
    }
  }
  LoadedHandles handles;
  handles.push_back(
      std::make_unique<Hybrid>(std::move(module), std::make_shared<Memory>(std::move(memory)), std::move(setup)));
  return handles;
}

}  // namespace dla::cudla
