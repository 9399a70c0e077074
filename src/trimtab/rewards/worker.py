"""The worker process. It serves calls of one reward function, or of the function tools, until its input ends.

It is started with `-m`, and not through multiprocessing, which would import the user's main script again.
"""

import faulthandler
import os
import pickle
import signal
import struct
import sys
from typing import Any, BinaryIO

from trimtab.core.runtime import take_standard_pipes
from trimtab.recipe.user_code import load_function, pin_files, pin_modules, user_traceback

HEADER = struct.Struct("<Q")
_ORPHAN_SECONDS = 5


def with_length_prefix(payload: bytes) -> bytes:
    return HEADER.pack(len(payload)) + payload


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The trainer decides what Ctrl-C means.
    requests, replies = take_standard_pipes()
    sys.stdout = sys.stderr

    sys.path[:], source, (files, modules), time_limit = pickle.loads(_receive(requests))
    pin_files(files)
    pin_modules(modules)
    try:
        function = load_function(source, "reward") if isinstance(source, str) else pickle.loads(source)
        getattr(function, "warm_up", lambda: None)()
    except Exception as error:
        _send(replies, user_traceback(error))
        return
    _send(replies, None)
    while True:
        call = pickle.loads(_receive(requests))
        # The trainer kills a call that times out. If the trainer itself was killed, this watchdog does it.
        faulthandler.dump_traceback_later(time_limit + _ORPHAN_SECONDS, exit=True)
        result = call.run_sync(function)
        faulthandler.cancel_dump_traceback_later()
        _send(replies, result)


def _receive(stream: BinaryIO) -> bytes:
    header = stream.read(HEADER.size)
    if len(header) < HEADER.size:
        os._exit(0)
    return stream.read(HEADER.unpack(header)[0])


def _send(stream: BinaryIO, message: Any) -> None:
    stream.write(with_length_prefix(pickle.dumps(message)))
    stream.flush()


if __name__ == "__main__":
    main()
