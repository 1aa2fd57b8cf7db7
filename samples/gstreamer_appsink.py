"""Runs a detector on the frames of a GStreamer pipeline, in the pixel format and the memory that they come in.

python samples/gstreamer_appsink.py LOADABLE 'v4l2src ! videoconvert'
python samples/gstreamer_appsink.py LOADABLE 'nvarguscamerasrc ! nvvidconv'      # Untested: it needs a Jetson.

Needs: apt install python3-gst-1.0 gir1.2-gst-plugins-base-1.0 gstreamer1.0-plugins-base
"""

import sys
from collections.abc import Iterator

import gi

import dla_toolkit

gi.require_versions({"Gst": "1.0", "GstVideo": "1.0"})
from gi.repository import GLib, Gst, GstVideo  # noqa: E402

SINK = "capsfilter caps=video/x-raw,format=NV12 ! appsink name=frames sync=false max-buffers=1"
MATRICES = {GstVideo.VideoColorMatrix.BT601: "bt601", GstVideo.VideoColorMatrix.BT709: "bt709"}


def samples(source: str) -> Iterator[Gst.Sample]:
    """Every frame of a file, or the newest of a live source, until the stream ends."""
    Gst.init(None)
    pipeline = Gst.parse_launch_full(f"{source} ! {SINK}", None, Gst.ParseFlags.FATAL_ERRORS)
    sink, bus = pipeline.get_by_name("frames"), pipeline.get_bus()
    try:
        sink.props.drop = pipeline.set_state(Gst.State.PAUSED) == Gst.StateChangeReturn.NO_PREROLL
        pipeline.set_state(Gst.State.PLAYING)
        while True:
            sample = sink.emit("try-pull-sample", Gst.SECOND // 5)  # A wait with no end would be deaf to Ctrl-C.
            if failure := bus.pop_filtered(Gst.MessageType.ERROR):
                error, detail = failure.parse_error()
                sys.exit(f"error: {error.message}\n{detail}")
            if sample:
                yield sample
            elif sink.props.eos:
                return
    finally:
        pipeline.set_state(Gst.State.NULL)


def as_frame(sample: Gst.Sample, data: memoryview) -> dla_toolkit.Frame:
    """A view of `data`, the sample's mapped buffer."""
    info = GstVideo.VideoInfo.new_from_caps(sample.get_caps())
    # Rows and planes are padded. A buffer that is padded otherwise than its caps imply says so itself.
    layout = GstVideo.buffer_get_video_meta(sample.get_buffer()) or info
    if info.colorimetry.matrix not in MATRICES:
        sys.exit(f"error: The colours are {info.colorimetry.to_string()}. Convert them to bt601 or bt709.")
    return dla_toolkit.Frame(
        data,
        "nv12",
        size=(info.width, info.height),
        strides=layout.stride[:2],
        offsets=layout.offset[:2],
        matrix=MATRICES[info.colorimetry.matrix],
        full_range=info.colorimetry.range.value_nick == "0-255",
    )


def main(loadable: str, source: str) -> None:
    with dla_toolkit.Predictor(loadable) as predict:
        for number, sample in enumerate(samples(source)):
            buffer = sample.get_buffer()
            with buffer.map(Gst.MapFlags.READ) as mapped:
                found = predict(as_frame(sample, mapped.data))
            for box, confidence, class_id in zip(found.xyxy, found.confidence, found.class_id, strict=True):
                print(f"frame {number}: {found.names[class_id]} {confidence:.2f} at", *box.round().astype(int))


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    try:
        main(*sys.argv[1:])
    except (dla_toolkit.DlaError, GLib.Error) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:  # The way to end a live source.
        sys.exit(130)
