// Standalone mode: NvSci buffers that the CPU packs straight into, and a fence for each task.
#include <algorithm>

#include "cudla/fault.h"
#include "cudla/loaded_handle.h"
#include "cudla/nvsci.h"
#include "cudla/process.h"

namespace dla::cudla {
namespace {

using BufferObjects = std::vector<abi::BufObj>;

// One slot's buffers, fences and task. cuDLA may read any of this until the task is done, so it stays in one place.
// Were the semaphores shared, a failed task that never signals would seem to succeed as soon as the next one did.
struct Slot {
  Slot(const NvSciTable& its_api, abi::SyncModule sync_module, const Module& module, BufferObjects its_objects,
       bool deterministic)
      : api(its_api), objects(std::move(its_objects)), semaphores(api, sync_module, module, deterministic) {
    for (std::size_t tensor = 0; tensor < objects.size(); ++tensor) {
      registrations.push_back(module.import_buffer(tensor, objects[tensor]));
      pointers.push_back(registrations.back().get());
    }
    task = module.task_over(pointers);
    task.wait_events = &wait_events;
    task.signal_events = &signal_events;
  }
  Slot(const Slot&) = delete;
  ~Slot() {
    api.NvSciSyncFenceClear(&start);
    api.NvSciSyncFenceClear(&done);
  }

  const NvSciTable& api;
  BufferObjects objects;
  std::vector<Registration> registrations;
  std::vector<std::uint64_t*> pointers;
  Semaphores semaphores;
  std::uint64_t* done_pointer = semaphores.done_pointer();
  abi::SyncFence start{}, done{};
  abi::Fence pre_fence{&start, abi::kFence}, end_fence{&done, abi::kFence};
  abi::WaitEvents wait_events{&pre_fence, 1};
  abi::SignalEvents signal_events{&done_pointer, &end_fence, 1};
  abi::Task task{};
};

class Standalone final : public LoadedHandle {
 public:
  Standalone(std::shared_ptr<const Module> loaded, std::shared_ptr<const Memory> buffers, const NvSciTable& api,
             const std::vector<BufferObjects>& objects, bool deterministic)
      : LoadedHandle(std::move(loaded), std::move(buffers)),
        api_(api),
        sync_module_(open_sync_module(api)),
        wait_context_(make_wait_context(api, sync_module_.get())),
        poll_context_(make_wait_context(api, sync_module_.get())) {
    for (const BufferObjects& of_slot : objects) {
      slots_.push_back(std::make_unique<Slot>(api_, sync_module_.get(), module(), of_slot, deterministic));
    }
  }

  bool may_queue() const override { return false; }

  void launch(std::size_t index, const Request& request) override {
    Slot& slot = *slots_[index];
    if (request.transfers) flush(index, 0, module().input_count());
    slot.semaphores.prepare(slot.start, slot.done);
    module().submit(slot.task, nullptr);
  }

  bool poll(std::size_t slot) override { return reached(slot, poll_context_.get(), 0); }

  bool is_done(std::size_t slot) override { return reached(slot, wait_context_.get(), 0); }

  bool wait(std::size_t slot, Time deadline) override {
    const auto left = std::chrono::ceil<std::chrono::microseconds>(deadline - Clock::now());
    return reached(slot, wait_context_.get(), std::max<std::int64_t>(left.count(), 0));
  }

  bool wait_keeps_deadline() const override { return true; }

  void finish(std::size_t slot, const Request& request) override {
    check_last_task();
    if (request.transfers || module().options().statistics)
      flush(slot, module().input_count(), module().tensors().size());
  }

 private:
  bool reached(std::size_t slot, abi::SyncWaitContext context, std::int64_t timeout_us) const {
    const abi::SciError error = api_.NvSciSyncFenceWait(&slots_[slot]->done, context, timeout_us);
    if (error != abi::kSciTimeout) check(error, "NvSciSyncFenceWait");
    return error == abi::kSciSuccess;
  }

  // Uncached buffers are said not to need this, but code known to work on Orin does it, and then it costs little.
  void flush(std::size_t slot, std::size_t first, std::size_t end) const {
    for (std::size_t tensor = first; tensor < end; ++tensor) {
      DLA_CALL(api_, NvSciBufObjFlushCpuCacheRange, slots_[slot]->objects[tensor], 0, module().tensors()[tensor].size);
    }
  }

  const NvSciTable api_;
  SciHandle<abi::OpaqueSyncModule> sync_module_;
  SciHandle<abi::OpaqueSyncWaitContext> wait_context_, poll_context_;  // A context serves one thread at a time.
  std::vector<std::unique_ptr<Slot>> slots_;
};

}  // namespace

LoadedHandles open_standalone(std::shared_ptr<const Module> module, const NvSciTable& api, std::size_t depth,
                              bool cpu_cache, bool overlap) {
  const auto pool = share_in_process(new BufferPool(api));
  Memory memory{std::vector<std::vector<Buffer>>(depth), pool};
  std::vector<BufferObjects> objects(depth);
  for (std::size_t slot = 0; slot < depth; ++slot) {
    for (const abi::TensorDescriptor& tensor : module->tensors()) {
      const BufferPool::Allocation allocation = pool->allocate(tensor.size, cpu_cache);
      objects[slot].push_back(allocation.object);
      memory.slots[slot].push_back({allocation.host, 0, tensor.size});
    }
  }
  const auto shared = std::make_shared<const Memory>(std::move(memory));
  LoadedHandles handles;
  bool deterministic = false;
  const auto open = [&](std::shared_ptr<const Module> loaded) {
    handles.push_back(std::make_unique<Standalone>(std::move(loaded), shared, api, objects, deterministic));
  };
  try {
    open(module);
  } catch (const Fault& fault) {
    // Sync points may be refused, as when the process has a CUDA context. A handle that gave an error is not used
    // again.
    const bool by_cudla = fault.subject == "cudlaImportExternalSemaphore";
    if (!(by_cudla || fault.subject == "NvSciSyncObjAlloc") || !api.NvSciSyncFenceUpdateFence) throw;
    deterministic = true;
    open(by_cudla ? module->twin() : module);
  }
  try {
    if (overlap) open(module->twin());
  } catch (const Fault& fault) {
    if (fault.kind != Fault::Kind::kNoHandle) throw;  // By our own count, so cuDLA has refused nothing.
  }
  return handles;
}

}  // namespace dla::cudla
