import pytest


@pytest.fixture
def refusal(capsys):
    """Calls a command that must fail as a user's mistake does, and returns its message."""

    def call(command, *arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            command(*arguments)
        assert stop.value.code == 2
        _, _, message = capsys.readouterr().err.partition("Error: ")
        assert 1 <= len(message.splitlines()) <= 4
        return message

    return call
