// Brings camera frames of any size and pixel format to a model's input, a few rows at a time.
//
// Each source is resized on its own, to words: (level - 128) * 256. YUV is converted after that, when there are fewer
// pixels. The rows then go to a Packer while they are still in the cache. dla_toolkit.data.resizing makes the Spec.
#pragma once

#include <array>
#include <memory>
#include <vector>

#include "pack/job.h"

namespace dla::resize {

using pack::Byte;
using pack::Index;

// How one axis of a frame maps to the input's. Positions in the frame are in units of 2^-32 pixels.
struct Axis {
  Index first, end;     // The frame's pixels that may be read.
  Index centre, step;   // Of the first resized pixel, and from each to the next.
  Index offset, count;  // Where the resized pixels lie in the input.
  Index size;           // The input's. The rest of it is padding.
};

// Channels of one plane that are resized together: one, or else the three or four of a pixel.
struct Source {
  std::vector<Index> channels;
  int x_shift, y_shift;        // 1 where two pixels share a sample.
  std::array<Index, 3> shape;  // The plane's height, width and channels.
  Index pixel_stride, channel_stride;
};

// A level is (bias + the sum over sources of round(word * gain / 2^15)) / 2^kMixShift, floored and saturated.
// Three of them are YUV's: they share the first gain and the bias, and the outer two use only their nearer chroma.
struct Mix {
  std::array<std::int16_t, 3> gains;
  std::int16_t bias;
};
constexpr int kMixShift = 6;

struct Spec {
  Axis x, y;
  bool antialias;
  std::vector<Source> sources;
  std::vector<Mix> mixes;  // For each channel of the result. With none, the only source's channels are the result's.
  std::array<Byte, 4> padding;
};

// The rows of one source in one frame.
struct Plane {
  const Byte* row(Index y) const { return data + y * row_stride; }

  const Byte* data;
  Index row_stride;
};
using Planes = std::array<Plane, 3>;

struct Plan;
class Kernel;

// The tables for frames of one size and format. Immutable, and so safe to share between threads.
class Resizer {
 public:
  // Throws std::invalid_argument if the spec could lead outside its planes or the input.
  explicit Resizer(Spec spec);
  ~Resizer();

  const Spec& spec() const;
  // Whether it makes one image of an N, C, H, W tensor. One channel of grey serves for all.
  bool fills(const std::array<Index, 4>& shape) const;

  // Calls `take(rows)` for all the input's rows in turn.
  template <class Take>
  void run(const Planes& planes, Take take) const;

 private:
  std::unique_ptr<const Plan> plan_;
  std::unique_ptr<const Kernel> vector_;  // Null if the processor or the planes' strides rule it out.
};

struct Frame {
  std::shared_ptr<const Resizer> resizer;
  Planes planes;
};

// An array of N, C, H, W. Strides are bytes.
struct Target {
  Byte* data;
  Index item_bytes;
  std::array<Index, 4> shape, strides;
};

// Frames that make one tensor, each an image of it. They may differ in size and format.
struct Batch {
  // Throws std::invalid_argument unless they make a tensor of this shape, which the two below take for granted.
  void check(const std::array<Index, 4>& shape) const;
  // As Packer::pack_and_tally does for frames of the input's own size.
  pack::Tally pack(const pack::Packer& packer, Byte* buffer, const pack::Limits& limits) const;
  // Writes for each level its entry in `tables`, which has 256 for each channel.
  void look_up(const Byte* tables, const Target& target) const;

  std::vector<Frame> frames;
};

}  // namespace dla::resize
