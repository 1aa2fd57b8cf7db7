"""PyTorch's modules and programs as the model, and its loaders as data. The reference is PyTorch itself."""

import itertools

import numpy as np
import onnx_ir as ir
import pytest

import dla_toolkit
from dla_toolkit import Context, InputError, build_loadable
from dla_toolkit.data.samples import Samples
from dla_toolkit.loadable.manifest import Interface, Tensor
from tests.integrations.conftest import needs
from tests.remote.conftest import desktop, network, sshd  # noqa: F401
from tests.tiny import Tiny

torch = needs("torch")
nn, DataLoader = torch.nn, torch.utils.data.DataLoader
pytestmark = pytest.mark.slow

IMAGES = torch.randn(7, 3, 8, 8, generator=torch.Generator().manual_seed(0))
X = IMAGES[:1]


class Net(nn.Module):
    """In training mode but for one layer, with statistics unlike any batch's, and a forward that keeps a note."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Dropout(0.5), nn.ReLU().eval())
        self.layers[1].running_mean.fill_(0.5)
        self.layers[1].running_var.fill_(4)
        self.calls = 0

    def forward(self, image):
        self.calls += 1
        return self.layers(image)


def assert_computes(loadable, module, *inputs):
    with Context(loadable) as context, torch.no_grad():
        np.testing.assert_allclose(context.submit(*inputs), module(*inputs), atol=0.01)


def test_a_module_is_built_in_eval_mode_and_left_as_it_was():
    net = Net()
    before = [each.training for each in net.modules()], {k: v.clone() for k, v in net.state_dict().items()}
    loadable = build_loadable(net, example_inputs=(X,))
    assert ([each.training for each in net.modules()], net.calls) == (before[0], 0)
    torch.testing.assert_close(dict(net.state_dict()), before[1], rtol=0, atol=0)
    assert_computes(loadable, net.eval(), IMAGES[1:2])


def test_every_entry_point_takes_a_module_and_a_loader(tmp_path):
    net, loader = Net(), DataLoader([(image, 1) for image in IMAGES], batch_size=3, shuffle=True)
    assert dla_toolkit.check(net, example_inputs=X)
    assert dla_toolkit.estimate(nn.DataParallel(net), example_inputs={"image": X.numpy()}).dla_ms > 0
    folder = dla_toolkit.prepare(net, tmp_path / "ready", example_inputs=[X], precision="int8", calibration_data=loader)
    loadable = build_loadable(folder)
    verified = dla_toolkit.verify_loadable(loadable, net, data=loader)
    assert verified.passed
    assert verified.checks[0].samples == len(IMAGES)
    assert dla_toolkit.explain_layers(loadable, net, loader).layers


def test_a_module_and_a_loader_serve_a_remote_board(desktop):  # noqa: F811
    net = Net()
    loader = DataLoader([{"image": image, "file": "a.jpg", "extra": {"id": 1}} for image in IMAGES], 2, shuffle=True)
    loadable = build_loadable(net, example_inputs=X, precision="int8", calibration_data=loader, remote="desktop")
    verified = dla_toolkit.verify_loadable(loadable, net, data=loader, remote="desktop")
    assert verified.passed
    assert verified.checks[0].samples == len(IMAGES)


def test_programs_take_their_open_sizes_from_the_examples():
    net, side = Net().eval(), torch.export.Dim.AUTO
    program = torch.export.export(net, (X,), dynamic_shapes=({2: side, 3: side},))
    text, wide = str(program), torch.randn(1, 3, 8, 12)
    assert_computes(build_loadable(program, example_inputs=(wide,)), net, wide)
    assert str(program) == text
    assert_computes(build_loadable(torch.onnx.export(net, (X,), dynamo=True, verbose=False)), net, X)


def test_one_tensor_given_twice_makes_two_inputs():
    class Difference(nn.Module):
        def forward(self, a, b):
            return a - b

    assert_computes(build_loadable(Difference(), example_inputs=(X, X)), Difference(), X, IMAGES[1:2])


class AlwaysDrops(nn.Module):
    def forward(self, x):
        return nn.functional.dropout(x, 0.5)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: torch.export.export(nn.BatchNorm2d(3), (X,)), "statistics of each batch"),
        (lambda: torch.export.export(nn.BatchNorm2d(3), (X,)).module(), "statistics of each batch"),
        (lambda: torch.onnx.export(nn.BatchNorm2d(3), (X,), dynamo=True, verbose=False), "statistics of each batch"),
        (lambda: torch.export.export(nn.Dropout(), (X,)), "random numbers"),
        (AlwaysDrops, "random numbers"),
    ],
)
def test_baked_training_behaviour_is_refused(make, message):
    with pytest.raises(InputError, match=message):
        dla_toolkit.check(make(), example_inputs=(X,))


def test_state_is_refused_if_the_result_depends_on_it():
    class Totals(nn.Module):
        def __init__(self, is_read):
            super().__init__()
            self.is_read = is_read
            self.register_buffer("total", torch.zeros_like(X))

        def forward(self, x):
            self.total.add_(x)
            return (self.total if self.is_read else x).relu()

    assert dla_toolkit.check(Totals(is_read=False), example_inputs=X)
    with pytest.raises(InputError, match="buffer 'total', which each call changes"):
        dla_toolkit.check(Totals(is_read=True), example_inputs=X)


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_what_only_looks_like_training_is_taken():
    layers = (
        nn.utils.weight_norm(nn.Conv2d(3, 4, 1)),
        nn.InstanceNorm2d(4),
        nn.BatchNorm2d(4, track_running_stats=False),
    )
    net = nn.Sequential(*layers, nn.Dropout(0.3))
    assert_computes(build_loadable(net, example_inputs=X, allow_host=True), net.eval(), X)


def test_wrong_examples_are_named():
    net = Tiny()
    for model, examples, message in [
        (Net(), None, "Give example_inputs="),
        (Net(), (1, 3, 8, 8), "must hold tensors"),
        (Net(), (X, X), "cannot export the module"),
        (ir.to_proto(net.model(net.Relu(net.input(1, 3, 8, 8)))), (X,), "is for a PyTorch model"),
    ]:
        with pytest.raises(InputError, match=message):
            dla_toolkit.check(model, example_inputs=examples)


def interface(*names, batch=2):
    return Interface(inputs=tuple(Tensor(name=n, shape=(batch, 3, 8, 8), dtype="float32") for n in names), outputs=())


def read(source, *names):
    batches = list(Samples(source, interface(*names)))
    return [np.concatenate([feeds[name] for feeds in batches])[: len(IMAGES)] for name in names]


ITEMS = {
    "tensors": lambda image: image,
    "pairs": lambda image: (image, 3),
    "label first": lambda image: ("cat", image),
    "with a target picture": lambda image: (image, -image, 0),
    "by name": lambda image: {"target": -image, "x": image},
    "by shape": lambda image: {"label": 3, "pixel_values": image, "file": "a.jpg"},
    "a dict and a label": lambda image: ({"image": image}, 3),
}


@pytest.mark.parametrize("batch_size", [None, 1, 3, 16])
@pytest.mark.parametrize("kind", ITEMS)
def test_a_loader_gives_its_pictures(kind, batch_size):
    loader = DataLoader([ITEMS[kind](image) for image in IMAGES], batch_size=batch_size)
    np.testing.assert_array_equal(read(loader, "x"), [IMAGES])


def test_other_forms_of_pytorch_data():
    labels = torch.arange(len(IMAGES))
    dataset = torch.utils.data.TensorDataset(IMAGES, labels)
    boxes = [(image, {"boxes": torch.zeros(index, 4)}) for index, image in enumerate(IMAGES)]
    for source in (
        dataset,
        itertools.islice(DataLoader(dataset, 2), 4),
        DataLoader(boxes, 3, collate_fn=lambda batch: tuple(zip(*batch, strict=True))),
        IMAGES.clone().requires_grad_(),
    ):
        np.testing.assert_array_equal(read(source, "x"), [IMAGES])
    np.testing.assert_array_equal(read(IMAGES.bfloat16(), "x"), [IMAGES.bfloat16().float()])
    for item in (lambda x: (x, -x, 1), lambda x: ((x, -x), 1), lambda x: {"b": -x, "label": 1, "a": x}):
        np.testing.assert_array_equal(read(DataLoader([item(x) for x in IMAGES], 2), "a", "b"), [IMAGES, -IMAGES])


def test_doubtful_batches_are_refused():
    for loader, message in [
        (DataLoader([{"clean": x, "noisy": x} for x in IMAGES], 2), "both 'clean' and 'noisy'"),
        (DataLoader(list(IMAGES), 3, collate_fn=list), "may be samples, or a sample and its targets"),
        (DataLoader([{"x": x} for x in IMAGES], 3, collate_fn=list), "may be samples"),
        (DataLoader([(x[:, :4], 1) for x in IMAGES], 2), "needs samples of 3x8x8, but .* 2x3x4x8, 2"),
    ]:
        with pytest.raises(InputError, match=message):
            read(loader, "x")
    with pytest.raises(InputError, match="may be samples"):
        read(DataLoader([(x, -x) for x in IMAGES], 2, collate_fn=list), "a", "b")
