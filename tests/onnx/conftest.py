import pytest

from fusile.frontend.program import Program


@pytest.fixture
def programs(monkeypatch):
    """A list of the programs that are compiled."""
    made, initialise = [], Program.__init__

    def noting(self, *args):
        initialise(self, *args)
        made.append(self)

    monkeypatch.setattr(Program, "__init__", noting)
    return made
