import pytest

from jaxreg import progress


@pytest.mark.parametrize(("outer", "shown"), [(False, False), (None, True)])
def test_inner_work_is_silent_where_the_outer_asked_for_silence(outer, shown, monkeypatch, capsys):
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    with progress.showing(outer), progress.showing(None):
        progress.report("solving", 1)
    assert ("solving" in capsys.readouterr().err) == shown
