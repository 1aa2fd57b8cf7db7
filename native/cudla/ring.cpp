#include "cudla/ring.h"

#include <algorithm>
#include <utility>

namespace dla::cudla {
namespace {

using namespace std::chrono_literals;

constexpr auto kSlice = 50ms;         // How soon a wait notices Ctrl-C.
constexpr auto kDriverGrace = 500ms;  // The driver's own timeout should strike first, since that ends the task.
constexpr auto kCloseTimeout = 2s;    // For tasks that nobody waits for.
constexpr auto kHolderTimeout = 30s;  // For slots that are held off the DLA, by a slow host part perhaps.

Clock::duration seconds(double count) {
  return std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>(count));
}

bool spin_until_done(LoadedHandle& handle, std::size_t slot, Time until) {
  while (!handle.is_done(slot)) {
    if (Clock::now() >= until) return false;
    std::this_thread::yield();
  }
  return true;
}

}  // namespace

std::shared_ptr<Ring> Ring::open(LoadedHandles handles, bool spin) {
  const auto ring = share_in_process(new Ring(std::move(handles), spin));
  ring->monitor_ = std::thread([ring] { ring->monitor(); });
  return ring;
}

Ring::Ring(LoadedHandles handles, bool spin)
    : spin_(spin),
      task_deadline_(seconds(handles[0]->module().options().timeout_s) + kDriverGrace),
      handles_(std::move(handles)),
      queue_(handles_, [this](std::size_t slot, const Outcome& outcome) { settle(slot, outcome); }),
      holders_(handles_[0]->memory()->slots.size()) {
  for (std::size_t slot = holders_.size(); slot-- > 0;) free_.push_back(slot);
}

Ring::Lock Ring::lock() {
  if (!process_.is_current()) throw Fault(Fault::Kind::kForked);
  return Lock(mutex_);
}

void Ring::check_usable() const {
  if (closing_) throw Fault(Fault::Kind::kClosed);
  if (failure_) throw *failure_;
}

void Ring::check() {
  const Lock held = lock();
  check_usable();
}

std::size_t Ring::dropped() {
  const Lock held = lock();
  return dropped_;
}

std::size_t Ring::handles() {
  const Lock held = lock();
  return handles_.size();
}

// Waiting.

template <typename Condition>
void Ring::await(Lock& lock, std::condition_variable& signal, bool may_watch, Interrupt interrupt,
                 Condition condition) {
  for (Time until = Clock::now() + kSlice; !condition();) {
    if (Clock::now() >= until) {
      check_deadline();
      call_monitor();
      lock.unlock();
      interrupt();
      lock.lock();
      until = Clock::now() + kSlice;
    } else if (may_watch && needs_watcher() && callers_can_watch()) {
      watch_oldest(lock, until);
    } else {
      call_monitor();
      signal.wait_until(lock, until);
    }
  }
  call_monitor();
}

template <typename Action>
void Ring::failing_on_fault(Action action) {
  try {
    if (!failure_) action();
  } catch (const Fault& fault) {
    fail(fault);
  }
}

void Ring::watch_oldest(Lock& lock, Time until) {
  const std::size_t slot = queue_.oldest();
  LoadedHandle& handle = queue_.oldest_handle();
  watched_ = true;
  lock.unlock();
  bool done = false;
  std::optional<Fault> fault;
  try {
    done = spin_ ? spin_until_done(handle, slot, until) : handle.wait(slot, until);
  } catch (const Fault& thrown) {
    fault = thrown;
  }
  const Time seen = Clock::now();
  lock.lock();
  watched_ = false;
  if (fault) fail(*fault);
  if (done) failing_on_fault([&] { queue_.settle_oldest(seen); });
  progress_signal_.notify_all();
}

// Fails the ring if its oldest task is overdue. Callers do this, since the watcher may be in a wait that has no
// deadline.
void Ring::check_deadline() {
  failing_on_fault([&] {
    const bool late = queue_.is_running() && Clock::now() > queue_.oldest_since() + task_deadline_;
    if (late && !queue_.oldest_handle().poll(queue_.oldest())) throw Fault(Fault::Kind::kTimeout);
  });
}

void Ring::monitor() {
  pthread_setname_np(pthread_self(), "dla-monitor");
  Lock lock(mutex_);
  while (!failure_) {
    if (needs_watcher()) {
      watch_oldest(lock, Clock::now() + kSlice);
      check_deadline();
    } else {
      monitor_signal_.wait(lock);
    }
  }
}

