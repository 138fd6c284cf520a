import importlib
import json

import pytest

from gpt2lab.cli import main
from gpt2lab.errors import LabError
from gpt2lab.measure.whole_model import peers as peers_module


@pytest.fixture
def script(tmp_path, monkeypatch):
    """A file that runs in place of the PyTorch script."""
    monkeypatch.setattr(peers_module, "find_spec", lambda package: object())
    monkeypatch.setattr(peers_module, "_SCRIPT", tmp_path / "peers.py")
    return tmp_path / "peers.py"


@pytest.fixture
def peers():
    """The script as a module. Its GPT-2 needs no GPU."""
    pytest.importorskip("torch")
    return importlib.import_module("gpt2lab.measure.whole_model.torch_peers")


def test_the_peers_model_is_gpt2_and_its_cached_step_agrees_with_its_forward_pass(peers, monkeypatch):
    torch = peers.torch
    for name, size in {"LAYERS": 2, "HEADS": 2, "WIDTH": 128, "CONTEXT": 16, "VOCAB": 90, "PADDED_VOCAB": 96}.items():
        monkeypatch.setattr(peers, name, size)
    torch.manual_seed(0)
    model, tokens = peers.Lean().eval(), torch.randint(90, (3, 12))
    assert sum(each.numel() for each in model.parameters()) == (96 + 16 + 2) * 128 + 2 * (12 * 128 + 13) * 128
    caches = [tuple(torch.randn(3, 2, 16, 64) for _ in "kv") for _ in range(2)]
    with torch.no_grad():
        steps = [model.step(tokens[:, [at]], torch.tensor([at]), caches) for at in range(12)]
        assert torch.equal(torch.cat(steps, 1), model(tokens)[..., :90].argmax(-1))


def test_the_real_script_times_every_workload_and_is_understood(peers, script):
    """A small model on the CPU. Only CUDA's graphs and events are replaced."""
    script.write_text(
        "import pathlib, timeit\n"
        "peers = {'__name__': 'peers'}\n"
        f"exec(pathlib.Path({peers.__file__!r}).read_text(), peers)\n"
        "peers.update(LAYERS=1, HEADS=1, WIDTH=64, CONTEXT=32, VOCAB=90, PADDED_VOCAB=96, PROMPT=4, NEW=4)\n"
        "peers.update(DEVICE='cpu', HALF={'device': 'cpu'}, captured=lambda run: run)\n"
        "peers['median_us'] = lambda run, repeats=1: 1e6 * timeit.timeit(run, number=1)\n"
        "peers['torch'].cuda.get_device_name = lambda: 'a card'\n"
        "print('a line from the compiler')\n"
        "peers['PARTS']['graph']()\n"
    )
    times = peers_module.time_peers(["graph"])
    assert set(times) == {"graph/prefill 4x1024", "graph/decode batch 1", "graph/decode batch 32"}
    batch = times["graph/decode batch 32"]
    assert (batch.gpu, batch.pytorch) == ("a card", peers.torch.__version__)
    assert batch.rates["tokens_s"] == pytest.approx(32e6 / batch.microseconds)
    assert tuple(peers.PARTS) == peers_module.PEER_PARTS


def test_with_no_gpu_the_real_script_says_so(peers):
    if peers.torch.cuda.is_available():
        pytest.skip("PyTorch has a GPU")
    with pytest.raises(LabError, match="sees no GPU"):
        peers_module.time_peers(["ops"])


@pytest.mark.gpu
def test_a_real_peer(peers):
    times = peers_module.time_peers(["ceilings"])
    assert times["ceiling/copy"].rates["gb_s"] > 50


def test_bench_shows_the_parts_that_it_is_asked_for(script, capsys):
    script.write_text(
        "import json, sys\n"
        "for part in sys.argv[1:]:\n"
        "    print(json.dumps(dict(name=part, microseconds=2, rates={'tflops': 7}, gpu='a card', pytorch='2.11')))\n"
    )
    assert main(["bench", "--pytorch", "ops"]) == 0
    assert "7.0 TFLOP/s" in capsys.readouterr().out
    assert main(["bench", "--pytorch", "--json"]) == 0
    assert tuple(each["name"] for each in json.loads(capsys.readouterr().out)) == peers_module.PEER_PARTS
    assert main(["bench", "--peers", "--pytorch"]) == 2


def test_a_failure_gives_its_last_line(script):
    script.write_text("raise RuntimeError('out of memory')")
    with pytest.raises(LabError, match="status 1: RuntimeError: out of memory"):
        peers_module.time_peers()


def test_missing_pytorch_names_the_extra(monkeypatch):
    monkeypatch.setattr(peers_module, "find_spec", lambda package: None)
    with pytest.raises(LabError, match=r"pip install .*\[peers\]"):
        peers_module.time_peers()


@pytest.mark.parametrize("parts", [[], ["fast"], "compile"])
def test_unknown_parts(parts):
    with pytest.raises(LabError, match="ceilings"):
        peers_module.time_peers(parts)
