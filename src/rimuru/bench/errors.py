"""The two ways in which a benchmark fails."""

from rimuru.errors import RimuruError


class BenchError(RimuruError):
    """The run ends: its settings are wrong, or the server is gone or answers wrongly."""


class CaseError(BenchError):
    """One case has no figure on this server. The others still run."""
