// Converts between Python and native/runtime. dla_toolkit/_native.pyi describes each call.
#include <pybind11/stl.h>

#include <algorithm>
#include <cstring>
#include <iterator>

#include "bindings/arrays.h"
#include "bindings/gil.h"
#include "runtime/task.h"

namespace dla::bindings {
namespace {

using cudla::Fault;
using cudla::Handle;
using runtime::BoundTensor;
using runtime::BoundTensors;
using runtime::Guard;
using runtime::Runner;
using runtime::Task;
using runtime::Times;

// Raises what the module's `error_for` makes of the arguments, which are Py_BuildValue's.
template <typename... Arguments>
void raise_error_for(const char* module_name, const char* format, Arguments... arguments) {
  parking_at_exit([&] {
    PyObject* const module = PyImport_ImportModule(module_name);
    if (!module) return;
    PyObject* const error = PyObject_CallMethod(module, "error_for", format, arguments...);
    Py_DECREF(module);
    if (!error) return;
    PyErr_SetObject(PyExceptionInstance_Class(error), error);
    Py_DECREF(error);
  });
}

void raise_bad_values(const runtime::BadValues& bad) {
  const auto& [rule, tally] = bad;
  raise_error_for("dla_toolkit.runtime.guards", "sidd(lllll)", rule.name.c_str(), int{rule.is_given},
                  double{rule.limits.low}, double{rule.limits.high}, long{tally.nan}, long{tally.minus_infinity},
                  long{tally.infinite}, long{tally.far}, long{tally.clipped});
}

void raise_fault(const Fault& fault) {
  constexpr const char* kKinds[] = {"library",   "cudla",  "nvsci",  "cuda", "task",    "timeout",
                                    "no_handle", "closed", "forked", "full", "starved", "dropped"};
  static_assert(std::size(kKinds) == static_cast<std::size_t>(Fault::Kind::kDropped) + 1);
  raise_error_for("dla_toolkit.runtime.faults", "syIIO", kKinds[static_cast<int>(fault.kind)], fault.what(),
                  fault.status, static_cast<unsigned>(fault.cause), fault.ends_context ? Py_True : Py_False);
}

// Python's hold on a Module, which it gives up explicitly so that no traceback keeps a device handle open.
struct ModuleRef {
  std::shared_ptr<const cudla::Module> get() const {
    if (!module) throw Fault(Fault::Kind::kClosed);
    return module;
  }

  py::list descriptors(std::size_t first, std::size_t end) const {
    py::list found;
    for (std::size_t index = first; index < end; ++index) {
      const abi::TensorDescriptor& tensor = get()->tensors()[index];
      found.append(py::make_tuple(
          py::bytes(tensor.name, strnlen(tensor.name, sizeof tensor.name)).attr("decode")("utf-8", "replace"),
          tensor.size, py::make_tuple(tensor.n, tensor.c, tensor.h, tensor.w), tensor.data_format, tensor.data_type,
          tensor.data_category, tensor.pixel_format, tensor.pixel_mapping,
          py::tuple(py::cast(std::vector(std::begin(tensor.stride), std::end(tensor.stride))))));
    }
    return found;
  }

