"""Agreement, changes at the working threshold, the other tasks' metrics, and the bootstrap."""

import numpy as np
import pytest

from dla_toolkit.loadable.placement import Placement
from dla_toolkit.loadable.preprocess import Preprocess
from dla_toolkit.tasks.metrics import bootstrap, tally_for
from dla_toolkit.tasks.metrics.average_precision import expected_area
from dla_toolkit.tasks.metrics.tally import percentage
from tests.evaluate import scenes


def tallied(task, first, second, labels=None, placements=None):
    tally = tally_for(task)
    tally.add(*(tally.read({"y": np.float32(each)}, placements) for each in (first, second)), labels)
    return tally


def table(*objects):
    """A detector's output for one picture, from rows of (place, class, confidence)."""
    rows = [[10 + 30 * place, 10, 20, 20, *(np.arange(3) == number) * score] for place, number, score in objects]
    return np.transpose(rows)[None]


@pytest.mark.parametrize("kind", ["detect", "segment", "pose"])
def test_a_model_agrees_with_itself_and_not_with_nothing(kind):
    found = [scenes.sighting(scenes.scenes(3)[1], picture) for picture in range(4)]
    same, empty = tally_for(scenes.task(kind)), tally_for(scenes.task(kind))
    same.add(found, found)
    empty.add(found, [scenes.sighting([], 0)] * 4)
    assert (same.score().other, same.score().interval) == (pytest.approx(100), pytest.approx((0, 0)))
    assert (same.changes().lost, same.changes().gained, same.changes().confidence_shift) == (0, 0, 0)
    assert empty.score().other == 0
    assert empty.changes().lost == empty.changes().found > 0


def test_changes_at_the_working_threshold():
    first = table((0, 0, 0.9), (1, 0, 0.3), (2, 1, 0.6), (3, 2, 0.2))
    second = table((0, 0, 0.8), (1, 0, 0.2), (2, 1, 0.0), (3, 2, 0.4))
    changes = tallied(scenes.task(names=("a", "b", "c")), first, second).changes()
    assert (changes.found, changes.lost, changes.gained) == (3, 2, 1)
    assert changes.confidence_shift == pytest.approx(-0.1)
    by_class = [(each.name, each.found, each.lost, each.gained) for each in changes.classes]
    assert by_class == [("b", 1, 1, 0), ("a", 2, 1, 0), ("c", 0, 0, 1)]


def test_agreement_minds_the_ranking_and_the_confident_as_map_does():
    def loss(*scores):
        first, second = (table(*((n, 0, s) for n, s in enumerate(each))) for each in ((0.9, 0.5, 0.1), scores))
        return tallied(scenes.task(), first, second).score().loss

    assert loss(0.6, 0.3, 0.05) == pytest.approx(0)
    assert 0.1 < loss(0.9, 0.5, 0) < loss(0.1, 0.5, 0.9) < loss(0, 0.5, 0.1)


def test_a_swap_of_near_equal_candidates_costs_next_to_nothing():
    first, second = (table((0, 0, a), (0.1, 0, b), (2, 0, 0.5)) for a, b in ((0.801, 0.8), (0.8, 0.801)))
    assert tallied(scenes.task(), first, second).score().loss < 0.1


def test_a_classifiers_agreement_is_near_its_loss_of_top_1():
    random = np.random.default_rng(0)
    logits = random.normal(0, 6, (3000, 10))
    labels = (logits + random.gumbel(size=logits.shape)).argmax(axis=1)
    noisy = logits + random.normal(0, 1.5, logits.shape)
    task = scenes.task("classify", classes=10, scores="logits")
    top_1, top_5, agreement, same = tallied(task, logits, noisy, labels.tolist()).scores()
    assert top_1.other == pytest.approx(100 * np.mean(noisy.argmax(axis=1) == labels))
    assert top_5.other == pytest.approx(100 * np.mean((np.argsort(noisy)[:, -5:] == labels[:, None]).any(axis=1)))
    assert 0 < top_1.loss < agreement.loss < 1.5 * top_1.loss
    assert np.ptp(agreement.interval) < np.ptp(top_1.interval)
    assert same.loss > 2 * top_1.loss


def test_a_classifier_that_is_never_sure_still_shows_when_broken():
    first, second = np.random.default_rng(0).normal(0, 0.01, (2, 200, 10))
    assert tallied(scenes.task("classify", classes=10, scores="logits"), first, second).score().other < 20


def test_miou_is_that_of_the_confusion_matrix():
    random = np.random.default_rng(0)
    first = random.normal(0, 2, (5, 3, 44, 60))
    second, labels = first + random.normal(0, 1, first.shape), random.integers(-1, 3, (5, 44, 60))
    places = [Placement.of(Preprocess(), scenes.SIZE, scenes.SIZE)] * 5
    miou, _, agreement, _ = tallied(
        scenes.task("semantic", scores="logits"), first, second, list(labels), places
    ).scores()
    chosen, truth = second.argmax(axis=1)[labels >= 0], labels[labels >= 0]
    ious = [((chosen == n) & (truth == n)).sum() / ((chosen == n) | (truth == n)).sum() for n in range(3)]
    assert miou.other == pytest.approx(100 * np.mean(ious))
    assert 85 < agreement.other < 95


def test_embeddings_go_by_rank_1_and_by_cosine():
    first, second = [[1, 0], [2, 0.2], [0, 1], [0.1, 3]], [[1, 0], [2, 0.2], [0, 1], [3, -0.1]]
    rank_1, agreement, same = tallied(scenes.task("embed"), first, second, [0, 0, 1, 1]).scores()
    assert (rank_1.float, rank_1.other, same.other) == (100, 25, 25)
    assert agreement.other == pytest.approx(75)


def test_plain_tensors_go_by_the_worst_output():
    tally, ramp = tally_for(None), np.linspace(0, 10, 50, dtype=np.float32)
    tally.add(tally.read({"a": ramp, "b": ramp}), tally.read({"a": ramp + 0.1, "b": ramp - 0.3}))
    assert [score.other for score in tally.scores()] == pytest.approx([97, 100 * (1 - 0.09 / ramp.var())])
    assert tally.scores()[1].metric == "variance kept in b"
    tally.add(tally.read({"a": ramp, "b": ramp}), tally.read({"a": ramp * np.nan, "b": ramp}))
    assert tally.score().other < 92


def test_the_shares_of_expected_ap_score_a_resample():
    random = np.random.default_rng(0)
    pictures = [(each, each * random.random(20)) for each in random.random((200, 20))]

    def area(drawn):
        confidence, chance = np.hstack([pictures[n] for n in drawn])
        hits = chance[np.argsort(-confidence)]
        return np.sum(hits * hits.cumsum() / np.arange(1, len(hits) + 1))

    drawn, shares = random.integers(0, 200, 200), expected_area(pictures)
    assert shares.sum() == pytest.approx(area(range(200)))
    assert abs(shares[drawn].sum() - area(drawn)) < abs(shares.sum() - area(drawn)) / 5


def test_the_interval_is_that_of_theory():
    values = np.random.default_rng(0).normal(0.3, 0.1, 500)
    reach = 1.96 * values.std() / np.sqrt(500)
    expected = 100 * (values.mean() - reach), 100 * (values.mean() + reach)
    assert bootstrap.interval(percentage(values), 500) == pytest.approx(expected, abs=15 * reach)
