"""Which op a native function serves."""

import re


def op_of(name):
    """A name is an op's, or that of one of its gradient's passes: `<op>_forward...` or `<op>_backward...`."""
    return re.sub(r"(?<!^feed)_forward.*|_backward.*", "", name)
