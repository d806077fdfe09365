from collections import Counter

import pytest

from carom.report.pictures import across_classes


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ([0, 1, 2, 3, 4, 5] * 5 + [0], {0: 1, 1: 1, 2: 1, 3: 1, 4: 1, 5: 1}),  # even spacing would give only class 0
        ([0, 1] * 50 + [0], {0: 3, 1: 3}),
        ([0] * 40 + [1] + [2] * 59, {0: 3, 1: 1, 2: 2}),
        (list(range(11)), {0: 1, 2: 1, 4: 1, 6: 1, 8: 1, 10: 1}),
        ([7, 7], {7: 2}),
    ],
)
def test_the_gallery_shows_as_many_classes_as_it_can(labels, expected):
    places = across_classes(labels, 6)
    assert len(set(places)) == len(places)
    assert Counter(labels[place] for place in places) == expected
