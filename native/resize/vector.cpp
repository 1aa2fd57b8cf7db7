// Gives each stream the vector filter that suits it, and mixes their words into colours.
#include "resize/antialias.h"
#include "resize/colours.h"
#include "resize/two_taps.h"
#include "resize/whole_ratio.h"

namespace dla::resize {
namespace {

template <bool Levels>
Filter* new_filter(const Plan& plan, const Stream& stream) {
  if (plan.spec.antialias) return new_antialias<Levels>(stream);
  return (stream.x.is_even() && stream.y.is_even() ? new_two_taps<Levels, true> : new_two_taps<Levels, false>)(stream);
}

// 32 words, dealt out so that narrowing them to levels puts them in order.
[[gnu::always_inline]] inline void load_block(const Byte* from, Vec (&words)[2]) {
  words[0] = load(from, from + kVecBytes), words[1] = load(from + kHalfBytes, from + kHalfBytes + kVecBytes);
}

// The sources' rows of words lie `stride` apart.
template <int Sources>
[[gnu::noinline]] void mix_grey(const Mix* mixes, const Byte* from, Index stride, Index width, Byte* to) {
  const Vec bias = splat_words(mixes->bias);
  Vec gains[Sources];
  for (int i = 0; i < Sources; ++i) gains[i] = splat_words(mixes->gains[i]);
  for (const Byte* const end = to + width; to < end; from += 2 * kVecBytes, to += kVecBytes) {
    Terms sum{bias, bias};
    for (int i = 0; i < Sources; ++i) {
      Vec words[2];
      load_block(from + i * stride, words);
      sum = sum.plus(words, gains[i]);
    }
    store(to, sum.levels());
  }
}

[[gnu::noinline]] void mix_colours(const Mix* mixes, const Byte* from, Index stride, Index width, Byte* to) {
  const Colours colours(mixes);
  for (const Byte* const end = from + 2 * width; from < end; from += 2 * kVecBytes, to += 4 * kVecBytes) {
    Vec words[3][2];
    for (int i = 0; i < 3; ++i) load_block(from + i * stride, words[i]);
    store_pixels(colours(words), to);
  }
}

class VectorKernel : public Kernel {
 public:
  explicit VectorKernel(const Plan& plan)
      : width_(plan.spec.x.count),
        stride_(2 * round_up(width_, kVecBytes)),
        sources_(plan.streams.size()),
        mixes_(plan.spec.mixes.data()) {
    const auto& mixes = plan.spec.mixes;
    for (Index i = 0; i < sources_; ++i) {
      filters_[i].reset((mixes.empty() ? new_filter<true> : new_filter<false>)(plan, plan.streams[i]));
    }
    if (!mixes.empty()) mix_row_ = sources_ == 1 ? mix_grey<1> : mixes.size() == 1 ? mix_grey<3> : mix_colours;
  }

  bool is_whole() const { return std::find(filters_, filters_ + sources_, nullptr) == filters_ + sources_; }

  Index scratch_bytes() const override {
    Index most = 0;
    for (Index i = 0; i < sources_; ++i) most = std::max(most, filters_[i]->scratch_bytes());
    return words_bytes() + most;
  }

  void resize(const Band& band) const override {
    if (!mix_row_) return filters_[0]->resize(band.planes[0], band);
    for (Index i = 0; i < sources_; ++i) {
      filters_[i]->resize(band.planes[i], {band.planes, band.y, band.rows, band.scratch + i * stride_,
                                           sources_ * stride_, band.scratch + words_bytes()});
    }
    for (Index row = 0; row < band.rows; ++row) {
      mix_row_(mixes_, band.scratch + row * sources_ * stride_, stride_, width_, band.to + row * band.stride);
    }
  }

 private:
  Index words_bytes() const { return kBandRows * sources_ * stride_; }

  Index width_, stride_, sources_;
  const Mix* mixes_;
  std::unique_ptr<const Filter> filters_[3];
  void (*mix_row_)(const Mix*, const Byte*, Index, Index, Byte*) = nullptr;
};

}  // namespace

const Kernel* new_vector_kernel(const Plan& plan) {
  if (const Kernel* kernel = new_whole_ratio_kernel(plan)) return kernel;
  auto kernel = std::make_unique<VectorKernel>(plan);
  return kernel->is_whole() ? kernel.release() : nullptr;
}

}  // namespace dla::resize
