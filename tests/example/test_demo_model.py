import pytest

from example_app import demo_model as module


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "asgi-recorder"


def test_an_interrupted_conversion_leaves_no_model_and_the_next_run_makes_it(cache, tmp_path, monkeypatch):
    conversions = []

    def convert(source, target, name):
        conversions.append(target)
        target.write_bytes(b"half" if len(conversions) == 1 else b"whole")
        if len(conversions) == 1:
            raise KeyboardInterrupt

    monkeypatch.setattr(module, "_download", lambda: tmp_path)
    monkeypatch.setattr(module, "convert", convert)
    with pytest.raises(KeyboardInterrupt):
        module.demo_model()
    assert [file for file in cache.iterdir() if file.suffix != ".lock"] == []

    assert module.demo_model().read_bytes() == b"whole"
    assert module.demo_model().parent == cache
    assert len(conversions) == 2


def test_a_failed_download_names_the_cause_and_the_way_out(cache, monkeypatch):
    def refuse(*arguments, **keywords):
        raise OSError("Network is unreachable\nand more")

    monkeypatch.setattr(module, "hf_hub_download", refuse)
    with pytest.raises(module.DownloadError, match=r"SmolLM2-135M-Instruct: Network is unreachable\. Pass --model"):
        module.demo_model()
