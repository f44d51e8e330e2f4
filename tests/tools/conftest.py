import pytest

from dense_kernels.tools import cli


@pytest.fixture
def run(capsys, monkeypatch):
    monkeypatch.setattr("dense_kernels.tools.bench._TURN_SECONDS", 0)
    monkeypatch.setattr("dense_kernels.tools.bench._REST_SECONDS", 0)
    monkeypatch.setenv("COLUMNS", "150")

    def command(*arguments, status=0):
        found = cli.run(list(map(str, arguments)))
        out, err = capsys.readouterr()
        assert found == status, err
        return err.splitlines()[-1] if status else out

    return command
