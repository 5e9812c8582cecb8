import gc
import itertools
import os
import time

import pytest
import torch

from rimuru.kernels.native import ExpertWorkers, Mailbox
from rimuru.quant.codecs.integer import Int4, Int8
from rimuru.quant.codecs.minifloat import Fp4, Fp8
from rimuru.quant.formats import Activation, PageLayout
from tests.support.host_experts import UNTOUCHED, HostExperts, assert_within_rounding, nan_bytes
from tests.support.lanes import needs_native

pytestmark = needs_native

LONG_ENOUGH_TO_ANSWER = 0.1


class Sender:
    """Plays the GPU."""

    def __init__(self, threads=2, sequence=0, **page):
        self.experts = HostExperts(132, 100, torch.bfloat16, max_tokens=16, **page)
        shape = self.experts.mailbox_shape
        self.mailbox = Mailbox(nan_bytes(Mailbox.nbytes(**shape)), **shape)
        self.mailbox.request[0] = self.mailbox.done[0] = sequence
        self.workers = ExpertWorkers(threads, **self.experts.shape)
        self.workers.serve(self.mailbox, self.experts.base)

    def write(self, tokens):
        experts, mailbox = self.experts, self.mailbox
        elsewhere = torch.rand(len(experts.addresses), generator=experts.generator) < 0.3
        mailbox.addresses[:] = experts.addresses.masked_fill(elsewhere, -1)
        mailbox.x[:tokens], mailbox.ids[:tokens] = experts.inputs(tokens), experts.routing(tokens)
        mailbox.y.fill_(UNTOUCHED)
        mailbox.request[1], mailbox.request[2] = tokens, 0

    def post(self):
        self.mailbox.request[:1] += 1

    def answered(self, within=30.0):
        deadline = time.monotonic() + within
        while self.mailbox.done[0] != self.mailbox.request[0]:
            if time.monotonic() > deadline:
                return False
            os.sched_yield()
        return True

    def check_answer(self):
        assert self.answered()
        y = self.mailbox.y.clone()
        tokens = int(self.mailbox.request[1])
        x, ids = self.mailbox.x[:tokens], self.mailbox.ids[:tokens]
        expected = self.experts.expected(x, ids, self.mailbox.addresses)
        assert_within_rounding(y[: ids.numel()], expected, self.experts.page)
        assert (y[ids.numel() :] == UNTOUCHED).all()

    def round_trip(self, tokens=5):
        self.write(tokens)
        self.post()
        self.check_answer()


@pytest.fixture
def make_sender():
    """Spinning workers must not outlive their test, and nor should torch's threads compete with them."""
    senders = []
    torch_threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield lambda **settings: senders.append(Sender(**settings)) or senders[-1]
    for sender in senders:
        sender.workers.close()
    torch.set_num_threads(torch_threads)


@pytest.mark.parametrize("misalignment", [0, 1, 64])
def test_views_are_aligned_apart_and_inside_the_buffer(misalignment):
    shape = {"hidden": 7, "num_experts": 5, "top_k": 3, "max_tokens": 2, "dtype": torch.float16}
    buffer = nan_bytes(Mailbox.nbytes(**shape) + misalignment)[misalignment:]
    mailbox = Mailbox(buffer, **shape)
    views = [mailbox.request, mailbox.done, mailbox.addresses, mailbox.ids, mailbox.x, mailbox.y]
    assert [tuple(view.shape) for view in views] == [(3,), (1,), (5,), (2, 3), (2, 7), (6, 7)]
    assert all(view.data_ptr() % 128 == 0 for view in views)
    assert all(a.data_ptr() + a.nbytes <= b.data_ptr() for a, b in itertools.pairwise(views))
    assert mailbox.request.tolist() == [0, 0, 0] and mailbox.done.tolist() == [0]
    with pytest.raises(ValueError, match="needs"):
        Mailbox(buffer[1:], **shape)


@pytest.mark.parametrize(("threads", "rounds"), [(1, 1000), (2, 800), (5, 200)])
def test_answers_round_after_round_of_changing_routing(make_sender, threads, rounds):
    sender = make_sender(threads=threads)
    sender.workers.wake()
    for index in range(rounds):
        sender.round_trip(tokens=index % 17)


@pytest.mark.parametrize(
    "page",
    [
        {"format": Int4(32, zeros=True, ordered=True)},
        {"format": Int8()},
        {"format": Fp8(128)},
        {"format": Fp4(32), "biased": True, "activation": Activation("gpt_oss", 1.5)},
    ],
    ids=lambda page: page["format"].code,
)
def test_answers_from_quantised_pages(make_sender, page):
    sender = make_sender(**page)
    sender.workers.wake()
    for tokens in range(17):
        sender.round_trip(tokens)


