"""Images whose tokens see each other, under random loads on a fake device."""

from random import Random

import pytest

from rimuru.images import PromptImage
from rimuru.sampling import Origin
from tests.scheduler.rig import Rig
from tests.scheduler.test_random_loads import Fickle


@pytest.mark.parametrize("seed", range(12))
def test_no_span_ends_inside_an_image_no_step_is_too_large_and_all_requests_end(seed):
    random = Random(seed)
    budget, governor = random.choice([6, 9, 20]), random.choice([None, Fickle(seed)])
    rig = Rig(random.choice([24, 60]), budget=budget, governor=governor, layers=1, caching=True, host_pages=4)
    replies = []
    for number in range(14):
        images, length = [], random.randint(1, 5)
        for _ in range(random.randint(0, 3)):
            images.append(
                PromptImage(length, 1, random.randint(1, min(budget, 8)), True, random.randbytes(32))
            )
            length = images[-1].stop + random.randint(1, 4)
        origin = Origin(random.choice("ab" if seed % 2 else "a"), "", 0)
        replies.append(
            rig.add(str(number), length, random.randint(1, 9), images=tuple(images), origin=origin)
        )
        for _ in range(random.randint(0, 2)):
            rig.step()
    rig.drain()
    assert all(reply.complete for reply in replies)
    for plan in rig.plans:
        assert sum(len(span.tokens) for span in plan.spans) <= budget
        for span in plan.spans:
            assert not any(image.start < span.start + len(span.tokens) < image.stop for image in span.images)
