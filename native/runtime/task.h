// A whole task, from arrays to arrays: take a slot, pack, launch, wait, check and unpack.
//
// Nothing here knows Python. A Runner owns its ring and closes it; a Task may outlive its Runner, and then fails as
// closed. Threads may share a Runner, and a Task belongs to one thread at a time.
#pragma once

#include <array>
#include <memory>
#include <variant>
#include <vector>

#include "cudla/ring.h"
#include "resize/resize.h"
#include "runtime/bound_tensor.h"

namespace dla::runtime {

using BoundTensors = std::vector<BoundTensor>;
using Views = std::vector<pack::View>;
using Input = std::variant<pack::View, const resize::Batch*>;
using Inputs = std::vector<Input>;
using Times = std::array<cudla::Time, 7>;  // The fields of dla_toolkit.runtime.future.TaskTimes.

// A module's inputs and outputs in the model's order, and how many of each cuDLA reports.
struct ModuleIo {
  // Throws std::invalid_argument if a packer could reach outside the buffer that cuDLA asked for, whatever a manifest
  // says.
  ModuleIo(const cudla::Module& module, BoundTensors its_inputs, BoundTensors its_outputs);

  BoundTensors inputs, outputs;
  std::size_t input_count, output_count;
};

// A hold on one slot, with the tensors that it packs through and the times that the host took.
class Task {
 public:
  Task(std::shared_ptr<cudla::Ring> ring, std::shared_ptr<const ModuleIo> its_io, cudla::WhenFull when_full,
       cudla::Interrupt interrupt);

  // If `checked`, this and finish() throw BadValues for what the tensors' guards refuse.
  void pack(const Inputs& inputs, bool checked);
  // For a task whose inputs were packed and checked elsewhere. `masked` says that they held -inf.
  void check_outputs(bool masked) { checked_ = true, masked_ = masked; }
  // Waits, checks, unpacks, and frees the slot whatever happens.
  void finish(const Views& views, cudla::Interrupt interrupt);

  // In cuDLA's order.
  std::vector<cudla::Handle> device_inputs() const { return device_addresses(0, io->input_count); }
  std::vector<cudla::Handle> device_outputs() const { return device_addresses(io->input_count, io->output_count); }
  Times times() const;

  cudla::Ticket ticket;
  const std::shared_ptr<const ModuleIo> io;

 private:
  std::vector<cudla::Handle> device_addresses(std::size_t first, std::size_t count) const;

  cudla::Time pack_start_, pack_end_, unpack_start_, unpack_end_;
  bool checked_ = false, masked_ = false;
};

// Runs the tasks of one module on its ring. Every wait calls `interrupt` now and then, which may throw.
class Runner {
 public:
  Runner(ModuleIo io, cudla::LoadedHandles handles, bool spin, cudla::Interrupt interrupt);
  Runner(const Runner&) = delete;
  ~Runner();

  // The whole task, on this thread. Without `transfers` it runs on whatever the slot's buffers hold.
  Times run(const Inputs& inputs, const Views& outputs, bool transfers, bool block = true) const;
  // Packs and launches. `attended` promises that this thread goes on to wait for the task.
  std::unique_ptr<Task> start(const Inputs& inputs, bool block, bool newest, bool attended, bool checked) const;
  std::unique_ptr<Task> acquire(bool block) const;

  const ModuleIo& io() const { return *io_; }
  cudla::Ring& ring() const { return *ring_; }

 private:
  const std::shared_ptr<const ModuleIo> io_;
  const std::shared_ptr<cudla::Ring> ring_;
  const cudla::Interrupt interrupt_;
};

}  // namespace dla::runtime
