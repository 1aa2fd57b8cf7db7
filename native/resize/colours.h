// Mixes the words of several sources into levels, 32 pixels at a time.
#pragma once

#include "resize/filter.h"

namespace dla::resize {

// The sum of some sources' terms, for two vectors of pixels.
struct Terms {
  [[gnu::always_inline]] Terms plus(const Vec (&words)[2], Vec gain) const {
    return {scale_words(words[0], gain, first), scale_words(words[1], gain, second)};
  }
  [[gnu::always_inline]] Vec levels() const { return shift_to_uint8<kMixShift>(first, second); }

  Vec first, second;
};

// The levels of 32 pixels, colour by colour.
struct Planar {
  Vec first, green, last;
};

// As four bytes for each pixel.
[[gnu::always_inline]] inline void store_pixels(const Planar& levels, Byte* to) {
  Vec quads[4] = {levels.first, levels.green, levels.last, zeros()};
  riffle<1, 2>(quads);
  for (int i = 0; i < 4; i += 2, to += kVecBytes) {
    store(to, low_halves(quads[i], quads[i + 1])), store(to + 2 * kVecBytes, high_halves(quads[i], quads[i + 1]));
  }
}

// From YUV to three colours.
class Colours {
 public:
  explicit Colours(const Mix* mixes)
      : bias_(splat_words(mixes->bias)),
        luma_(splat_words(mixes[0].gains[0])),
        first_(splat_words(mixes[0].gains[1])),
        green_{splat_words(mixes[1].gains[1]), splat_words(mixes[1].gains[2])},
        last_(splat_words(mixes[2].gains[2])) {}

  // Each colour's Terms::levels().
  [[gnu::always_inline]] Planar operator()(const Vec (&words)[3][2]) const {
    const Terms luma = Terms{bias_, bias_}.plus(words[0], luma_);
    return {luma.plus(words[1], first_).levels(), luma.plus(words[1], green_[0]).plus(words[2], green_[1]).levels(),
            luma.plus(words[2], last_).levels()};
  }

 private:
  Vec bias_, luma_, first_, green_[2], last_;
};

}  // namespace dla::resize
