"""`python -m tests.support.held_steps` is `rimuru`, whose passes last while the model has a file `hold`."""

import sys
import time

from rimuru.engine import factory


def open_engine(source, config):
    engine = factory.open_engine(source, config)
    launch, hold = engine._runner.launch, source.tokenizer_folder() / "hold"

    def held_launch(*arguments):
        while hold.exists():
            time.sleep(0.02)
        return launch(*arguments)

    engine._runner.launch = held_launch
    return engine


if __name__ == "__main__":
    from rimuru.cli import main, serve
    from tests.support import held_steps  # under the name by which the engine's process finds the function

    serve.open_engine = held_steps.open_engine
    sys.exit(main.main())
