"""Fills pages with NaN whenever they change hands, so that a read of old bytes shows."""

from contextlib import contextmanager
from unittest import mock

from rimuru.memory.geometry import PAGE_UNIT
from rimuru.pool.storage import Pool
from rimuru.scheduler.prefix import bundles


class PoisonedPool(Pool):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.bytes.fill_(0xFF)


@contextmanager
def poisoned(runner, before_launch=lambda: None):
    cache, pool, size = runner.cache, runner.cache.pool, runner._inputs._state
    runner.host_tier.fill_(0xFF)

    def poisoning(change):
        def changed(slots):
            change(slots)
            for page_class, address in slots:
                pool.bytes[address * PAGE_UNIT :][: pool.geometry.expert_bytes[page_class]].fill_(0xFF)

        return changed

    def poison(kind, addresses):
        for address in addresses:
            pool.bytes[address * PAGE_UNIT :][: getattr(pool.geometry, f"{kind}_bytes")].fill_(0xFF)

    def copy(source, target, copies, kernels, copy=pool.copy):
        if target is pool.bytes:  # a page may come back to where its old bytes still lie
            for kind, pairs in copies.items():
                poison(kind, [page for _, page in pairs])
        copy(source, target, copies, kernels)

    def launch(plan, *extras, launch=runner.launch):
        before_launch()
        for span in plan.spans:
            poison("kv", span.pages[-(-span.start // pool.geometry.kv_tokens) :])
            _, unwritten = bundles.split(span.state or (), span.start and size.pages(span.start))
            for state in (unwritten, *(pages for _, pages in span.snapshots)):
                poison("ssm", state[: len(state) // 2])
                poison("conv", state[len(state) // 2 :])
        return launch(plan, *extras)

    with (
        mock.patch.multiple(cache, grant=poisoning(cache.grant), revoke=poisoning(cache.revoke)),
        mock.patch.object(pool, "copy", copy),
        mock.patch.object(runner, "launch", launch),
    ):
        yield
