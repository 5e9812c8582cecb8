import pytest

from rimuru.blocks.caches import CacheLayout, PagedCache, StateCache
from rimuru.checkpoint.standin.specs import SPECS
from rimuru.memory.geometry import choose_geometry

LATENT, POOLED, INDEX = PagedCache(1, 1, 576), PagedCache(1, 1, 512, tokens=4), PagedCache(1, 1, 128)


def test_keys_of_several_kinds_share_a_page_without_overlap_or_waste():
    layout = CacheLayout.of([(LATENT, INDEX), (), (POOLED,), (PagedCache(2, 4, 64),)], "bfloat16", "auto")
    assert layout.offsets(16) == [0, 16 * 576, 16 * 704, 16 * 704 + 4 * 512]
    assert 16 * layout.token_bytes == 2 * (layout.offsets(16)[-1] + 16 * 512)
    assert layout.state_layers == 0


@pytest.mark.parametrize("expert_bytes", [1 << 16, 9 << 20])
@pytest.mark.parametrize("pooled", [3, 4, 128])
def test_a_kv_page_holds_whole_entries(pooled, expert_bytes):
    layout = CacheLayout.of([(LATENT, PagedCache(1, 1, 512, pooled))] * 7, "bfloat16", "auto")
    geometry = choose_geometry([(expert_bytes, 64)], layout.token_bytes, entry_tokens=layout.entry_tokens)
    assert geometry.kv_tokens > 0 == geometry.kv_tokens % pooled
    assert (
        2 * (layout.offsets(geometry.kv_tokens)[-1] + geometry.kv_tokens // pooled * 512) <= geometry.kv_bytes
    )


def test_state_pages_fit_the_block_that_keeps_most_and_fp8_leaves_them_alone():
    delta = StateCache("ssm", 1000, "float32"), StateCache("conv", 30)
    extended = StateCache("ssm", 100), StateCache("conv", 30), StateCache("conv", 9), INDEX
    layout = CacheLayout.of([delta, (INDEX,), extended], "float16", "fp8")
    assert (layout.state_layers, layout.ssm_bytes, layout.conv_bytes, layout.token_bytes) == (
        2,
        4000,
        78,
        256,
    )


def test_small_states_share_pages_without_overlap():
    delta = StateCache("ssm", 2048), StateCache("conv", 256)
    ngrams, pooling = (StateCache("ssm", 1500), StateCache("conv", 4)), (StateCache("ssm", 200),)
    layout = CacheLayout.of([delta, ngrams, delta, pooling, pooling, pooling], "float16", "auto")
    assert layout.state_layers == 4
    assert layout.states == (
        (0, 0, 4096, 512),
        (1, 0, 3072, 256),
        (2, 0, 4096, 512),
        (1, 3072, 512, 0),
        (1, 3584, 512, 0),
        (3, 0, 512, 0),
    )


def test_gpt_oss_keeps_rings_in_its_sliding_layers_and_pages_in_the_others():
    layout, ring = SPECS["gpt-oss-20b"].caches("bfloat16"), 128 * 8 * 64 * 2
    assert layout.paged == (PagedCache(2, 8, 64),) * 12
    assert (layout.state_layers, layout.ssm_bytes, layout.conv_bytes) == (12, ring, ring)
