"""The modules that pickles of version 0.1.0 name for the classes of `libdsec.sync`."""

import sys

from . import sync

for _name in "client", "commands", "fullvm", "sandbox":
    sys.modules[f"{__name__}.{_name}"] = sync
