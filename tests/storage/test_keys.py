from dataclasses import dataclass

from learnscope.settings.base import ReadSettings
from learnscope.storage import keys


def test_settings_key_includes_new_field_only_if_not_default(monkeypatch):
    @dataclass(frozen=True, kw_only=True)
    class LaterSettings(ReadSettings):
        new_option: int = 1

    monkeypatch.setitem(keys._KEY_FIELDS, LaterSettings, keys._KEY_FIELDS[ReadSettings])
    released = keys.build_settings_key(ReadSettings, ReadSettings())
    assert keys.build_settings_key(LaterSettings, LaterSettings()) == released
    changed = keys.build_settings_key(LaterSettings, LaterSettings(new_option=2))
    assert changed == released | {"new_option": 2}
