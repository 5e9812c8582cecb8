import pytest
from hypothesis import given
from hypothesis import strategies as st

from rimuru.memory.geometry import PAGE_UNIT, Geometry, choose_geometry
from rimuru.utils.units import KIB, MIB


@pytest.mark.parametrize(
    ("expert", "kv_token", "ssm", "conv", "huge_mib", "kv_tokens"),
    [
        pytest.param(9 * MIB, 96 * KIB, 0, 0, 9, 16, id="Qwen3-30B-A3B BF16"),
        pytest.param(6 * MIB, 20 * KIB, 2 * MIB, 48 * KIB, 6, 16, id="Qwen3.5-35B-A3B BF16"),
        pytest.param(18 * MIB, 24 * KIB, 4 * MIB, 72 * KIB, 36, 16, id="Qwen3.5-122B-A10B BF16"),
        pytest.param(3 * 1596 * KIB, 24 * KIB, 4 * MIB, 72 * KIB, 28.05, 14, id="Qwen3.5-122B-A10B INT4"),
    ],
)
def test_real_models_get_their_known_pages(expert, kv_token, ssm, conv, huge_mib, kv_tokens):
    geometry = choose_geometry([(expert, 1)], kv_token, ssm, conv)
    assert (geometry.expert_bytes, geometry.ssm_bytes, geometry.conv_bytes) == ((expert,), ssm, conv)
    assert round(geometry.huge_bytes / MIB, 2) == huge_mib
    assert (geometry.kv_tokens, geometry.kv_bytes) == (kv_tokens, kv_tokens * kv_token)


def test_quantisation_scales_do_not_blow_up_the_huge_page():
    assert choose_geometry([(3 * 3078 * KIB, 1)], 24 * KIB, 4 * MIB).huge_bytes < 37 * MIB


def test_a_tiny_expert_page_holds_fewer_tokens_and_a_huge_page_at_least_one():
    assert choose_geometry([(3000, 1)], 1024) == Geometry(3072, (3072,), 0, 3072, 3, 0)
    assert choose_geometry([(300, 1)], 1000) == Geometry(1024, (512,), 0, 1024, 1, 0)


def test_a_model_without_attention_has_no_kv_pages():
    assert choose_geometry([(1024, 1)], 0, 512, 100) == Geometry(1024, (1024,), 512, 0, 0, 256)


@given(
    expert=st.integers(4 * KIB, 64 * MIB),
    kv_token=st.integers(1, 256 * KIB),
    ssm=st.integers(0, 4 * MIB),
    conv=st.integers(0, 128 * KIB),
)
def test_every_page_holds_its_content_and_tiles_its_parent(expert, kv_token, ssm, conv):
    geometry = choose_geometry([(expert, 1)], kv_token, ssm, conv)
    (page,) = geometry.expert_bytes
    assert 0 <= page - expert < PAGE_UNIT
    assert 1 <= geometry.kv_tokens <= 32
    assert geometry.kv_tokens >= 4 or 4 * kv_token > page
    assert 0 <= geometry.kv_bytes - geometry.kv_tokens * kv_token < PAGE_UNIT
    assert 0 <= geometry.ssm_bytes - ssm < PAGE_UNIT
    assert 0 <= geometry.conv_bytes - conv < PAGE_UNIT
    sizes = [size for size in range(page, geometry.huge_bytes + 1, page) if size >= max(kv_token, conv)]
    assert [size for size in sizes if size % (geometry.ssm_bytes or 1) * 32 <= size] == [geometry.huge_bytes]


def test_an_expert_is_not_padded_to_a_larger_ring():
    geometry = choose_geometry([(3277 * KIB, 1)], 36 * KIB, 4 * MIB, 4 * MIB)
    assert geometry.expert_bytes == (3277 * KIB,)
    assert geometry.huge_bytes == 5 * 3277 * KIB


def test_a_model_without_experts_has_whole_kv_pages():
    geometry = choose_geometry([], 22 * KIB + 512)
    assert (geometry.kv_tokens, geometry.huge_bytes) == (16, 16 * geometry.kv_bytes)


@pytest.mark.parametrize(
    "mix",
    [
        pytest.param({2.53: 24, 2.92: 24}, id="Qwen3-30B-A3B Q4_K_M"),
        pytest.param({1.30: 37, 1.59: 2, 1.88: 1}, id="Qwen3.6-35B UD-Q3_K_M"),
        pytest.param({2.93: 43, 3.42: 4, 3.81: 1}, id="Flash-Next UD-Q4_K_XL"),
        pytest.param({1.56: 39, 6.0: 1}, id="Qwen3.5-35B AWQ"),
    ],
)
def test_mixed_sizes_share_a_modest_huge_page_and_waste_little(mix):
    classes = [(int(mib * MIB), 256 * layers) for mib, layers in mix.items()]
    geometry = choose_geometry(classes, 20 * KIB, 2 * MIB, 48 * KIB)
    taken = sum(map(geometry.huge_pages, geometry.expert_bytes, (count for _, count in classes)))
    assert taken * geometry.huge_bytes < 1.025 * sum(size * count for size, count in classes)
    assert geometry.huge_bytes < 32 * MIB


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ((1024, (1024,), 0, 100, 1, 0), "multiples of 256"),
        ((1024, (512, 1280), 0, 768, 1, 0), "must fit"),
        ((1024, (512,), 2048, 256, 1, 0), "must fit"),
    ],
)
def test_pages_that_do_not_tile_are_refused(sizes, message):
    with pytest.raises(ValueError, match=message):
        Geometry(*sizes)


def test_kv_pages_of_long_entries_tile_a_huge_page():
    """DeepSeek-V4-Flash on eight ranks, where an expert's page has room for one and nine tenths of them."""
    geometry = choose_geometry([(1632 << 10, 11_008)], 6880, 268 << 10, 134 << 10, entry_tokens=128)
    assert geometry.kv_tokens == 128 and geometry.huge_bytes % geometry.kv_bytes < geometry.huge_bytes / 32
