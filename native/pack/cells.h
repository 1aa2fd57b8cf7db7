// Unpacks only those cells of a detector's head whose packed scores are over a threshold.
#pragma once

#include <cstdint>
#include <vector>

#include "pack/pack.h"

namespace dla::pack {

// Consecutive channels of one packed tensor. Channel `start + i` has the value `stored * gains[i] + offsets[i]`.
struct ChannelRun {
  std::size_t buffer;
  Layout layout;
  std::int64_t start;
  std::vector<float> gains, offsets;
};

// One grid. A cell is read if any channel `i` of `runs[gate]` stores more than `thresholds[i]`, or is not finite.
// A threshold is an INT8 code, or an FP16 value's place in rising order, as `rank` in cells.cpp gives it.
struct Level {
  std::vector<ChannelRun> runs;
  std::size_t gate;
  std::vector<int> thresholds;
};

class CellReader {
 public:
  // Throws std::invalid_argument if a run could reach outside its layout, or if the levels' cells differ in length.
  explicit CellReader(std::vector<Level> levels);

  std::int64_t values_per_cell() const { return values_per_cell_; }
  std::int64_t batch() const { return batch_; }
  // The bytes that each buffer must have.
  const std::vector<std::int64_t>& sizes() const { return sizes_; }

  // The cells to read in one image of the batch, counted through the levels, row by row.
  std::vector<std::int64_t> scan(const std::uint8_t* const* buffers, std::int64_t image) const;
  // Writes their values, run after run. Gives the buffer that held NaN or an infinity, or else -1.
  int gather(const std::uint8_t* const* buffers, std::int64_t image, const std::vector<std::int64_t>& cells,
             float* values) const;

 private:
  std::vector<Level> levels_;
  std::vector<std::vector<std::uint8_t>> limits_;  // For each level, 32 bytes of thresholds for each plane of its gate.
  std::vector<std::int64_t> sizes_;
  std::int64_t values_per_cell_ = 0, batch_ = 0;
};

}  // namespace dla::pack
