"""Talks to `rl host`."""

import contextlib
import re
from dataclasses import dataclass
from typing import Any

import requests

from rl.common.validation import require
from rl.envs.screen.profile import Profile
from rl.envs.screen.tokens import DEFAULT_PORT, load_token
from rl.errors import EnvError, UsageError

_ATTEMPTS = 3
_TIMEOUT = 2.0
_RESTART_TIMEOUT = 30.0  # the host answers once the old game has quit


class HostLost(EnvError):
    """The host doesn't answer, or is no longer the one that we were talking to."""


@dataclass(frozen=True)
class Status:
    running: bool
    focused: bool
    playing: bool
    cut_short: bool


def _url_of(host: str) -> str:
    match = re.fullmatch(r"(https?://)?([\w.-]+|\[[0-9a-fA-F:.]+\])(?::([0-9]{1,5}))?/?", str(host))
    if not (isinstance(host, str) and match and 0 < int(match[3] or DEFAULT_PORT) <= 65535):
        # Not quoted, since it may hold a password.
        raise UsageError("host must look like 192.168.1.20, or like http://192.168.1.20:8642 as `rl host` prints it")
    return host.rstrip("/") if match[1] else f"http://{match[2]}:{match[3] or DEFAULT_PORT}"


class HostClient:
    def __init__(self, host: str, profile: Profile) -> None:
        self._url = _url_of(host)
        self._profile = profile
        self._http = requests.Session()
        self._http.trust_env = False  # a proxy would see the token, and add its delay to every step
        self._session: str | None = None
        self._number = 0

    def connect(self) -> None:
        """Become the host's one client. Every key comes up."""
        self._http.headers["Authorization"] = f"Bearer {load_token()}"
        reply = self._post("/session", {}, _TIMEOUT, {"session", "actions", "sequences"})
        wanted = {"actions": list(self._profile.actions), "sequences": list(self._profile.sequences)}
        for kind, names in wanted.items():
            missing = ", ".join(name for name in names if name not in reply[kind])
            require(not missing, f"the host's profile lacks the {kind} {missing}: give both the same profile")
        self._session, self._number = reply["session"], 0

    def send(self, do: str, name: str = "") -> Status:
        """`do` is action or sequence, with its name, or else status, release or restart."""
        return Status(**self._command(do, name))

    def watch(self) -> tuple[Status, str]:
        """Which action the person has been doing since the last call. The host listens until any other command."""
        reply = self._command("watch", "", "action")
        action = reply.pop("action")
        require(
            action in self._profile.actions, f"the host's profile has the action {action}: give both the same profile"
        )
        return Status(**reply), action

    def release_if_possible(self) -> None:
        """For ways out. A host that we can't reach lets go by itself."""
        if self._session:
            with contextlib.suppress(EnvError, UsageError):
                self.send("release")

    def close(self) -> None:
        self.release_if_possible()
        self._session = None
        self._http.close()

    def _command(self, do: str, name: str, *more_fields: str) -> dict[str, Any]:
        self._number += 1
        body = {"session": self._session, "number": self._number, "do": do, "name": name}
        timeout = _RESTART_TIMEOUT if do == "restart" else _TIMEOUT
        return self._post("/command", body, timeout, {*Status.__annotations__, *more_fields})

    def _post(self, path: str, body: dict[str, Any], timeout: float, fields: set[str]) -> dict[str, Any]:
        response = self._deliver(path, body, timeout)
        try:
            reply = response.json()
        except ValueError:
            reply = None
        status = response.status_code
        if status == 200 and isinstance(reply, dict) and fields <= reply.keys():
            return {field: reply[field] for field in fields}
        if status == 200 or not isinstance(reply, dict) or "error" not in reply:
            raise EnvError(f"{self._url} doesn't answer like `rl host` (status {status}): check the address")
        require(
            (status, body.get("do")) != (404, "watch"),
            f"the host at {self._url} can't record play: upgrade plain-rl there",
        )
        kind = {401: UsageError, 410: HostLost}.get(status, EnvError)
        raise kind(f"the host at {self._url} refused (status {status}): {reply['error']}")

    def _deliver(self, path: str, body: dict[str, Any], timeout: float) -> requests.Response:
        # Every attempt carries the same number, so the host carries out at most one of them.
        for _ in range(_ATTEMPTS):
            try:
                return self._http.post(self._url + path, json=body, timeout=timeout, allow_redirects=False)
            except requests.RequestException as error:
                cause = error
        self._session = None
        raise HostLost(f"no answer from {self._url}: is `rl host PROFILE` running there?") from cause
