// One tensor of a loadable, bound to arrays in the model's own shape, and the checks that such an array must pass.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "pack/pack.h"
#include "runtime/guard.h"

namespace dla::runtime {

// An array of any rank in the caller's memory. Strides are bytes.
struct StridedArray {
  void* data;
  pack::Element element;
  std::size_t rank;
  const std::int64_t* shape;
  const std::int64_t* strides;
  bool writable;
};

// Why an array cannot take a result, as the rest of a sentence that starts with its name, or null if it can.
// Every path asks here, on the host and on the GPU.
const char* refusal_as_result(bool writable, std::size_t rank, const std::int64_t* shape, const std::int64_t* strides,
                              std::int64_t item_bytes);

// The arrays that equal `tensor.transpose(axes).reshape(shape)`, for a tensor of four dimensions.
class ArrayForm {
 public:
  // Throws std::invalid_argument unless both have the same number of values.
  ArrayForm(std::vector<std::int64_t> shape, const std::array<std::int64_t, 4>& tensor, const std::array<int, 4>& axes);

  const std::vector<std::int64_t>& shape() const { return shape_; }

  // The tensor's strides within an array, which may lack a batch of 1. Nothing if the array has another shape, or if
  // only a copy of it could be reshaped.
  std::optional<std::array<std::int64_t, 4>> strides_in(std::size_t rank, const std::int64_t* shape,
                                                        const std::int64_t* strides) const;

 private:
  std::vector<std::int64_t> shape_;
  std::array<std::int64_t, 4> tensor_;
  std::array<int, 4> axes_;
};

// A tensor's packer, and the forms of array that it converts.
struct BoundTensor {
  // `frame_shape` is (N, H, W, channels), for a tensor that also takes uint8 frames.
  BoundTensor(std::size_t its_tensor, const pack::Packer& its_packer, std::vector<std::int64_t> shape,
              const std::array<int, 4>& axes, const std::optional<std::array<std::int64_t, 4>>& frame_shape,
              pack::Element its_result, std::shared_ptr<Guard> its_guard);

  // The view to pack from, if the array can be packed as it is.
  std::optional<pack::View> input_view(const StridedArray& array) const;
  // The view to unpack into, if the array can take the result as it is.
  std::optional<pack::View> result_view(const StridedArray& array) const;

  std::size_t tensor;  // An index into Module::tensors().
  pack::Packer packer;
  ArrayForm values;
  std::optional<ArrayForm> frames;
  pack::Element result;          // The type of an output's arrays.
  std::shared_ptr<Guard> guard;  // Null if its values are not checked.
};

}  // namespace dla::runtime
