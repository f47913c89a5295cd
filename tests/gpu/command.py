"""The `infctx` command, on the emulated GPU if the tests are. Lightning starts the other ranks through this too."""

from infctx.cli import main
from tests.gpu.card import on_the_card

if __name__ == "__main__":
    with on_the_card():
        main()
