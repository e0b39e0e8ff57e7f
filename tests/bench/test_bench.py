import pytest

from knaplab.cli import main


@pytest.fixture
def listing(tmp_path, monkeypatch):
    (tmp_path / "kplib").mkdir()
    (tmp_path / "kplib" / "three.kp").write_text("\n3\n5\n\n10 4\n7 2\n8 3\n")
    monkeypatch.setenv("KNAPLAB_BENCHMARKS", str(tmp_path))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    return tmp_path / "optima.csv"


@pytest.mark.parametrize(("optimum", "status"), [(15, 0), (16, 1)])
def test_a_wrong_answer_fails_the_benchmark(listing, capsys, optimum, status):
    listing.write_text(f"file,instance,optimum,combo_ms\nkplib/three.kp,,{optimum},0.05\n")
    assert main(["bench", "public"]) == status
    printed = capsys.readouterr()
    assert "| three.kp |" in printed.out
    assert ("WRONG: kplib/three.kp" in printed.err) == bool(status)


def test_an_unknown_suite_is_named(capsys):
    assert main(["bench", "quick"]) == 2
    assert "no suite 'quick'" in capsys.readouterr().err
