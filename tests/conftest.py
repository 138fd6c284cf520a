import pytest

from gpt2lab.runtime.detection import why_no_gpu
from gpt2lab.runtime.toolkit import why_no_compiler


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (reason := why_no_gpu()):
        pytest.skip(f"needs a GPU: {reason}")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """With no NVRTC, as on a Mac, a test that fails for want of it is skipped."""
    report = yield
    reason = report.failed and why_no_compiler()
    said = report.longreprtext + report.capstdout + report.capstderr if reason else ""
    if reason and (reason[:20] in said or "ships no PTX" in said):
        report.outcome, report.longrepr = "skipped", (str(item.path), item.location[1], f"needs NVRTC: {reason}")
    return report


@pytest.fixture(scope="session", autouse=True)
def no_saved_winners_or_recordings(tmp_path_factory):
    """Tests never see, or change, what the user has saved."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GPT2LAB_DATA", str(tmp_path_factory.mktemp("user data")))
        yield


@pytest.fixture(params=["emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
def kernel_device(request):
    """Each device that runs kernels."""
    return request.param
