import ctypes
from unittest import mock

import pytest

from rl.envs.screen import _guard_process
from rl.envs.screen.keyboard import KEY_NAMES


@pytest.mark.parametrize(
    ("platform", "codes"),
    [
        ("linux", {"w": 0x77, "1": 0x31}),
        ("win32", {"w": 0x57, "1": 0x31, ",": 0xE2, ";": 0xBA, "/": 0xBF, "`": 0xC0, "[": 0xDB, "'": 0xDE}),
        ("darwin", {"a": 0x00, "w": 0x0D, "1": 0x12, "p": 0x23, "l": 0x25, "\\": 0x2A, ".": 0x2F, "`": 0x32}),
    ],
)
def test_every_character_is_a_key_code_of_its_own_and_never_text(monkeypatch, platform, codes):
    layout = {ord(","): 0xE2, ord("/"): 0x137}  # its / needs shift, and it lacks the other marks
    user32 = mock.Mock(VkKeyScanW=lambda character: layout.get(character, -1))
    monkeypatch.setattr(ctypes, "WinDLL", lambda name: user32, raising=False)
    monkeypatch.setattr(_guard_process, "sys", mock.Mock(platform=platform))
    monkeypatch.setattr(_guard_process, "virtual_key", _guard_process.virtual_key.__wrapped__)
    pynput = mock.Mock(KeyCode=mock.Mock(["from_vk"], from_vk=int))
    found = {key: _guard_process.key_code(pynput, key) for key in KEY_NAMES if len(key) == 1}
    assert found.items() >= codes.items() and len(set(found.values())) == len(found)
