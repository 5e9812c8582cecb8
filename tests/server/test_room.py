import asyncio
import threading
from random import Random

from rimuru.server.admission import Admission
from rimuru.server.room import Room


def fill(room, key, user=lambda number: ""):
    count = 0
    while room.has(path := (key, user(count), count), 1):
        room.add(path, 1)
        count += 1
    return count


def test_each_key_gets_its_equal_part_of_a_full_room():
    room = Room(1200)
    assert [fill(room, key) for key in "abc"] == [1200, 600, 400]


def test_invented_users_pass_the_limit_by_a_quarter_at_most_and_shut_out_no_key():
    room = Room(1200)
    assert fill(room, "a") + fill(room, "a", str) == 1500
    assert fill(room, "b") == 600


def test_what_is_given_back_leaves_no_trace():
    room, random = Room(10), Random(0)
    taken = [(tuple(random.choices("ab", k=3)), random.randrange(3)) for _ in range(40)]
    for sign in (1, -1):
        for path, amount in random.sample(taken, len(taken)):
            room.add(path, sign * amount)
    assert (room.held, fill(room, "c")) == (0, 10) and fill(room, "d") == 5


def test_a_key_does_not_wait_for_the_bodies_of_another():
    admission, go, done = Admission(1), threading.Event(), []

    async def run():
        def job(key):
            return admission.work(key, 1 << 22, lambda: go.wait(20) and done.append(key))

        jobs = asyncio.gather(*map(job, "a" * 50 + "b"))
        await asyncio.sleep(0)
        go.set()
        await jobs

    asyncio.run(run())
    assert done.index("b") == 2
