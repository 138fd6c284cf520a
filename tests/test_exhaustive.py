"""What holds for every kernel or every byte, tried on all of them."""

from itertools import product

import pytest

import gpt2lab
from gpt2lab.measure.kernel.check import checking_device
from gpt2lab.ops.call import why_not_at, why_not_on
from gpt2lab.ops.catalogue import OPS
from gpt2lab.runtime import disk_cache


@pytest.mark.parametrize(
    "device", [pytest.param("emulator", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("variant", [*gpt2lab.variants("matmul"), *gpt2lab.variants("matvec")], ids=repr)
def test_a_product_as_wide_as_the_unpadded_vocabulary_is_right_or_refused(variant, device):
    if reason := why_not_on(variant, checking_device(device, variant)):
        pytest.skip(reason)
    for shape in product([1, 129] if device == "cuda" else [1], [50257], [7, 8]):
        if reason := why_not_at(variant, OPS[variant.op].shape(shape)):
            with pytest.raises(gpt2lab.LabError, match="needs"):
                gpt2lab.check(variant, device, shape=shape)
        else:
            assert (result := gpt2lab.check(variant, device, shape=shape)), result.message


def test_a_damaged_entry_of_the_compile_cache_is_whole_or_missing(tmp_path, monkeypatch):
    monkeypatch.setenv("GPT2LAB_CACHE", str(tmp_path))
    outputs = {member: member.encode() * 3 for member in disk_cache._MEMBERS}
    disk_cache.write("key", outputs)
    (file,) = tmp_path.rglob("*.zip")
    whole, results = file.read_bytes(), []
    for at in range(len(whole)):
        file.write_bytes(whole[:at] + bytes([whole[at] ^ 8]) + whole[at + 1 :])
        results.append(disk_cache.read("key"))
    assert None in results
    assert all(result in (None, outputs) for result in results)