void Ring::call_monitor() {
  if (needs_watcher()) monitor_signal_.notify_one();
}

// Slots.

void Ring::settle(std::size_t slot, const Outcome& outcome) {
  Ticket* const ticket = holders_[slot];
  if (!ticket) return give_back(slot);
  ticket->outcome_ = outcome;
  ticket->phase_ = Ticket::Phase::kFinished;
  ticket->signal_.notify_all();
  if (ticket->droppable_ && !outcome.fault) drop_older(/*finished=*/true, ticket);
}

void Ring::fail(Fault fault) {
  if (failure_) return;
  fault.ends_context = true;
  if (fault.kind == Fault::Kind::kCuda || fault.kind == Fault::Kind::kTimeout) fault.cause = queue_.cause_of_failure();
  failure_ = fault;
  queue_.fail_all(fault);
  for (Ticket* acquirer : acquirers_) acquirer->signal_.notify_all();
  monitor_signal_.notify_all();
  progress_signal_.notify_all();
}

void Ring::give_back(std::size_t slot) {
  if (acquirers_.empty()) {
    holders_[slot] = nullptr;
    return free_.push_back(slot);
  }
  last_given_back_ = Clock::now();
  Ticket* const next = holders_[slot] = acquirers_.front();
  acquirers_.erase(acquirers_.begin());
  next->slot_ = slot;
  next->signal_.notify_all();
}

// Drops the droppable tasks that have yet to start or, if `finished`, whose results have yet to be collected.
void Ring::drop_older(bool finished, const Ticket* newer) {
  for (std::size_t slot = 0; slot < holders_.size(); ++slot) {
    Ticket* const ticket = holders_[slot];
    if (!ticket || ticket == newer || !ticket->droppable_ || ticket->outcome_.fault) continue;
    if (finished ? ticket->phase_ != Ticket::Phase::kFinished : !queue_.withdraw(slot)) continue;
    ++dropped_;
    settle(slot, {Fault(Fault::Kind::kDropped), {}, {}});
    ticket->slot_.reset();
    give_back(slot);
  }
}

// Closing.

bool Ring::has_wanted_task() const {
  const auto is_pending = [](const Ticket* ticket) { return ticket && ticket->phase_ == Ticket::Phase::kPending; };
  return std::any_of(holders_.begin(), holders_.end(), is_pending);
}

bool Ring::is_worth_waiting_for() {
  if (!failure_) return queue_.is_running();
  return monitor_.joinable() && failure_->kind != Fault::Kind::kCuda && !queue_.is_quiet();
}

bool Ring::close(bool abort, Interrupt interrupt) {
  if (!process_.is_current()) return true;
  Lock lock(mutex_);
  closing_ = true;
  for (Ticket* acquirer : acquirers_) acquirer->signal_.notify_all();
  if (!abort) await(lock, progress_signal_, false, interrupt, [&] { return !has_wanted_task(); });
  const Time limit = Clock::now() + kCloseTimeout;
  await(lock, progress_signal_, false, interrupt, [&] { return !is_worth_waiting_for() || Clock::now() > limit; });
  fail(Fault(Fault::Kind::kClosed));
  progress_signal_.wait_for(lock, kDriverGrace, [&] { return !watched_ || !monitor_.joinable(); });
  return !monitor_.joinable() || shut_down(lock);
}

bool Ring::shut_down(Lock& lock) {
  std::thread monitor = std::move(monitor_);
  if (watched_ || !queue_.is_quiet()) {
    new std::shared_ptr<Ring>(shared_from_this());  // Never freed, and so neither is anything that we own.
    monitor.detach();
    return false;
  }
  const LoadedHandles handles = std::exchange(handles_, {});
  lock.unlock();
  monitor.join();
  return true;
}

// Tickets.

Ticket::Ticket(std::shared_ptr<Ring> ring, WhenFull when_full, Interrupt interrupt)
    : ring_(std::move(ring)), when_full_(when_full) {
  try {
    Ring::Lock lock = ring_->lock();
    acquire(lock, interrupt);
    memory_ = ring_->handles_[0]->memory();
  } catch (...) {
    release();
    throw;
  }
}

