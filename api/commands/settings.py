"""--config.NAME=V flags, parsed by the types of an algorithm's settings."""

from typing import Any

from absl import flags

import offrl

PREFIX = "--config."


def accepts(word: str, rest: list[str]) -> bool:
    before = rest[max(rest.index(word) - 1, 0)]
    return word.startswith(PREFIX) or (before.startswith(PREFIX) and "=" not in before)


def parse(algorithm: Any, arguments: list[str]) -> dict[str, Any]:
    from ml_collections import ConfigDict, config_flags

    from offrl.algos import registry
    from offrl.algos.config import settings_of
    from offrl.data.errors import unknown

    if not arguments:
        return {}
    # A setting that has no default takes a number.
    defaults = {name: 0.0 if v is None else v for name, v in settings_of(registry.make_config(algorithm)).items()}
    given = [word.removeprefix(PREFIX).partition("=")[0] for word in arguments if word.startswith(PREFIX)]
    for name in set(given) - defaults.keys():
        raise unknown("setting", name, defaults)
    parser, argv = flags.FlagValues(), ["offrl", *arguments]
    config_flags.DEFINE_config_dict("config", ConfigDict(defaults), flag_values=parser, sys_argv=argv)
    try:
        stray = parser(argv)[1:]
    except (SyntaxError, TypeError, ValueError) as error:
        cure = f"see `offrl algos {algorithm.name}`"
        raise offrl.OffrlError(f"Cannot read {' '.join(arguments)} ({error}); {cure}.") from None
    if stray:
        raise offrl.OffrlError(f"Unexpected argument {stray[0]!r}; write settings as --config.NAME=VALUE.")
    return {name: parser.config[name] for name in given}
