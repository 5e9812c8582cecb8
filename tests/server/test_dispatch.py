import asyncio
from unittest.mock import Mock

import pytest

from rimuru.engine.ipc.wire import Abort
from rimuru.errors import EngineError
from rimuru.records import TokenEvent
from rimuru.sampling import SamplingParams
from rimuru.server.dispatch import Dispatcher
from rimuru.server.generation import Generation
from rimuru.text.prompts import Prompt
from rimuru.text.reply import Reading
from rimuru.text.tokenizer import Tokenizer
from tests.support.scripted import save_tokenizer


def test_a_reply_that_breaks_its_parser_harms_no_other(tmp_path):
    vocabulary, prompts = Tokenizer(save_tokenizer(tmp_path)).vocabulary, [Prompt([1], None, True)]
    faulty = Reading(lambda: Mock(add=Mock(side_effect=KeyError)))
    broken, sound = (Generation(vocabulary, prompts, SamplingParams(), each) for each in (faulty, Reading()))
    updates = asyncio.Queue()
    engine = Mock(update=updates.get)
    dispatcher = Dispatcher(engine, Mock(), watchdog=Mock())

    async def serve():
        running = asyncio.create_task(dispatcher.run())
        with dispatcher.run_for(broken, 0, True), dispatcher.run_for(sound, 0, True):
            updates.put_nowait([TokenEvent(request, ord("a"), None, None) for request in "01"])
            assert [piece.text for _, piece in await asyncio.wait_for(sound.take(), 10)] == ["a"]
            engine.send.assert_called_with(Abort("0"))
            with pytest.raises(EngineError, match="could not be read"):
                await broken.take()
        running.cancel()

    asyncio.run(serve())
