import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rimuru.config import MEMORY_POLICIES
from rimuru.scheduler.adjuster import ExpertCounts
from tests.scheduler.fake_device import VOCAB_SIZE, Rig


def random_rig(random, policy, restless):
    offloadable = 0 if policy == "resident" else random.choice([0, 3, 12, 24, 24])
    experts = ExpertCounts(offloadable + random.randint(1, 3), offloadable, -(-offloadable // 8))
    resident = experts.permanent + experts.floor
    config = {"memory_policy": policy}
    if policy == "fixed":
        resident = config["resident_experts"] = random.randint(resident, experts.total)
    experts_per_huge = random.choice([1, 1, 3])
    return Rig(
        -(-(resident + random.randint(2, 20)) // experts_per_huge),
        experts=experts,
        experts_per_huge=experts_per_huge,
        page_tokens=random.choice([1, 1, 2, 5]),
        kv_per_expert=random.choice([1, 3, 4, 4]),
        max_model_len=random.choice([20, 60]),
        budget=random.choice([1, 3, 16, 16, 64, 64]),
        max_num_seqs=random.choice([1, 3, None, None]),
        highest_first=random.random() < 0.5,
        restless_seed=random.getrandbits(32) if restless else None,
        **config,
    )


def run_random_load(rig, random):
    """The replies of the requests that were not aborted. Ids are reused as soon as they are free."""
    replies, latest = [], {}
    for _ in range(300):
        request_id = str(random.randrange(16))
        action = random.random()
        if action < 0.3 and not rig.is_unfinished(request_id):
            length = min(rig.longest - 1, random.randint(1, random.choice([3, 10, 60])))
            end_tokens = random.sample(range(VOCAB_SIZE), random.choice([0, 0, 1, 4]))
            latest[request_id] = rig.add(request_id, length, random.choice([1, 2, 9, 25, None]), end_tokens)
            replies.append(latest[request_id])
        elif 0.3 <= action < 0.4:
            if rig.is_unfinished(request_id):
                replies = [reply for reply in replies if reply is not latest[request_id]]
            rig.abort(request_id)
        elif action < 0.5:
            rig.commit(leave=random.randint(0, 1))
        else:
            rig.plan()
    rig.drain()
    return replies


@pytest.mark.parametrize("restless", [False, True])
@pytest.mark.parametrize("policy", MEMORY_POLICIES)
def test_every_request_ends_with_the_reply_that_it_gives_alone(policy, restless):
    preemptions, moves = [], []

    @settings(max_examples=80)
    @given(st.randoms(use_true_random=True))
    def serve(random):
        rig = random_rig(random, policy, restless)
        assert all(reply.complete for reply in run_random_load(rig, random))
        assert rig.scheduler.kv_usage == 0
        regained = rig.scheduler.slot_count - len(rig.scheduler.initial_slots)
        assert 0 <= regained <= (3 if policy == "threshold" else 0)  # that rule rests anywhere in a band
        preemptions.append(rig.scheduler.preemptions)
        moves.extend(move for plan in rig.plans for move in plan.moves)

    serve()
    assert any(preemptions)
    assert bool(moves) == (policy in ("auto", "threshold"))