@pytest.mark.parametrize("sequence", [2**31 - 3, -3])
def test_sequence_numbers_wrap(make_sender, sequence):
    sender = make_sender(sequence=sequence)
    sender.workers.wake()
    for _ in range(6):
        sender.round_trip()
    assert sender.mailbox.done[0] == (sequence + 6 + 2**31) % 2**32 - 2**31


def test_asleep_answers_nothing_until_woken(make_sender):
    sender = make_sender()
    for _ in range(3):
        sender.write(5)
        sender.post()
        assert not sender.answered(LONG_ENOUGH_TO_ANSWER)
        sender.workers.wake()
        sender.workers.wake()
        sender.check_answer()
        sender.workers.sleep()
        sender.workers.sleep()


def test_asleep_uses_no_cpu(make_sender):
    sender = make_sender()
    sender.workers.wake()
    sender.round_trip()
    sender.workers.sleep()
    time.sleep(0.1)
    cpu_seconds = time.process_time()
    time.sleep(0.3)
    assert time.process_time() - cpu_seconds < 0.015


def test_still_answers_after_a_long_silence(make_sender):
    sender = make_sender()
    sender.workers.wake()
    time.sleep(0.2)
    sender.round_trip()


def test_multiply_works_awake_or_asleep_and_is_not_counted_as_busy(make_sender):
    sender = make_sender()
    experts, workers = sender.experts, sender.workers
    assert workers.busy_seconds == 0
    start = time.monotonic()
    for _ in range(30):
        busy = workers.busy_seconds
        experts.check(workers, experts.inputs(7), experts.routing(7))
        workers.wake()
        experts.check(workers, experts.inputs(7), experts.routing(7))
        assert workers.busy_seconds == busy
        sender.round_trip()
        assert busy < workers.busy_seconds < time.monotonic() - start
        workers.sleep()


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("tokens", -1),
        ("tokens", 17),
        ("tokens", 2**31 - 1),
        ("class", 1),
        ("class", -1),
        ("ids", 6),
        ("ids", 2**31 - 1),
        ("addresses", 2**31 - 1),
        ("addresses", 2**62),
    ],
)
def test_bad_request_is_never_answered_and_harms_no_other(make_sender, field, value):
    sender = make_sender()
    mailbox = sender.mailbox
    sender.workers.wake()
    sender.write(16)
    {
        "tokens": mailbox.request[1:2],
        "class": mailbox.request[2:],
        "ids": mailbox.ids[-1],
        "addresses": mailbox.addresses,
    }[field].fill_(value)
    sender.post()
    assert not sender.answered(LONG_ENOUGH_TO_ANSWER)
    assert (mailbox.y == UNTOUCHED).all()
    sender.round_trip()


@pytest.mark.parametrize(("bytes_short", "is_answered"), [(0, True), (1, False)])
def test_page_must_end_within_the_base(make_sender, bytes_short, is_answered):
    sender = make_sender()
    sender.workers.serve(sender.mailbox, sender.experts.base[: 256 + sender.experts.page_bytes - bytes_short])
    sender.workers.wake()
    sender.write(16)
    sender.mailbox.addresses.fill_(1)
    sender.post()
    assert sender.answered(30 if is_answered else LONG_ENOUGH_TO_ANSWER) == is_answered


def test_survives_a_sender_that_scribbles_without_waiting(make_sender):
    sender = make_sender(threads=3)
    mailbox, generator = sender.mailbox, sender.experts.generator
    sender.workers.wake()
    for index in range(2000):
        sender.write(16)
        sender.post()
        target = (mailbox.request[1:], mailbox.ids, mailbox.addresses)[index % 3]
        target.random_(-(2**31), 2**31 - 1, generator=generator)
    sender.write(16)
    sender.post()
    assert sender.answered()
    sender.round_trip()


def test_keeps_what_it_serves_alive():
    shape = {"hidden": 4096, "num_experts": 2, "top_k": 8, "max_tokens": 1024, "dtype": torch.float32}
    workers = ExpertWorkers(
        1, pages=[PageLayout(4096, 8, "float32")], num_experts=2, top_k=8, max_tokens=1024
    )
    # Large enough to be unmapped as soon as it is freed.
    workers.serve(Mailbox(torch.empty(Mailbox.nbytes(**shape), dtype=torch.uint8), **shape), nan_bytes(1))
    gc.collect()
    workers.wake()
    time.sleep(LONG_ENOUGH_TO_ANSWER)
    assert workers.busy_seconds == 0
    workers.close()


@pytest.mark.parametrize(
    "change", [{"hidden": 64}, {"max_tokens": 8}, {"dtype": torch.float16}, {"top_k": 1}]
)
def test_refuses_a_mailbox_of_another_shape(make_sender, change):
    sender = make_sender()
    shape = sender.experts.mailbox_shape | change
    with pytest.raises(ValueError, match=r"must be|holds"):
        sender.workers.serve(Mailbox(nan_bytes(Mailbox.nbytes(**shape)), **shape), sender.experts.base)
