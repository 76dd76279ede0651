import pytest
import typer.main

import kvshm
from kvshm import _cli

COMMANDS = typer.main.get_command(_cli.app).commands


def parse(command, *arguments):
    settings = _cli.app.info.context_settings
    return command.make_context(command.name, list(arguments), **settings).params


@pytest.mark.parametrize("command", COMMANDS.values(), ids=COMMANDS)
def test_no_flag_takes_another_flag_for_its_value(command):
    options = [it for it in command.params if it.param_type_name == "option" and not it.is_flag]
    flags = [name for option in options for name in option.opts]
    assert flags
    for flag in flags:
        for typed in flag, "--" + flag[2:].replace("-", "_"):
            for following in flags[0], "--chunk-size=64", "-h":
                with pytest.raises(kvshm.Error, match=f"{typed} lacks its value"):
                    parse(command, typed, following)


def test_a_value_may_start_with_hyphens_after_an_equals_sign():
    assert parse(COMMANDS["clear"], "--model=--l2")["model"] == "--l2"