  std::shared_ptr<const cudla::Module> module;
};

py::tuple as_tuple(const Times& times) {
  py::tuple seconds(times.size());
  for (std::size_t index = 0; index < times.size(); ++index) {
    const double count = std::chrono::duration<double>(times[index].time_since_epoch()).count();
    PyTuple_SET_ITEM(seconds.ptr(), index, py::float_(count).release().ptr());
  }
  return seconds;
}

// A slot's buffers as arrays. Each keeps the memory allocated, so that none can dangle.
py::list host_views(const Task& task, const BoundTensors& tensors) {
  using Keeper = std::shared_ptr<const cudla::Memory>;
  const auto& buffers = task.ticket.buffers();
  const py::capsule keeper(new Keeper(task.ticket.memory()), [](void* kept) { delete static_cast<Keeper*>(kept); });
  py::list views;
  for (const BoundTensor& bound : tensors) {
    views.append(py::array_t<std::uint8_t>(buffers[bound.tensor].size, buffers[bound.tensor].host, keeper));
  }
  return views;
}

Times run_without_gil(const Runner& runner, const runtime::Inputs& inputs, const runtime::Views& outputs,
                      bool transfers, bool block = true) {
  const WithoutGil unlocked;
  return runner.run(inputs, outputs, transfers, block);
}

py::object run(const Runner& runner, const py::tuple& arrays, bool timed) {
  const auto views = input_views(runner.io().inputs, arrays);
  if (!views) return py::none();
  const Results results(runner.io().outputs, py::tuple());
  const Times times = run_without_gil(runner, *views, results.views, /*transfers=*/true);
  return timed ? as_tuple(times) : results.arrays;
}

py::object run_into(const Runner& runner, const py::tuple& arrays, const py::object& out) {
  const auto targets = py::isinstance<py::tuple>(out) ? py::tuple(out) : py::tuple(py::make_tuple(out));
  const auto views = input_views(runner.io().inputs, arrays);
  const auto is_view = [](const runtime::Input& input) { return std::holds_alternative<pack::View>(input); };
  if (!views || !std::all_of(views->begin(), views->end(), is_view)) return py::none();
  if (targets.size() != runner.io().outputs.size()) return py::none();
  const Results results(runner.io().outputs, targets);
  if (!results.uses_every_target || !overlapping_extents(arrays, results.arrays).empty()) return py::none();
  run_without_gil(runner, *views, results.views, /*transfers=*/true);
  return results.arrays;
}

std::unique_ptr<Task> start(const Runner& runner, const py::tuple& arrays, bool block, bool newest, bool attended,
                            bool checked) {
  const auto views = input_views(runner.io().inputs, arrays);
  if (!views) return nullptr;
  const WithoutGil unlocked;
  return runner.start(*views, block, newest, attended, checked);
}

template <typename OpenHandle>
std::unique_ptr<Runner> open_runner(const ModuleRef& loaded, BoundTensors inputs, BoundTensors outputs, bool spin,
                                    OpenHandle open_handle) {
  const auto module = loaded.get();
  runtime::ModuleIo io(*module, std::move(inputs), std::move(outputs));
  const WithoutGil unlocked;
  return std::make_unique<Runner>(std::move(io), open_handle(module), spin, yield_to_signals);
}

using SlotHandles = std::tuple<Handle, Handle, Handle, std::vector<Handle>, std::vector<Handle>>;

std::unique_ptr<Runner> hybrid_runner(const ModuleRef& module, BoundTensors inputs, BoundTensors outputs, bool spin,
                                      Handle cuda_context, std::array<Handle, 2> streams, bool may_queue,
                                      const std::vector<SlotHandles>& slots, py::object owner) {
  cudla::HybridSetup setup{cuda_context, streams[0], streams[1], may_queue, {}};
  for (const auto& [done, alarm, bridge, host, device] : slots)
    setup.slots.push_back({done, alarm, bridge, host, device});
  const std::shared_ptr<void> kept(owner.release().ptr(), [](PyObject* object) {
    parking_at_exit([object] {
      const PyGILState_STATE before = PyGILState_Ensure();
      Py_DECREF(object);
      PyGILState_Release(before);
    });
  });
  return open_runner(module, std::move(inputs), std::move(outputs), spin,
                     [&](auto loaded) { return cudla::open_hybrid(loaded, std::move(setup), kept); });
}

std::unique_ptr<Runner> standalone_runner(const ModuleRef& module, BoundTensors inputs, BoundTensors outputs, bool spin,
                                          const cudla::NvSciTable& api, std::size_t depth, bool cpu_cache,
                                          bool overlap) {
  return open_runner(module, std::move(inputs), std::move(outputs), spin,
                     [&](auto loaded) { return cudla::open_standalone(loaded, api, depth, cpu_cache, overlap); });
}

void bind_libraries(py::module_& scope) {
  py::class_<cudla::CudlaTable>(scope, "Cudla")
      .def(py::init<const std::string&>())
      .def("version",
           [](const cudla::CudlaTable& api) {
             std::uint64_t version = 0;
             DLA_CALL(api, cudlaGetVersion, &version);
             return version;
           })
      .def("core_count", [](const cudla::CudlaTable& api) {
        std::uint64_t count = 0;
        DLA_CALL(api, cudlaDeviceGetCount, &count);
        return count;
      });
  py::class_<cudla::NvSciTable>(scope, "NvSci").def(py::init<const std::string&, const std::string&>());
}

bool check_array(Guard& guard, const py::array& array, bool masked) {
  const auto element = element_of(array.dtype());
  if (!element || *element == pack::Element::kUint8) return false;
  const py::array dense = py::array::ensure(array, py::array::c_style);
  if (!dense) throw std::bad_alloc();
  return guard.check(pack::tally(dense.data(), *element, dense.size(), guard.limits()), masked);
}

void bind_guard(py::module_& scope) {
  py::class_<Guard, std::shared_ptr<Guard>>(scope, "Guard")
      .def(py::init([](std::string name, bool is_given, float low, float high, std::int64_t most_far,
                       bool allows_minus_infinity, bool allows_infinity) {
        return std::make_shared<Guard>(
            runtime::Rule{std::move(name), is_given, {low, high}, most_far, allows_minus_infinity, allows_infinity});
      }))
      .def("check",
           [](Guard& self, const Counts& n, bool masked) { return self.check({n[0], n[1], n[2], n[3], n[4]}, masked); })
      .def("check_array", &check_array)
      .def_property_readonly("clipped", &Guard::clipped);
}

void bind_module(py::module_& scope) {
  py::class_<ModuleRef>(scope, "Module")
      .def(py::init([](const cudla::CudlaTable& api, std::string loadable, std::uint64_t core, bool standalone,
                       double timeout_s, bool statistics) {
        const WithoutGil unlocked;
        return ModuleRef{cudla::share_in_process(
            new cudla::Module(api, std::move(loadable), {core, standalone, timeout_s, statistics}))};
      }))
      .def("descriptors",
           [](const ModuleRef& self) {
             const std::size_t inputs = self.get()->input_count(), tensors = inputs + self.get()->output_count();
             return py::make_tuple(self.descriptors(0, inputs), self.descriptors(inputs, tensors),
                                   self.descriptors(tensors, self.get()->tensors().size()));
           })
      .def("close", [](ModuleRef& self) { self.module.reset(); });
  py::class_<BoundTensor>(scope, "BoundTensor")
      .def(py::init([](std::size_t tensor, const pack::Packer& packer, std::vector<std::int64_t> shape,
                       const std::array<int, 4>& axes, const std::optional<std::array<std::int64_t, 4>>& frame_shape,
                       const py::dtype& result_type, std::shared_ptr<Guard> guard) {
        return BoundTensor(tensor, packer, std::move(shape), axes, frame_shape, element_of(result_type).value(),
                           std::move(guard));
      }));
}

void bind_task(py::module_& scope) {
  const py::call_guard<WithoutGil> unlocked;
  py::class_<Task>(scope, "Task")
      .def_property_readonly("times", [](const Task& t) { return as_tuple(t.times()); })
      .def_property_readonly("host_inputs", [](const Task& t) { return host_views(t, t.io->inputs); })
      .def_property_readonly("host_outputs", [](const Task& t) { return host_views(t, t.io->outputs); })
      .def_property_readonly("device_inputs", &Task::device_inputs)
      .def_property_readonly("device_outputs", &Task::device_outputs)
      .def(
          "launch", [](Task& t, bool transfers, bool attended) { t.ticket.launch({transfers, false}, attended); },
          py::arg("transfers"), py::arg("attended"), unlocked)
      .def(
          "launch_after", [](Task& t, Handle stream) { t.ticket.launch_in(stream, yield_to_signals); }, unlocked)
      .def(
          "launch_to_host",
          [](Task& t, Handle stream, bool attended) {
            t.ticket.reuse_after(stream);
            t.ticket.launch({/*transfers=*/false, /*droppable=*/false, /*downloads=*/true}, attended);
          },
          unlocked)
      .def("check_outputs", &Task::check_outputs)
      .def(
          "release_after", [](Task& t, Handle stream) { t.ticket.reuse_after(stream); }, unlocked)
      .def(
          "wait", [](Task& t) { t.ticket.wait(yield_to_signals); }, unlocked)
      .def(
          "finish", [](Task& t) { t.finish({}, yield_to_signals); }, unlocked)
      .def("release", [](Task& t) { t.ticket.release(); })
      .def("statistics_csv",
           [](Task& t, std::uint32_t clock_mhz) {
             py::list texts;
             for (const std::string& text : t.ticket.statistics_csv(clock_mhz)) texts.append(py::bytes(text));
             return texts;
           })
      .def("collect", [](Task& t, const py::tuple& targets) {
        const Results results(t.io->outputs, targets);
        {
          const WithoutGil waiting;
          t.finish(results.views, yield_to_signals);
        }
        return results.arrays;
      });
}

void bind_runner(py::module_& scope) {
  py::class_<Runner>(scope, "Runner")
      .def_static("standalone", &standalone_runner)
      .def_static("hybrid", &hybrid_runner)
      .def("run", &run)
      .def("run_into", &run_into)
      .def("replay", [](const Runner& self,
                        bool block) { return as_tuple(run_without_gil(self, {}, {}, /*transfers=*/false, block)); })
      .def("start", &start)
      .def("acquire", &Runner::acquire, py::arg("block"), py::call_guard<WithoutGil>())
      .def("check_usable", [](const Runner& self) { self.ring().check(); })
      .def_property_readonly("dropped", [](const Runner& self) { return self.ring().dropped(); })
      .def_property_readonly("handles", [](const Runner& self) { return self.ring().handles(); })
      .def(
          "close", [](const Runner& self, bool abort) { return self.ring().close(abort, yield_to_signals); },
          py::call_guard<WithoutGil>());
}

}  // namespace
}  // namespace dla::bindings

void bind_runtime(pybind11::module_& module) {
  using namespace dla::bindings;
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      if (thrown) std::rethrow_exception(thrown);
    } catch (const Fault& fault) {
      raise_fault(fault);
    } catch (const dla::runtime::BadValues& bad) {
      raise_bad_values(bad);
    }
  });
  bind_libraries(module);
  bind_guard(module);
  bind_module(module);
  bind_task(module);
  bind_runner(module);
}
