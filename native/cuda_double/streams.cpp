// Streams, events, graphs and kernels.
#include <algorithm>
#include <thread>

#include "cuda_double/double.h"

namespace dla::cuda_double {
namespace {

constexpr unsigned kEventDisableTiming = 2;
constexpr std::uintptr_t kLastDefaultStreamHandle = 2;

void serve(const std::shared_ptr<Stream>& stream) {
  Lock lock(state().mutex);
  for (;;) {
    stream->wake.wait(lock, [&] { return stream->destroyed || !stream->queue.empty(); });
    if (stream->queue.empty()) return;
    const Work work = std::move(stream->queue.front());
    stream->queue.pop_front();
    lock.unlock();
    work();
    lock.lock();
    if (++stream->finished == stream->queued) state().progress.notify_all();
  }
}

std::shared_ptr<Stream> start_stream() {
  auto stream = std::make_shared<Stream>();
  auto& running = state().running;
  running.erase(std::remove_if(running.begin(), running.end(), [](auto& old) { return old.expired(); }), running.end());
  running.push_back(stream);
  std::thread(serve, stream).detach();
  return stream;
}

std::shared_ptr<Stream> find_stream(void* handle) {
  if (reinterpret_cast<std::uintptr_t>(handle) <= kLastDefaultStreamHandle) {
    if (!state().default_stream) state().default_stream = start_stream();
    return state().default_stream;
  }
  const auto found = state().streams.find(handle);
  return found == state().streams.end() ? nullptr : found->second;
}

// For calls that a graph cannot record here.
Status check_not_capturing(void* handle) {
  const auto stream = find_stream(handle);
  if (!stream) return kInvalidHandle;
  stream->capture_spoiled = stream->capture != nullptr;
  return stream->capture ? kCaptureUnsupported : kSuccess;
}

Event* find_event(void* handle) { return state().events.count(handle) ? static_cast<Event*>(handle) : nullptr; }

// Waits for the work queued so far. It polls too, since a busy stream may never run dry and say so.
void drain(const std::shared_ptr<Stream>& stream, Lock& lock) {
  const std::uint64_t target = stream->queued;
  while (stream->finished < target) state().progress.wait_for(lock, std::chrono::milliseconds(1));
}

// In the driver, a free that is waiting holds a lock that destroying needs.
Lock lock_to_destroy() {
  Lock lock(state().mutex);
  state().progress.wait(lock, [] { return state().frees_waiting == 0; });
  return lock;
}

// Gives the handle back after a fault too, so that leaks stay countable.
template <class Handles>
Status destroy(const char* call, Handles& handles, void* handle) {
  const Status status = admit(call, kAnyThread);
  return handles.erase(handle) ? status : kInvalidHandle;
}

Status keep_graph(std::unique_ptr<Recording> recording, void** handle) {
  *handle = recording.get();
  state().graphs[*handle] = std::move(recording);
  return kSuccess;
}

}  // namespace

Status enqueue(void* handle, Work work) {
  const auto stream = find_stream(handle);
  if (!stream) return kInvalidHandle;
  if (stream->capture) {
    stream->capture->push_back(std::move(work));
    return kSuccess;
  }
  stream->queue.push_back(std::move(work));
  ++stream->queued;
  stream->wake.notify_one();
  return kSuccess;
}

void wait_for_stream(void* handle, Lock& lock) { drain(find_stream(handle), lock); }

void wait_for_all_streams(Lock& lock) {
  for (const auto& running : std::vector(state().running)) {
    if (const auto stream = running.lock()) drain(stream, lock);
  }
}

CUDA_EXPORT Status cuStreamCreate(void** handle, unsigned) {
  CUDA_ENTER(kContext);
  const auto stream = start_stream();
  *handle = stream.get();
  state().streams[*handle] = stream;
  return kSuccess;
}

CUDA_EXPORT Status cuStreamDestroy_v2(void* handle) {
  const Lock lock = lock_to_destroy();
  if (const auto found = state().streams.find(handle); found != state().streams.end()) {
    found->second->destroyed = true;
    found->second->wake.notify_one();
  }
  return destroy(__func__, state().streams, handle);
}

CUDA_EXPORT Status cuStreamQuery(void* handle) {
  CUDA_ENTER(kContext);
  if (const Status status = check_not_capturing(handle)) return status;
  const auto stream = find_stream(handle);
  return stream->finished == stream->queued ? kSuccess : kNotReady;
}

CUDA_EXPORT Status cuStreamSynchronize(void* handle) {
  CUDA_ENTER(kContext);
  if (const Status status = check_not_capturing(handle)) return status;
  wait_for_stream(handle, lock);
  return state().permanent;
}

CUDA_EXPORT Status cuStreamWriteValue32_v2(void* stream, DevicePointer address, unsigned value, unsigned) {
  CUDA_ENTER(kContext);
  return enqueue(stream, [=] { __atomic_store_n(reinterpret_cast<unsigned*>(address), value, __ATOMIC_RELEASE); });
}

CUDA_EXPORT Status cuStreamWaitValue32_v2(void* stream, DevicePointer address, unsigned value, unsigned how) {
  CUDA_ENTER(kContext);
  if (how != cuda::kWaitValueGeq) return kInvalidValue;
  return enqueue(stream, [=] {
    while (static_cast<int>(__atomic_load_n(reinterpret_cast<unsigned*>(address), __ATOMIC_ACQUIRE) - value) < 0) {
      std::this_thread::sleep_for(std::chrono::microseconds(20));
    }
  });
}

CUDA_EXPORT Status cuLaunchHostFunc(void* stream, void (*function)(void*), void* argument) {
  CUDA_ENTER(kContext);
  return enqueue(stream, [=] { function(argument); });
}

CUDA_EXPORT Status cuEventCreate(void** handle, unsigned flags) {
  CUDA_ENTER(kContext);
  auto event = std::make_unique<Event>(Event{!(flags & kEventDisableTiming), nullptr});
  *handle = event.get();
  state().events[*handle] = std::move(event);
  return kSuccess;
}

CUDA_EXPORT Status cuEventDestroy_v2(void* handle) {
  const Lock lock = lock_to_destroy();
  return destroy(__func__, state().events, handle);
}

CUDA_EXPORT Status cuEventRecord(void* handle, void* stream) {
  CUDA_ENTER(kContext);
  Event* event = find_event(handle);
  if (const Status status = event ? check_not_capturing(stream) : kInvalidHandle) return status;
  event->mark = std::make_shared<Mark>();
  return enqueue(stream, [mark = event->mark] {
    const Lock inner(state().mutex);
    *mark = {true, std::chrono::steady_clock::now()};
    state().progress.notify_all();
  });
}

CUDA_EXPORT Status cuStreamWaitEvent(void* stream, void* handle, unsigned) {
  CUDA_ENTER(kContext);
  const Event* event = find_event(handle);
  if (const Status status = event ? check_not_capturing(stream) : kInvalidHandle) return status;
  if (!event->mark) return kSuccess;
  return enqueue(stream, [mark = event->mark] {
    Lock inner(state().mutex);
    state().progress.wait(inner, [&] { return mark->reached; });
  });
}

CUDA_EXPORT Status cuEventQuery(void* handle) {
  CUDA_ENTER(kAnyThread);
  const Event* event = find_event(handle);
  if (!event) return kInvalidHandle;
  return !event->mark || event->mark->reached ? kSuccess : kNotReady;
}

CUDA_EXPORT Status cuEventSynchronize(void* handle) {
  CUDA_ENTER(kAnyThread);
  const Event* event = find_event(handle);
  if (!event) return kInvalidHandle;
  state().progress.wait(lock, [mark = event->mark] { return !mark || mark->reached; });
  return state().permanent;
}

CUDA_EXPORT Status cuEventElapsedTime(float* milliseconds, void* start_handle, void* end_handle) {
  CUDA_ENTER(kAnyThread);
  const Event* start = find_event(start_handle);
  const Event* end = find_event(end_handle);
  for (const Event* event : {start, end}) {
    if (!event || !event->timed || !event->mark) return kInvalidHandle;
    if (!event->mark->reached) return kNotReady;
  }
  *milliseconds = std::chrono::duration<float, std::milli>(end->mark->time - start->mark->time).count();
  return kSuccess;
}

CUDA_EXPORT Status cuEventElapsedTime_v2(float* milliseconds, void* start, void* end) {
  return cuEventElapsedTime(milliseconds, start, end);
}

CUDA_EXPORT Status cuThreadExchangeStreamCaptureMode(int* mode) {
  thread_local int current = 0;
  std::swap(*mode, current);
  return kSuccess;
}

CUDA_EXPORT Status cuStreamIsCapturing(void* handle, int* capture_status) {
  CUDA_ENTER(kContext);
  const auto stream = find_stream(handle);
  if (!stream) return kInvalidHandle;
  *capture_status = stream->capture != nullptr;
  return kSuccess;
}

CUDA_EXPORT Status cuStreamBeginCapture_v2(void* handle, int) {
  CUDA_ENTER(kContext);
  const auto stream = find_stream(handle);
  if (!stream) return kInvalidHandle;
  if (stream->capture) return kIllegalState;
  stream->capture = std::make_unique<Recording>();
  stream->capture_spoiled = false;
  return kSuccess;
}

CUDA_EXPORT Status cuStreamEndCapture(void* handle, void** graph) {
  CUDA_ENTER(kContext);
  const auto stream = find_stream(handle);
  if (!stream || !stream->capture) return kIllegalState;
  auto recording = std::move(stream->capture);
  return stream->capture_spoiled ? kCaptureInvalidated : keep_graph(std::move(recording), graph);
}

CUDA_EXPORT Status cuGraphInstantiateWithFlags(void** executable, void* graph, unsigned long long) {
  CUDA_ENTER(kContext);
  if (!state().graphs.count(graph)) return kInvalidValue;
  return keep_graph(std::make_unique<Recording>(*state().graphs[graph]), executable);
}

CUDA_EXPORT Status cuGraphLaunch(void* executable, void* stream) {
  CUDA_ENTER(kContext);
  if (!state().graphs.count(executable)) return kInvalidValue;
  return enqueue(stream, [recording = *state().graphs[executable]] {
    for (const Work& work : recording) work();
  });
}

CUDA_EXPORT Status cuGraphDestroy(void* graph) {
  const Lock lock = lock_to_destroy();
  return destroy(__func__, state().graphs, graph);
}

CUDA_EXPORT Status cuGraphExecDestroy(void* executable) { return cuGraphDestroy(executable); }

// A module's image is the path of its source compiled for the host, with tests/cuda/host_kernels.h.
CUDA_EXPORT Status cuModuleLoadData(void** module, const char* image) {
  CUDA_ENTER(kContext);
  *module = dlopen(image, RTLD_NOW | RTLD_LOCAL);
  return *module ? kSuccess : kInvalidImage;
}

CUDA_EXPORT Status cuModuleGetFunction(void** function, void* module, const char* name) {
  CUDA_ENTER(kContext);
  *function = dlsym(module, (std::string("launch_") + name).c_str());
  return *function ? kSuccess : kNotFound;
}

// A function is an Entry of tests/cuda/host_kernels.h. Grids have one dimension.
CUDA_EXPORT Status cuLaunchKernel(void* function, unsigned blocks, unsigned, unsigned, unsigned threads, unsigned,
                                  unsigned, unsigned, void* stream, void** parameters, void**) {
  CUDA_ENTER(kContext);
  struct Entry {
    void (*launch)(unsigned, unsigned, void**);
    unsigned parameter_bytes[8];
  };
  const Entry entry = *static_cast<const Entry*>(function);
  std::vector<std::vector<char>> copies;
  for (const unsigned bytes : entry.parameter_bytes) {
    if (bytes == 0) break;
    const auto* value = static_cast<const char*>(*parameters++);
    copies.emplace_back(value, value + bytes);
  }
  return enqueue(stream, [=] {
    std::vector<void*> values;
    for (const auto& copy : copies) values.push_back(const_cast<char*>(copy.data()));
    entry.launch(blocks, threads, values.data());
  });
}

}  // namespace dla::cuda_double