void Ticket::acquire(Ring::Lock& lock, Interrupt interrupt) {
  Ring& ring = *ring_;
  ring.check_usable();
  if (when_full_ == WhenFull::kReplace && ring.free_.empty()) ring.drop_older(/*finished=*/false, this);
  if (when_full_ == WhenFull::kReplace && ring.free_.empty()) ring.drop_older(/*finished=*/true, this);
  if (!ring.free_.empty()) {
    slot_ = ring.free_.back();
    ring.free_.pop_back();
    ring.holders_[*slot_] = this;
    return;
  }
  if (when_full_ == WhenFull::kRefuse) throw Fault(Fault::Kind::kFull);
  ring.acquirers_.push_back(this);
  const Time since = Clock::now();
  ring.await(lock, signal_, false, interrupt, [&] {
    const Time limit = std::max(since, ring.last_given_back_) + ring.task_deadline_ + kHolderTimeout;
    return slot_ || ring.closing_ || ring.failure_ || Clock::now() > limit;
  });
  ring.check_usable();
  if (!slot_) throw Fault(Fault::Kind::kStarved);
}

const std::vector<Buffer>& Ticket::buffers() const {
  if (!slot_ || !memory_) throw Fault(Fault::Kind::kClosed);
  return memory_->slots[*slot_];
}

std::vector<std::string> Ticket::statistics_csv(std::uint32_t clock_mhz) {
  const Ring::Lock lock = ring_->lock();
  ring_->check_usable();
  const Module& module = ring_->handles_[0]->module();
  std::vector<std::string> texts;
  for (std::size_t tensor = module.input_count() + module.output_count(); tensor < buffers().size(); ++tensor) {
    texts.push_back(module.statistics_csv(tensor, buffers()[tensor].host, clock_mhz));
  }
  return texts;
}

void Ticket::enqueue(const Request& request) {
  Ring& ring = *ring_;
  ring.check_usable();
  if (!slot_ || phase_ != Phase::kHeld) throw Fault(Fault::Kind::kClosed);
  if (request.droppable) ring.drop_older(/*finished=*/false, this);
  droppable_ = request.droppable;
  phase_ = Phase::kPending;
  ring.failing_on_fault([&] { ring.queue_.add(*slot_, request); });
  submitted_ = Clock::now();
}

void Ticket::launch(const Request& request, bool attended) {
  Ring& ring = *ring_;
  Ring::Lock lock = ring.lock();
  enqueue(request);
  if (!attended) ring.call_monitor();
}

void Ticket::launch_in(Handle stream, Interrupt interrupt) {
  Ring& ring = *ring_;
  reuse_after(stream);
  Ring::Lock lock = ring.lock();
  enqueue({/*transfers=*/false, /*droppable=*/false});
  const auto has_left = [&] { return !ring.queue_.is_waiting(*slot_); };
  if (when_full_ == WhenFull::kRefuse && ring.queue_.withdraw(*slot_)) {
    phase_ = Phase::kHeld;
    throw Fault(Fault::Kind::kFull);
  }
  ring.await(lock, ring.progress_signal_, false, interrupt, has_left);
  ring.failing_on_fault([&] { ring.handles_[0]->resume_after(*slot_, stream); });
  // Or the caller's stream would go on to use what the slot's previous task left.
  if (phase_ == Phase::kFinished && outcome_.fault) throw *outcome_.fault;
}

void Ticket::wait(Interrupt interrupt) {
  Ring::Lock lock = ring_->lock();
  ring_->await(lock, signal_, true, interrupt, [&] { return phase_ != Phase::kPending; });
  phase_ = Phase::kHeld;
  if (const std::optional<Fault> fault = std::exchange(outcome_.fault, std::nullopt)) throw *fault;
}

void Ticket::reuse_after(Handle stream) {
  const Ring::Lock lock = ring_->lock();
  if (slot_) ring_->failing_on_fault([&] { ring_->handles_[0]->reuse_after(*slot_, stream); });
}

void Ticket::release() noexcept {
  Ring& ring = *ring_;
  if (!ring.process_.is_current()) return;
  const std::shared_ptr<const Memory> memory = std::move(memory_);  // Freeing it may need the GIL, so not under lock.
  const Ring::Lock lock(ring.mutex_);
  ring.acquirers_.erase(std::remove(ring.acquirers_.begin(), ring.acquirers_.end(), this), ring.acquirers_.end());
  if (!slot_) return;
  if (phase_ == Phase::kPending && !ring.queue_.withdraw(*slot_)) {
    ring.holders_[*slot_] = nullptr;
    ring.call_monitor();
  } else {
    ring.give_back(*slot_);
  }
  slot_.reset();
  phase_ = Phase::kHeld;
}

}  // namespace dla::cudla
