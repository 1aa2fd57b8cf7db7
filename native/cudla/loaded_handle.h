// A cuDLA device handle with its loadable and buffers. Its two kinds hold what differs between the run modes: where the
// buffers live, and how a task is started and waited for.
#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <vector>

#include "cudla/abi.h"
#include "cudla/fault.h"
#include "cudla/library.h"
#include "cudla/module.h"

namespace dla::cudla {

using Clock = std::chrono::steady_clock;  // Python's perf_counter reads the same one.
using Time = Clock::time_point;
using Handle = std::uintptr_t;  // A CUDA context, stream, event or address that Python owns.

struct Buffer {
  std::uint8_t* host;
  Handle device;  // 0 in standalone mode. Equal to `host` for memory that both sides see.
  std::size_t size;
};

// The buffers of every slot. They outlive the device for as long as a thread is packing, or an array views them.
struct Memory {
  std::vector<std::vector<Buffer>> slots;  // One buffer for each of Module::tensors().
  std::shared_ptr<void> owner;
};

struct Request {
  bool transfers = true;   // Whether the CPU wrote the inputs and will read the outputs.
  bool droppable = false;  // Whether a newer droppable task may take its place.
  bool downloads = false;  // Without transfers: whether the CPU will read the outputs all the same.
};

// The interface of both run modes. One thread at a time may be in is_done() or wait(), and one more in the other calls.
// Any Fault ends the context.
class LoadedHandle {
 public:
  virtual ~LoadedHandle() = default;

  // Whether a failure is certain to show even if a later task on this handle has succeeded.
  virtual bool may_queue() const = 0;

  virtual void launch(std::size_t slot, const Request& request) = 0;
  // Whether the slot's task is done.
  virtual bool poll(std::size_t slot) = 0;
  // The watcher's own poll, for spinning.
  virtual bool is_done(std::size_t slot) = 0;
  // Sleeps until the slot's task is done, or until `deadline` if wait_keeps_deadline().
  virtual bool wait(std::size_t slot, Time deadline) = 0;
  virtual bool wait_keeps_deadline() const = 0;
  // Call once for each task, when it is done. Throws if it may have failed, and otherwise lets the CPU read its
  // outputs.
  virtual void finish(std::size_t slot, const Request& request) = 0;
  // cudlaGetLastError.
  virtual abi::Status last_error() const { return module().last_error(); }
  // Holds the slot's next task back until the work now in a CUDA stream has run.
  virtual void reuse_after(std::size_t /*slot*/, Handle /*stream*/) {}
  // Holds a CUDA stream's later work back until the slot's last launched task has run.
  virtual void resume_after(std::size_t /*slot*/, Handle /*stream*/) {}

  const Module& module() const { return *module_; }
  const std::shared_ptr<const Memory>& memory() const { return memory_; }

 protected:
  LoadedHandle(std::shared_ptr<const Module> module, std::shared_ptr<const Memory> memory)
      : module_(std::move(module)), memory_(std::move(memory)) {}

  void check_last_task() const {
    if (const abi::Status status = last_error()) throw Fault(Fault::Kind::kTask, "cudlaGetLastError", status);
  }

 private:
  std::shared_ptr<const Module> module_;
  std::shared_ptr<const Memory> memory_;
};

// Handles that all have the same loadable, over the same memory.
using LoadedHandles = std::vector<std::unique_ptr<LoadedHandle>>;

// Opens one handle, or with `overlap` two, if the core has a handle to spare.
LoadedHandles open_standalone(std::shared_ptr<const Module> module, const NvSciTable& api, std::size_t depth,
                              bool cpu_cache, bool overlap);

struct HybridSlot {
  Handle done, alarm, bridge;  // Events. `alarm` must be of the kind that blocks, not spins.
  std::vector<Handle> host, device;
};

struct HybridSetup {
  Handle context;
  Handle task_stream;    // Every task, and the copy of its outputs.
  Handle upload_stream;  // Copies the inputs of a task that is behind others, while those run.
  bool may_queue;        // Only if CUDA reports the DLA's faults.
  std::vector<HybridSlot> slots;
};

LoadedHandles open_hybrid(std::shared_ptr<const Module> module, HybridSetup setup, std::shared_ptr<void> owner);

}  // namespace dla::cudla
