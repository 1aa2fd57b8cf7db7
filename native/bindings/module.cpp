#include <pybind11/pybind11.h>

#include <stdexcept>

namespace py = pybind11;

void bind_cells(py::module_& module);
void bind_pack(py::module_& module);
void bind_resize(py::module_& module);
void bind_runtime(py::module_& module);

PYBIND11_MODULE(_native, module) {
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      if (thrown) std::rethrow_exception(thrown);
    } catch (const std::invalid_argument& error) {
      py::set_error(py::module_::import("dla_toolkit.errors").attr("InputError"), error.what());
    }
  });
  bind_pack(module);
  bind_resize(module);
  bind_cells(module);
  bind_runtime(module);
}
