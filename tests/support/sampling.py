"""Runs a sample of a large test matrix, unless RIMURU_TEST_WHOLE=1.

`@pytest.mark.sampled` keeps so few of a test's cases that each value of each parameter still occurs.
`@pytest.mark.sampled(n)` keeps n of them, which differ in as many values as they can.
Cases marked `gpu` are all kept, and stand for no others, since most machines skip them.
"""

import os
import random
from collections import defaultdict

import pytest

WHOLE = os.environ.get("RIMURU_TEST_WHOLE") == "1"


def sample(cases, count=None):
    """Each case is a set of (parameter, value). Returns the indices to keep, the same in every process."""
    order = random.Random(0).sample(range(len(cases)), len(cases))
    unseen, kept = set().union(*cases), []
    while order and (unseen if count is None else len(kept) < count):
        best = max(order, key=lambda index: len(cases[index] & unseen))
        order.remove(best)
        kept.append(best)
        unseen -= cases[best]
    return kept


def _values(items):
    """Values need be neither hashable nor comparable, but pytest hands the same object to each case."""
    return [{(name, id(value)) for name, value in _parameters(item).items()} for item in items]


def _parameters(item):
    """Each field of a named tuple counts as one."""
    parameters = {}
    for name, value in item.callspec.params.items():
        parameters |= value._asdict() if hasattr(value, "_asdict") else {name: value}
    return parameters


@pytest.hookimpl(trylast=True)  # after -k, which may ask for a case outside the sample
def pytest_collection_modifyitems(config, items):
    if WHOLE:
        return
    matrices, dropped = defaultdict(list), set()
    for item in items:
        if (
            item.get_closest_marker("sampled")
            and hasattr(item, "callspec")
            and not item.get_closest_marker("gpu")
        ):
            matrices[item.parent, item.originalname].append(item)
    for cases in matrices.values():
        kept = sample(_values(cases), *cases[0].get_closest_marker("sampled").args)
        dropped |= set(cases) - {cases[index] for index in kept}
    config.hook.pytest_deselected(items=[item for item in items if item in dropped])
    items[:] = [item for item in items if item not in dropped]
