"""From what a user names, a bundle or a model with build options, to a bundle."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from engine.calibration import ensure_priors
from engine.control.names import read_policy
from engine.core.messages import Start
from engine.early import may_start_early
from graphs.backends import Progress
from graphs.build.builder import Build
from graphs.build.cache import ensure_cached
from graphs.build.options import parse_options
from graphs.build.prepared import is_prepared
from graphs.bundle.source import Bundle, is_bundle
from graphs.checkpoints.text_settings import read_chat_template, with_template
from graphs.errors import UserError, tell


def open_bundle(
    start: Start, options: Mapping[str, Any], preset: Path | None, progress: Progress
) -> tuple[Bundle, bool]:
    """The one at `start.bundle`, or that model's in the cache; and whether a build loaded a device.

    An option that is None was not given.
    """
    path, loaded, options = Path(start.bundle), False, dict(options)
    template = options.pop("chat_template", None)  # only the front reads it, so it needs no build
    source = read_chat_template(Path(template)) if template else None

    def write(planned: Build, out: Path) -> None:  # no weights have been downloaded yet
        nonlocal loaded
        read_policy(start.policy, planned.spec, start.proposer, bool(start.remote))
        planned.require_memory(start.kv_tokens)
        built = planned.write(out, start.threads, progress, ensure_priors, may_start_early(start))
        for line in planned.conversions:
            tell(line)
        loaded = is_prepared(built, start.threads)

    if not is_bundle(path):
        if path.is_dir() and not (path / "config.json").exists():
            raise UserError(f"{path} is not a bundle, nor a model's folder: it has no config.json")
        path = ensure_cached(start.bundle, parse_options(options, preset), write, progress)
    elif given := [name for name, one in {**options, "preset": preset}.items() if one is not None]:
        flag = given[0].replace("_", "-")
        raise UserError(f"--{flag} is a build option, and {path} is a bundle that is already built")
    bundle = Bundle(path)
    if source and bundle.is_release:
        raise UserError("a release has its own chat template; give this one to `engine build`")
    if source:
        bundle.text = with_template(bundle.text, source)
    return bundle, loaded
