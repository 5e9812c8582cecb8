from collections import Counter
from itertools import product
from random import Random

import pytest

from rimuru.config import MEMORY_POLICIES
from rimuru.memory.shares import ExpertCounts
from rimuru.sampling import Origin
from rimuru.scheduler import cache_manager, scheduler
from tests.scheduler.fake_device import VOCAB_SIZE
from tests.scheduler.rig import Rig

SEEDS = range(24)


class Fickle:
    """A governor whose every answer is random, and that may never let two requests run together."""

    rations, trust_in_prefixes = True, 0.5

    def __init__(self, seed):
        self._random = Random(seed)
        self._yes = self._random.choice([0, 0.5, 0.9])

    @property
    def prefix_bytes(self):
        return self._random.choice([0, 1 << 40])

    def admits(self, *_):
        return self._random.random() < self._yes

    def most_shared_tokens(self, tokens, _):
        return self._random.randint(min(tokens, 1), tokens)

    def pass_parts(self, *_):
        return self._random.choice([1, 1, 2, 3])

    keeps = streams = is_long = note_hit = admits


def random_rig(random, policy, hybrid, caching, drafts_seed=None):
    offloadable = 0 if policy == "resident" else random.choice([0, 3, 12, 24, 24])
    experts = ExpertCounts(offloadable + random.randint(1, 3), offloadable, -(-offloadable // 8))
    if mixed := random.random() < 0.3:
        experts = ExpertCounts.of([1, 0, 0, 2, 0, 2, 0, 0, 0], 3, offloadable)
    resident = experts.permanent + experts.floor
    config = {"memory_policy": policy}
    if policy == "fixed":
        resident = config["resident_experts"] = random.randint(resident, experts.total)
    experts_per_huge, layers = random.choice([1, 1, 3]), bool(hybrid) * random.choice([1, 1, 3])
    if growing := hybrid == "growing":
        layers += 2
    for_requests = (
        2 + -(-random.randint(0, 40 if hybrid else 20) // experts_per_huge) + layers + bool(hybrid) + growing
    )
    return Rig(
        (resident if mixed else -(-resident // experts_per_huge)) + for_requests,
        experts=experts,
        experts_per_huge=experts_per_huge,
        page_tokens=random.choice([1, 1, 2, 5]),
        kv_per_expert=random.choice([1, 3, 4, 4]),
        max_model_len=random.choice([20, 60, 60]),
        budget=random.choice([1, 3, 16, 16, 64, 64]),
        max_num_seqs=random.choice([1, 3, None, None, None]),
        highest_first=random.random() < 0.5,
        restless_seed=random.choice([None, random.getrandbits(32)]),
        governor=Fickle(random.random()) if policy == "auto" and random.random() < 0.5 else None,
        drafts_seed=drafts_seed,
        layers=layers,
        state_page_tokens=random.choice([1, 3, 8]) if growing else 0,
        ssm_per_huge=random.choice([1, 2, 3]),
        caching=caching,
        host_pages=random.choice([0, 2, 7, 20, 200]),
        **config,
    )


def random_sender(random):
    origin = Origin(random.choice("aaabc"), random.choice("xxy"), random.choice([0, 0, 1]))
    return {"origin": origin, "priority": random.choice([0, 0, 0, -1, 1])}


def run_random_load(rig, random, shared):
    """The replies of the requests that were not aborted. Ids are reused as soon as they are free.

    A prompt is part or all of an earlier prompt and its reply, and then some new tokens.
    """
    replies, latest, conversations = [], {}, [[]]
    for _ in range(250):
        request_id = str(random.randrange(16))
        action = random.random()
        if action < 0.3 and not rig.is_unfinished(request_id):
            earlier = random.choice(conversations[-random.choice([2, 8, 99]) :])
            new = random.choices(range(VOCAB_SIZE), k=random.randint(0, random.choice([3, 10, 40])))
            prompt = (earlier[: random.choice([None, random.randint(0, 60)])] + new)[: rig.longest - 1] or [0]
            end_tokens = random.sample(range(VOCAB_SIZE), random.choice([0, 0, 1, 4]))
            fields = random_sender(random) if shared else {}
            max_tokens = random.choice([1, 2, 9, 25, None])
            latest[request_id] = rig.add(request_id, prompt, max_tokens, end_tokens, **fields)
            replies.append(latest[request_id])
            conversations.append(prompt + [token for token, _ in latest[request_id].expected])
            del conversations[-1][random.choice([8, rig.longest - 5, 99]) :]
        elif 0.3 <= action < 0.4:
            if rig.is_unfinished(request_id):
                replies = [reply for reply in replies if reply is not latest[request_id]]
            rig.abort(request_id)
        elif action < 0.5:
            rig.commit(leave=random.randint(0, 1))
        elif action < 0.56:
            for each in random.sample(range(16), 4):
                rig.pause(str(each), random.random() < 0.3)
        else:
            rig.plan()
    for request_id in sorted(rig.paused):
        rig.pause(request_id, False)
    rig.drain()
    return replies


@pytest.mark.sampled
@pytest.mark.parametrize("caching", [False, True], ids=["uncached", "cached"])
@pytest.mark.parametrize(
    ("policy", "hybrid"), [*product(MEMORY_POLICIES, [False, True]), ("auto", "growing")]
)
def test_every_request_ends_with_the_reply_that_it_gives_alone(
    small_snapshots, monkeypatch, policy, hybrid, caching
):
    seen = Counter()
    for seed in SEEDS:
        random = Random(f"{policy} {hybrid} {caching} {seed}")
        monkeypatch.setattr(cache_manager, "MAX_SAVE_BYTES", random.choice([1, 1 << 30]))
        monkeypatch.setattr(scheduler, "MAX_SHARED_STEP_PAGES", random.choice([1, 1 << 22]))
        rig = random_rig(random, policy, hybrid, caching)
        replies = run_random_load(rig, random, shared=seed % 2)
        assert all(reply.complete for reply in replies)
        held = rig.scheduler.pool_bytes()
        assert held["kv"] == held["ssm"] == held["conv"] == rig.scheduler.kv_usage == 0
        if not caching:
            assert held["prefix"] == rig.scheduler.host_tier_bytes == 0
            regained = rig.scheduler.slot_count - len(rig.scheduler.initial_slots)
            assert 0 <= regained <= (3 if policy == "threshold" else 0)  # that rule rests anywhere in a band
        seen["preemptions"] += rig.scheduler.preemptions
        seen["hits"] += sum(reply.cached_tokens for reply in replies)
        for plan in rig.plans:
            seen.update(field for field in ("saves", "moves", "restores") if getattr(plan, field))
            seen["snapshots"] += sum(len(span.snapshots) for span in plan.spans)
    assert seen["preemptions"] and seen["saves"] and seen["restores"]
    assert bool(seen["hits"]) == caching
    assert bool(seen["snapshots"]) == bool(hybrid and caching)
    if policy in ("auto", "threshold"):
        assert seen["moves"]
    elif not hybrid:
        assert not seen["moves"]


@pytest.mark.parametrize("hybrid", [False, True, "growing"])
def test_drafts_change_no_reply_and_lose_no_page(small_snapshots, hybrid):
    drafts = preemptions = 0
    for seed in SEEDS[:9]:
        random = Random(f"drafts {hybrid} {seed}")
        rig = random_rig(random, random.choice(["auto", "threshold"]), hybrid, seed % 3 > 0, drafts_seed=seed)
        assert all(reply.complete for reply in run_random_load(rig, random, shared=seed % 2))
        held = rig.scheduler.pool_bytes()
        assert held["kv"] == held["ssm"] == held["conv"] == 0
        drafts += sum(span.drafts for plan in rig.plans for span in plan.spans)
        preemptions += rig.scheduler.preemptions
    assert drafts > 200 and preemptions
