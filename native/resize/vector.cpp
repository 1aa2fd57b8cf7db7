// Gives each stream the vector filter that suits it, and mixes their words into colours.
#include "resize/antialias.h"
#include "resize/two_taps.h"

namespace dla::resize {
namespace {

template <bool Levels>
Filter* new_filter(const Plan& plan, const Stream& stream) {
  return plan.spec.antialias ? new_antialias<Levels>(stream) : new_two_taps<Levels>(stream);
}

// A Mix in every lane.
struct Mixer {
  Mixer() = default;
  explicit Mixer(const Mix& mix) : bias(splat_words(mix.bias)) {
    for (int i = 0; i < 3; ++i) gains[i] = splat_words(mix.gains[i]);
  }

  template <int Sources>
  [[gnu::always_inline]] Vec levels(const Vec (&words)[2][Sources]) const {
    Vec sums[2] = {bias, bias};
    for (int i = 0; i < Sources; ++i) {
      for (int j = 0; j < 2; ++j) sums[j] = scale_words(words[j][i], gains[i], sums[j]);
    }
    return flip_signs(shift_to_int8<kMixShift>(sums[0], sums[1]));
  }

  Vec gains[3], bias;
};

// The sources' rows of words lie `stride` apart.
template <int Sources, int Channels>
[[gnu::noinline]] void mix_row(const Mixer* __restrict mixers, const Byte* from, Index stride, Index width, Byte* to) {
  for (const Byte* const end = from + 2 * width; from < end; from += 2 * kVecBytes) {
    Vec words[2][Sources];
    for (int i = 0; i < Sources; ++i) {
      for (int j = 0; j < 2; ++j) {
        const Byte* at = from + i * stride;
        words[j][i] =
            Channels == 1 ? load(at + j * kHalfBytes, at + j * kHalfBytes + kVecBytes) : load(at + j * kVecBytes);
      }
    }
    if constexpr (Channels == 1) {
      store(to, mixers[0].levels(words)), to += kVecBytes;
    } else {
      Vec quads[4] = {mixers[0].levels(words), mixers[1].levels(words), mixers[2].levels(words), zeros()};
      riffle<1, 2>(quads);
      for (int i = 0; i < 4; i += 2, to += 2 * kVecBytes) {
        store(to, low_halves(quads[i], quads[i + 1])), store(to + kVecBytes, high_halves(quads[i], quads[i + 1]));
      }
    }
  }
}

class VectorKernel : public Kernel {
 public:
  explicit VectorKernel(const Plan& plan)
      : width_(plan.spec.x.count), stride_(2 * round_up(width_, kVecBytes)), sources_(plan.streams.size()) {
    const auto& mixes = plan.spec.mixes;
    for (Index i = 0; i < sources_; ++i) {
      filters_[i].reset((mixes.empty() ? new_filter<true> : new_filter<false>)(plan, plan.streams[i]));
    }
    for (std::size_t c = 0; c < mixes.size(); ++c) mixers_[c] = Mixer(mixes[c]);
    if (!mixes.empty()) mix_row_ = sources_ == 1 ? mix_row<1, 1> : mixes.size() == 1 ? mix_row<3, 1> : mix_row<3, 3>;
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
      mix_row_(mixers_, band.scratch + row * sources_ * stride_, stride_, width_, band.to + row * band.stride);
    }
  }

 private:
  Index words_bytes() const { return kBandRows * sources_ * stride_; }

  Index width_, stride_, sources_;
  std::unique_ptr<const Filter> filters_[3];
  Mixer mixers_[3];
  void (*mix_row_)(const Mixer*, const Byte*, Index, Index, Byte*) = nullptr;
};

}  // namespace

const Kernel* new_vector_kernel(const Plan& plan) {
  auto kernel = std::make_unique<VectorKernel>(plan);
  return kernel->is_whole() ? kernel.release() : nullptr;
}

}  // namespace dla::resize
