"""Errors whose messages are written for the user: each names the cause and the remedy."""


class RimuruError(Exception):
    """Shown without a traceback."""


class StartupError(RimuruError):
    """The model cannot be served with these files, these settings or this machine."""


class RequestError(RimuruError, ValueError):
    """One request is refused. Others are not affected."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code


class SleepError(RimuruError):
    """The engine could not sleep or wake, and is as it was."""


class EngineError(RimuruError):
    """The engine failed while running, and serves nothing more."""
