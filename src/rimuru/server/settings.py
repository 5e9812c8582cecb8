"""What the operator decides about the HTTP side."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rimuru.errors import StartupError
from rimuru.text.images.settings import ImageSettings

MAX_NAME_LENGTH = 1024
MAX_KEY_LENGTH = 1024
MAX_SECONDS = 86_400


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    """Checked when made: a bad value raises `StartupError`, which names its flag."""

    model_names: tuple[str, ...]  # requests may use any; replies and metrics use the first
    model: str = ""  # its folder or its name on the hub
    api_keys: tuple[str, ...] = field(default=(), repr=False)  # with none and no file, every route is open
    api_key_file: Path | None = None
    chat_template: str | None = None  # a file's path, or the template itself
    default_chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    generation_config: str = "auto"  # "auto": the checkpoint's; "vllm": none; or a folder that holds one
    override_generation_config: Mapping[str, Any] = field(default_factory=dict)
    images: ImageSettings = field(default_factory=ImageSettings)
    max_queued_requests: int = 4096  # replies running or waiting; more get 429
    shutdown_timeout: float = 30  # seconds that open requests get after SIGTERM
    health_timeout: float = 60  # seconds without a finished step, after which /health gives 503
    enable_sleep_mode: bool = False  # whether callers may put the engine to sleep
    sleep_idle_seconds: float | None = None  # without a request, after which it sleeps until the next
    enable_log_requests: bool = True
    root_path: str = ""  # under which a proxy serves the routes
    allowed_hosts: tuple[str, ...] = ()  # besides addresses and localhost
    allowed_origins: tuple[str, ...] = ()  # with none, there are no CORS headers
    allowed_methods: tuple[str, ...] = ("*",)
    allowed_headers: tuple[str, ...] = ("*",)
    allow_credentials: bool = False

    def __post_init__(self) -> None:
        for name in self.model_names or ("",):
            if not (1 <= len(name) <= MAX_NAME_LENGTH and name.isprintable()):
                raise StartupError(
                    f"{name[:100]!r} cannot name the model in the API: "
                    f"give --served-model-name 1 to {MAX_NAME_LENGTH} printable characters"
                )
        for key in self.api_keys:
            if not (1 <= len(key) <= MAX_KEY_LENGTH and all("!" <= character <= "~" for character in key)):
                raise StartupError(
                    f"A key could not be sent in a header: give --api-key 1 to {MAX_KEY_LENGTH} "
                    "printable ASCII characters, with no spaces"
                )
        if self.max_queued_requests < 1:
            raise StartupError(f"--max-queued-requests is {self.max_queued_requests}: give 1 or more")
        for flag, seconds, least in (
            ("--shutdown-timeout", self.shutdown_timeout, 0),
            ("--health-timeout", self.health_timeout, 0.1),
            ("--sleep-idle-seconds", self.sleep_idle_seconds, 0.1),
        ):
            if seconds is not None and not least <= seconds <= MAX_SECONDS:
                raise StartupError(f"{flag} is {seconds:g}: give {least} to {MAX_SECONDS} seconds")
        if not re.fullmatch(r"(/[\w.~%@:+-]+)*", self.root_path, re.ASCII):
            raise StartupError(f"--root-path is {self.root_path[:100]!r}: give a path such as /llm")
        for host in self.allowed_hosts:
            if not re.fullmatch(r"\*|(\*\.)?[a-z0-9_.-]+", host):
                raise StartupError(
                    f"{host[:100]!r} is no host's name: give --allowed-hosts entries such as "
                    "llm.example.com, *.example.com or *, with no scheme, port or path"
                )
        self._check_cors()

    def _check_cors(self) -> None:
        for origin in self.allowed_origins:
            if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[a-z0-9_.:\[\]-]+", origin):
                raise StartupError(
                    f"No browser would send the origin {origin[:100]!r}: give --allowed-origins * or "
                    "entries such as https://chat.example.com, in lower case and with no path"
                )
        for name in (*self.allowed_methods, *self.allowed_headers):
            if not re.fullmatch(r"\*|[\w-]+", name, re.ASCII):
                raise StartupError(
                    f"{name[:100]!r} is no method or header: check --allowed-methods and --allowed-headers"
                )
        is_tuned = self.allow_credentials or not self.allowed_methods == self.allowed_headers == ("*",)
        if is_tuned and not self.allowed_origins:
            raise StartupError(
                "--allow-credentials, --allowed-methods and --allowed-headers do nothing alone: "
                "add --allowed-origins"
            )

    @property
    def model_name(self) -> str:
        return self.model_names[0]
