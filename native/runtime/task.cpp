#include "runtime/task.h"

#include <stdexcept>

namespace dla::runtime {
namespace {

using cudla::Clock;
using cudla::WhenFull;

void check_fit(const BoundTensors& tensors, const cudla::Module& module, std::size_t first, std::size_t count) {
  for (const BoundTensor& bound : tensors) {
    if (bound.tensor < first || bound.tensor >= first + count ||
        static_cast<std::uint64_t>(bound.packer.layout().size) > module.tensors()[bound.tensor].size) {
      throw std::invalid_argument("A tensor's layout does not fit its buffer in the loadable. Build it again.");
    }
  }
}

WhenFull when_full(bool block) { return block ? WhenFull::kWait : WhenFull::kRefuse; }

}  // namespace

ModuleIo::ModuleIo(const cudla::Module& module, BoundTensors its_inputs, BoundTensors its_outputs)
    : inputs(std::move(its_inputs)),
      outputs(std::move(its_outputs)),
      input_count(module.input_count()),
      output_count(module.output_count()) {
  check_fit(inputs, module, 0, input_count);
  check_fit(outputs, module, input_count, output_count);
}

Task::Task(std::shared_ptr<cudla::Ring> ring, std::shared_ptr<const ModuleIo> its_io, WhenFull when_full,
           cudla::Interrupt interrupt)
    : ticket(std::move(ring), when_full, interrupt), io(std::move(its_io)) {
  pack_start_ = pack_end_ = Clock::now();
}

void Task::pack(const Inputs& inputs, bool checked) {
  checked_ = checked;
  const auto& buffers = ticket.buffers();
  for (std::size_t index = 0; index < inputs.size(); ++index) {
    const BoundTensor& input = io->inputs[index];
    std::uint8_t* const buffer = buffers[input.tensor].host;
    Guard* const guard = checked ? input.guard.get() : nullptr;
    pack::Tally tally;
    if (const auto* frames = std::get_if<const resize::Batch*>(&inputs[index])) {
      tally = (*frames)->pack(input.packer, buffer, guard ? guard->limits() : pack::Limits{});
    } else if (guard) {
      tally = input.packer.pack_and_tally(std::get<pack::View>(inputs[index]), buffer, guard->limits());
    } else {
      input.packer.pack(std::get<pack::View>(inputs[index]), buffer);
    }
    if (guard) masked_ |= guard->check(tally, false);
  }
  pack_end_ = Clock::now();
}

void Task::finish(const Views& views, cudla::Interrupt interrupt) {
  const std::unique_ptr<cudla::Ticket, void (*)(cudla::Ticket*)> held(&ticket, [](auto* t) { t->release(); });
  ticket.wait(interrupt);
  const auto& buffers = ticket.buffers();
  unpack_start_ = Clock::now();
  for (std::size_t index = 0; index < views.size(); ++index) {
    const BoundTensor& output = io->outputs[index];
    const std::uint8_t* const buffer = buffers[output.tensor].host;
    if (checked_ && output.guard) {
      output.guard->check(output.packer.unpack_and_tally(buffer, views[index]), masked_);
    } else {
      output.packer.unpack(buffer, views[index]);
    }
  }
  unpack_end_ = Clock::now();
}

Times Task::times() const {
  const cudla::Outcome& run = ticket.outcome();
  return {pack_start_, pack_end_, ticket.submitted(), run.started, run.completed, unpack_start_, unpack_end_};
}

std::vector<cudla::Handle> Task::device_addresses(std::size_t first, std::size_t count) const {
  std::vector<cudla::Handle> addresses;
  for (std::size_t tensor = first; tensor < first + count; ++tensor) {
    addresses.push_back(ticket.buffers()[tensor].device);
  }
  return addresses;
}

Runner::Runner(ModuleIo io, cudla::LoadedHandles handles, bool spin, cudla::Interrupt interrupt)
    : io_(std::make_shared<const ModuleIo>(std::move(io))),
      ring_(cudla::Ring::open(std::move(handles), spin)),
      interrupt_(interrupt) {}

Runner::~Runner() {
  ring_->close(/*abort=*/true, [] {});
}

Times Runner::run(const Inputs& inputs, const Views& outputs, bool transfers, bool block) const {
  Task task(ring_, io_, when_full(block), interrupt_);
  task.pack(inputs, /*checked=*/true);
  task.ticket.launch({transfers, /*droppable=*/false}, /*attended=*/true);
  task.finish(outputs, interrupt_);
  return task.times();
}

std::unique_ptr<Task> Runner::start(const Inputs& inputs, bool block, bool newest, bool attended, bool checked) const {
  auto task = std::make_unique<Task>(ring_, io_, newest && block ? WhenFull::kReplace : when_full(block), interrupt_);
  task->pack(inputs, checked);
  task->ticket.launch({/*transfers=*/true, /*droppable=*/newest}, attended);
  return task;
}

std::unique_ptr<Task> Runner::acquire(bool block) const {
  return std::make_unique<Task>(ring_, io_, when_full(block), interrupt_);
}

}  // namespace dla::runtime
