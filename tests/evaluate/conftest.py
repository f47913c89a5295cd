import json

import pytest

from infctx.cli import main


@pytest.fixture
def evaluate(capsys):
    def call(*arguments, model="model.pth"):
        capsys.readouterr()
        main(["evaluate", str(model), "--json", "--device=cpu", *map(str, arguments)])
        printed, call.notices = capsys.readouterr()
        return json.loads(printed)

    return call
