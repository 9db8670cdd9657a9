"""Strip secrets and local data paths from results, which users are expected to upload."""

import re
from pathlib import Path, PureWindowsPath
from typing import Any

_LOCAL_SETTING = re.compile(r"(output|checkpoint|cached_activations)_path|resume_from_checkpoint")
_SOURCE_SETTING = re.compile(r".*_paths?|fine_tuned_from|sources")
"""Settings whose value may be either a local path or a name on the hub."""
_HUB_NAME = re.compile(r"\w[\w.-]{0,95}/\w[\w.-]*(@[\w./-]+)?")
_FILE_NAME = re.compile(r"\.(\w*json\w*|txt|[ct]sv|parquet|gz|zst|pth?|safetensors)$", re.I)
_PUBLIC_LOADING_OPTIONS = re.compile(
    r"(torch_)?dtype|revision|attn_implementation|trust_remote_code|(fold|center)_\w+"
)


def public_name(source: Any) -> str:
    """A hub name unchanged, or only the last component of a path or URL."""
    text = str(source)
    if options := re.search(r"#(?:(?:subset|split|bad_rows)=[\w.-]*,?)+$", text):
        return public_name(text[: options.start()]) + options[0]
    is_on_hub = _HUB_NAME.fullmatch(text) and not _FILE_NAME.search(text)
    return text if is_on_hub and not Path(text.partition("/")[0]).exists() else _last_part(text)


def _last_part(text: str) -> str:
    if "://" in text:  # a URL's credentials and query may hold secrets
        text = re.sub(r"^[^?#]*?://[^/]*@|[?#].*", "", text)
    return PureWindowsPath(text).name or text  # PureWindowsPath splits at / and at \ too


def public_names(sources: Any) -> dict[str, str]:
    """Map each source to its `public_name`. Names that collide get a number, as in "a (2)"."""
    names: dict[str, str] = {}
    for source in map(str, sources):
        name, number = public_name(source), 1
        while name in names.values():
            name = f"{public_name(source)} ({(number := number + 1)})"
        names.setdefault(source, name)
    return names


def public_settings(settings: Any, key: str = "") -> Any:
    """A copy of a run's settings or a transcoder's metadata that is safe to share."""
    if isinstance(settings, dict):
        # Loading options can hold a secret under any name, so only known ones are kept.
        is_loading = key == "model_from_pretrained_kwargs"
        return {
            name: public_settings(value, key if key == "sources" else str(name))
            for name, value in settings.items()
            if not is_loading or _PUBLIC_LOADING_OPTIONS.fullmatch(str(name))
        }
    if isinstance(settings, list):
        return [public_settings(item, key) for item in settings]
    if isinstance(settings, str | Path) and _LOCAL_SETTING.fullmatch(key):
        return _last_part(str(settings))
    if isinstance(settings, str | Path) and _SOURCE_SETTING.fullmatch(key):
        return public_name(settings)
    return settings
