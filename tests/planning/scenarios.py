from framework.cli.plan_options import parse_options, read_scenario


def scenario(command):
    """The scenario of a `horseshoe plan` command, for a preset's shape."""
    return read_scenario(parse_options([*command.split(), "model.path=null"]))
